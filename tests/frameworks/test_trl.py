"""The TRL driver against the real library. nightly/ holds its matrix."""

import json
import subprocess
from pathlib import Path

import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.registry import CHECKS, cells_of
from kvproof.execution.target_process import TargetProcess
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Target, WorldKey

pytestmark = [pytest.mark.frameworks, pytest.mark.nightly]
HERE = Path(__file__).parent
FINDINGS = HERE.parents[1] / "findings"
NEWEST = ("trl==1.20.0", "transformers==5.27.1", "accelerate==1.16.0")
OLDER = ("trl==1.9.0", "transformers==5.27.1", "accelerate==1.16.0", "requests")

SFT, DPO, GRPO = (f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo"))
SCORING = "GRPOTrainer._generate_and_score_completions"
# The cell that must catch it: module, function, old text, new text. See planted/in_libraries.py.
PLANTED = {
    "d2/w1/equivalence.stock[sft]": (SFT, "SFTTrainer.compute_loss", "self.accelerator.num_processes //", "1 //"),
    "d1/w1/equivalence.stock[sft-padding-free]": (
        *(SFT, "DataCollatorForLanguageModeling.torch_call"),
        *("torch.cat(position_ids, dim=0)", "torch.arange(len(input_ids[0]))"),
    ),
    "d1/w1/metrics.stock_loss[dpo-accumulated]": (
        *(DPO, "DPOTrainer._compute_loss"),
        *(".mean() * loss_weight", ".mean() * loss_weight / self.args.gradient_accumulation_steps"),
    ),
    "d2/w1/equivalence.stock[grpo-dapo]": (
        *(GRPO, SCORING),
        *("self.accelerator.gather(loss_mask.sum()).sum()", "loss_mask.sum() * self.accelerator.num_processes"),
    ),
    "d2/w1/equivalence.stock[grpo]": (GRPO, SCORING, "advantages[process_slice]", "advantages[: len(prompts)]"),
}


def test_planted_bugs_are_caught_and_no_stock_cell_is_skipped(python_with, tmp_path):
    """One test, since importing TRL costs more than all that follows."""
    choice, fault = tmp_path / "choice", str(HERE / "planted" / "in_libraries.py")
    python, variables = str(python_with(*NEWEST, on_torch=True)), {"FAULT_CHOICE": str(choice)}
    target = Target(name="trl", driver="trl", python=python, fault=fault, variables=variables)
    with TargetProcess(target) as host:
        description = host.describe()
    offer = description.kvstores["ddp"]
    cells = {cell.id: cell for devices in (1, 2) for cell in cells_of(WorldKey("trl", "ddp", devices, 1), offer)}

    def plays(cell):
        return CHECKS[cell.check].plays(CheckContext(offer, cell.world.devices, 1), cell.choices)

    with Runner(target, description, seed=0) as runner:
        stock = [cell for cell in cells.values() if "stock" in cell.check]
        assert {runner.reason_to_skip("ddp", plays(cell)) for cell in stock} == {""}
        for place, edit in PLANTED.items():
            cell, results = cells[f"trl/ddp/{place}"], []
            for planted in ("", json.dumps(edit)):
                runner.close_worlds()
                choice.write_text(planted)
                results.append(runner.run_plays(cell, plays(cell), confirm=False))
            assert results[0].verdict == "pass", (place, results[0].message)
            assert results[1].cause in ("wrong-gradient", "wrong-report"), (place, results[1].message)


@pytest.mark.parametrize(
    ("requirements", "absent"),
    [(NEWEST, "grpo_generation_scale"), (OLDER, "grpo_entropy_weighting")],
    ids=["newest", "1.9.0"],
)
def test_each_plain_script_shows_its_defect_in_the_releases_that_have_it(
    python_with, monkeypatch, requirements, absent
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # TRL is imported before any script can set it
    scripts = sorted(FINDINGS.glob("trl_*.py"))
    command = [python_with(*requirements, on_torch=True), HERE / "run_scripts.py", f"{DPO},{GRPO}", *scripts]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=True)
    statuses = dict(line.split()[1:] for line in done.stdout.splitlines() if line.startswith("exit "))
    due = {path.name: "1" for path in scripts} | {f"trl_{absent}.py": "0"}
    assert statuses == due, done.stdout + done.stderr
