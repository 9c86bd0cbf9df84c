"""The JAX driver against the real JAX, optax and orbax. nightly/ holds its matrix."""

import subprocess
from pathlib import Path

import pytest

from kvproof.checks.registry import cells_of
from kvproof.execution.target_process import TargetProcess
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Target, WorldKey

pytestmark = [pytest.mark.frameworks, pytest.mark.nightly]
HERE = Path(__file__).parent
FINDINGS = HERE.parents[1] / "findings"

# fault -> the world and cell that must catch it, and the cause
PLANTED = {
    "backward_pass_averages_over_the_tensor_axis": (
        ("shard_map-tp2", 4, 1),
        "network.step[momentum]",
        "wrong-gradient",
    ),
    "pmean_keeps_each_device_s_own_value": (("pmap", 2, 1), "equivalence.step[sgd]", "replicas-differ"),
    "each_array_is_clipped_by_its_own_norm": (("jit-fsdp-tp2", 4, 1), "network.clipping[untied]", "wrong-gradient"),
    "restoring_swaps_the_shards_of_a_moment": (("jit-fsdp", 2, 1), "network.other_layout[pmap]", "wrong-update"),
    "each_process_keeps_its_own_start": (("multihost-fsdp4", 2, 2), "replicas.start[dense]", "wrong-update"),
}


@pytest.fixture(scope="module")
def python(python_with):
    return str(python_with("jax==0.10.2", "optax==0.2.9", "orbax-checkpoint==0.12.13"))


@pytest.fixture(scope="module")
def play(python, tmp_path_factory):
    """Play a cell in a new world, with a fault or none. JAX is imported once for all of them."""
    choice, planted = tmp_path_factory.mktemp("jax") / "choice", str(HERE / "planted" / "in_jax.py")
    target = Target(name="jax", driver="jax", python=python, fault=planted, variables={"FAULT_CHOICE": str(choice)})
    with TargetProcess(target) as host:
        description = host.describe()
    with Runner(target, description, seed=0) as runner:

        def result(world, label, fault=""):
            runner.close_worlds()
            choice.write_text(fault)
            cells = cells_of(WorldKey("jax", *world), description.kvstores[world[0]])
            (cell,) = [each for each in cells if each.id.endswith(f"/{label}")]
            return runner.run(cell, confirm=False)[0]

        yield result


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_bug_fails_a_cell_that_passes_without_it(play, fault):
    *cell, cause = PLANTED[fault]
    healthy, faulty = play(*cell), play(*cell, fault)
    assert healthy.verdict == "pass", healthy.message
    assert (faulty.verdict, faulty.cause) == ("fail", cause), faulty.message


@pytest.mark.parametrize("script", sorted(path.name for path in FINDINGS.glob("jax_*.py")))
def test_a_plain_script_shows_each_defect(python, script):
    done = subprocess.run([python, FINDINGS / script], capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 1 and "due" in done.stdout, done.stdout + done.stderr  # a traceback exits with 1 too
