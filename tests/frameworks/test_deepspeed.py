"""The DeepSpeed driver against the real library. nightly/ holds its matrices."""

import json
import os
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
NEWEST = "deepspeed==0.20.3"

# The cell that must catch the bug, its cause, and the edit: a module, a function, old text and new.
PLANTED = {
    "zero2_sums_the_ranks": (
        "zero2/d2/w1/equivalence.step[adam]",
        "wrong-gradient",
        ["zero.stage_1_and_2", "DeepSpeedZeroOptimizer.average_tensor", "if self.gradient_average:", "if False:"],
    ),
    "zero3_unpacks_its_shards_backwards": (
        "zero3/d2/w1/network.step[momentum]",
        "wrong-update",
        [
            "zero.stage3",
            "DeepSpeedZeroOptimizer_Stage3._unflatten_partitioned_parameters",
            "= q.data",
            "= q.data.flip(0)",
        ],
    ),
    "stages_keep_their_tied_gradients": (
        "pp2/d2/w1/network.special[tied]",
        "replicas-differ",
        ["pipe.engine", "PipelineEngine._exec_reduce_tied_grads", "if grad is not None", "if False"],
    ),
    "a_tied_weight_counts_twice_in_the_norm": (
        "zero1-pp2/d4/w1/network.clipping[tied]",
        "wrong-gradient",
        [
            "pipe.module",
            "PipelineModule._index_tied_modules",
            "ds_pipe_replicated = True",
            "ds_pipe_replicated = False",
        ],
    ),
    "a_skip_moves_the_schedule": (
        "zero1/d1/w1/counts.skips[first-step]",
        "wrong-update",
        ["engine", "DeepSpeedEngine._take_model_step", "if overflow:", "if False:"],
    ),
}


def test_planted_bugs_are_caught_and_nothing_is_built_or_left_at_home(python_with, tmp_path):
    """One test, since importing DeepSpeed costs more than all that follows."""
    choice, home, verdicts = tmp_path / "choice", tmp_path / "home", {}
    home.mkdir()
    target = Target(
        name="deepspeed",
        driver="deepspeed",
        python=str(python_with(NEWEST, on_torch=True)),
        fault=str(HERE / "planted" / "in_libraries.py"),
        variables={"FAULT_CHOICE": str(choice), "HOME": str(home), "CC": "false", "CXX": "false"},
    )
    with TargetProcess(target) as host:
        description = host.describe()
    with Runner(target, description, seed=0) as runner:
        for name, (place, _, (module, *edit)) in PLANTED.items():
            kvstore, devices = place.split("/")[0], int(place.split("/")[1][1:])
            offer = description.kvstores[kvstore]
            cells = {cell.id: cell for cell in cells_of(WorldKey("deepspeed", kvstore, devices, 1), offer)}
            cell, results = cells[f"deepspeed/{place}"], []
            plays = CHECKS[cell.check].plays(CheckContext(offer, devices, 1), cell.choices)
            for planted in ("", json.dumps([f"deepspeed.runtime.{module}", *edit])):
                runner.close_worlds()
                choice.write_text(planted)
                results.append(runner.run_plays(cell, plays, confirm=False))
            print(name, *(f"{each.verdict} {each.message} ({each.pattern})" for each in results), sep="\n    ")
            verdicts[name] = tuple(each.cause or each.verdict for each in results)
    assert verdicts == {name: ("pass", cause) for name, (_, cause, _) in PLANTED.items()}
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("requirement", "absent"),
    [
        (NEWEST, "bfloat16_stands_still float32_sum_unreduced pipeline_divides_twice"),
        ("deepspeed==0.18.5", "clips_by_default"),
    ],
)
def test_each_plain_script_shows_its_defect_in_the_releases_that_have_it(python_with, requirement, absent):
    scripts = sorted(set(FINDINGS.glob("deepspeed_*.py")) - {FINDINGS / "deepspeed_job.py"})
    command = [python_with(requirement, on_torch=True), HERE / "run_scripts.py", "deepspeed_job", *scripts]
    variables = os.environ | {"PYTHONPATH": str(FINDINGS)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=True, env=variables)
    statuses = dict(line.split()[1:] for line in done.stdout.splitlines() if line.startswith("exit "))
    due = {path.name: "1" for path in scripts} | {f"deepspeed_{name}.py": "0" for name in absent.split()}
    assert statuses == due, done.stdout + done.stderr
