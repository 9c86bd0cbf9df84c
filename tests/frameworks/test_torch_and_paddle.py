"""The torch and Paddle drivers against the real frameworks. The configs in nightly/ hold the whole matrices.

Paddle listens on every address, so its tests run only where loopback is the one interface, as under `unshare -rn`.
"""

import contextlib
import functools
import socket
import subprocess
from pathlib import Path

import pytest

from kvproof.checks.check import CheckContext
from kvproof.checks.registry import CHECKS
from kvproof.execution.target_process import TargetProcess
from kvproof.guest import Unobservable
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Cell, Target, WorldKey

pytestmark = pytest.mark.frameworks
HERE = Path(__file__).parent
FINDINGS = HERE.parents[1] / "findings"


@pytest.fixture(scope="module")
def python_of(python_with):
    def find(driver):
        if driver == "torch":
            return str(python_with("torch==2.13.0", "numpy"))
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("Paddle is run only in a network namespace of its own; see docs/targets/paddle.md")
        return str(python_with("paddlepaddle==3.3.1", "setuptools"))

    return find


class Bench:
    """One import of a framework, in which each new world can have another bug."""

    def __init__(self, target, choice, stack):
        self.name, self._choice = target.name, choice
        with TargetProcess(target) as host:
            self.offers = (description := host.describe()).kvstores
        self.runner = stack.enter_context(Runner(target, description, seed=0))

    def cells(self, kvstore, devices):
        context, world = CheckContext(self.offers[kvstore], devices, 1, 0), WorldKey(self.name, kvstore, devices, 1)
        return [
            (Cell(world, name, each), context) for name, check in CHECKS.items() for each in check.variants(context)
        ]

    def play(self, kvstore, devices, label, fault=""):
        self.runner.close_worlds()
        self._choice.write_text(fault)
        ((cell, context),) = [pair for pair in self.cells(kvstore, devices) if pair[0].id.endswith(f"/{label}")]
        return self.runner.run_plays(cell, CHECKS[cell.check].plays(context, cell.choices), confirm=False)

    def skips(self, kvstore, devices):
        """Yield each cell with its reason to be skipped, which is empty if it is played."""
        for cell, context in self.cells(kvstore, devices):
            try:
                yield cell, self.runner.reason_to_skip(kvstore, CHECKS[cell.check].plays(context, cell.choices))
            except Unobservable as reason:
                yield cell, str(reason)


@pytest.fixture(scope="module")
def bench_of(python_of, tmp_path_factory):
    @functools.cache
    def make(driver):
        choice, fault = tmp_path_factory.mktemp(driver) / "choice", str(HERE / "planted" / f"in_{driver}.py")
        variables = {"FAULT_CHOICE": str(choice)}
        return Bench(
            Target(name=driver, driver=driver, python=python_of(driver), fault=fault, variables=variables),
            choice,
            stack,
        )

    with contextlib.ExitStack() as stack:
        yield make


# fault -> the kvstore, device count and cell that must catch it, and the cause
IN_TORCH = {
    "all_reduce_misses_the_tail": ("collectives", 2, "aggregation.large", "wrong-sum"),
    "broadcast_from_the_last_rank": ("collectives", 2, "replicas.broadcast[init]", "wrong-start"),
    "barrier_does_not_wait": ("collectives", 2, "protocol.barrier", "barrier-leaks"),
    "reduce_takes_the_maximum": ("two_phase", 2, "aggregation.sum[int,push]", "wrong-sum"),
    "all_gather_in_reverse": ("two_phase", 3, "aggregation.sum[int,pushpull]", "wrong-sum"),
    "init_turns_benchmark_on": ("ddp", 1, "defaults.settings[cudnn.benchmark]", "default-differs"),
    "ddp_builds_its_own_group": ("ddp", 2, "init.once", "initialised-twice"),
    "ddp_sums": ("ddp", 2, "equivalence.step[sgd]", "wrong-gradient"),
    "ddp_skips_the_first_broadcast": ("ddp", 2, "replicas.start[frozen]", "replicas-differ"),
    "ddp_stops_syncing_buffers": ("ddp", 2, "equivalence.tunings[local_buffer]", "wrong-gradient"),
    "no_sync_never_ends": ("ddp", 2, "equivalence.accumulation[2]", "replicas-differ"),
    "fp16_hook_divides_twice": ("ddp", 2, "equivalence.dtypes[float16]", "wrong-update"),
    "fp16_hook_divides_last": ("ddp", 2, "aggregation.gradient_overflow[tied]", "non-finite"),
    "fsdp_divides_last": ("fsdp2", 2, "aggregation.gradient_overflow[tied]", "non-finite"),
    "momentum_is_the_first_gradient": ("ddp", 2, "aggregation.gradient_aliasing[zero_in_place]", "wrong-update"),
    "join_skips_the_final_broadcast": ("ddp", 2, "protocol.uneven_inputs[sgd]", "replicas-differ"),
    "join_ignores_its_divisor": ("ddp", 3, "protocol.uneven_inputs[sgd]", "wrong-update"),
    "zero_keeps_its_shard": ("zero", 2, "replicas.agreement[adam]", "replicas-differ"),
    "zero_ignores_a_new_rate": ("zero", 2, "flags.learning_rate", "wrong-update"),
    "fsdp_divides_twice": ("fsdp2", 2, "equivalence.step[sgd]", "wrong-gradient"),
    "clipping_by_the_local_norm": ("fsdp2", 2, "equivalence.clipping[global]", "wrong-update"),
    "adam_counts_each_rank": ("ddp", 2, "counts.updates[adam]", "update-count"),
    "schedule_steps_for_each_rank": ("ddp", 2, "counts.schedule[factor]", "wrong-update"),
    "scaler_never_skips": ("ddp", 2, "counts.skips[last-replica]", "wrong-update"),
    "loading_drops_the_moments": ("ddp", 1, "resume.same[adam]", "wrong-update"),
    "sampler_ignores_the_epoch": ("ddp", 2, "data.order[shuffled]", "same-order"),
    "sampler_seeds_each_rank_apart": ("ddp", 2, "data.coverage[shuffled]", "samples-dropped"),
    "sampler_ignores_drop_last": ("ddp", 2, "data.coverage[drop-last]", "samples-repeated"),
    "column_input_is_not_reduced": ("tp2", 2, "network.step[momentum]", "replicas-differ"),
    "last_stage_is_not_scaled": ("pp2", 2, "equivalence.step[sgd]", "wrong-gradient"),
    "schedule_clears_gradients": ("pp2", 2, "network.accumulation[even]", "wrong-gradient"),
    "evaluation_clears_gradients": ("pp2", 2, "network.evaluation[accumulated]", "wrong-update"),
    "split_backward_skips_the_weights": ("pp2", 2, "network.tunings[zero_bubble,plain]", "no-gradient"),
    "norm_of_the_local_shards": ("tp2", 2, "network.clipping[untied]", "replicas-differ"),
    "column_style_thaws": ("tp2", 2, "network.special[frozen-linear]", "wrong-update"),
    "parallel_softmax_of_one_shard": ("tp2", 2, "network.losses[cross-entropy]", "wrong-gradient"),
    "exchange_doubles_its_gradient": ("ep2", 2, "network.experts[one]", "wrong-gradient"),
    "uneven_shard_loses_its_last_row": ("tp2", 2, "network.uneven[vocabulary]", "wrong-gradient"),
    "split_embedding_trains_its_padding": ("tp2", 2, "network.special[padding]", "wrong-gradient"),
    "sequence_style_keeps_no_bias": ("sp", 2, "network.step[layer-norm]", "wrong-gradient"),
    "backward_gathers_the_first_weights": (
        *("fsdp2", 2, "network.tunings[sync_every_pass+zero_in_place,plain]", "wrong-gradient"),
    ),
    "loading_keeps_the_new_biases": ("pp2", 2, "network.resume", "wrong-gradient"),
    "loading_reads_one_saved_shard": ("pp2", 2, "network.other_layout[tp2]", "wrong-gradient"),
    "fsdp1_does_not_divide": ("fsdp1", 2, "equivalence.step[sgd]", "wrong-gradient"),
    "hsdp_keeps_its_replicas_apart": ("hsdp", 4, "equivalence.step[sgd]", "replicas-differ"),
}
IN_PADDLE = {
    "fleet_builds_its_groups_again": ("fleet", 1, "init.once", "initialised-twice"),
    "strategy_keeps_its_own_default": ("fleet", 2, "defaults.settings[last_comm_group_size_MB]", "default-differs"),
    "no_first_broadcast": ("data_parallel", 2, "replicas.start[dense]", "replicas-differ"),
    "gradients_stay_local": ("data_parallel", 2, "equivalence.step[sgd]", "replicas-differ"),
    "sampler_serves_every_rank_the_same": ("fleet", 2, "data.coverage[drop-last]", "samples-dropped"),
}
PLANTED = {"torch": IN_TORCH, "paddle": IN_PADDLE}


@pytest.mark.parametrize(("driver", "fault"), [(driver, fault) for driver in PLANTED for fault in PLANTED[driver]])
def test_a_bug_planted_in_the_framework_fails_a_cell_that_passes_without_it(bench_of, driver, fault):
    *cell, cause = PLANTED[driver][fault]
    healthy, faulty = bench_of(driver).play(*cell), bench_of(driver).play(*cell, fault)
    assert healthy.verdict == "pass", healthy.message
    assert (faulty.verdict, faulty.cause) == ("fail", cause), faulty.message


def test_each_check_of_a_network_has_a_planted_bug():
    """`kvproof selftest` demands this of the other checks."""
    caught = {label.partition("[")[0] for _, _, label, _ in IN_TORCH.values()}
    assert {name for name in CHECKS if name.startswith("network.")} <= caught


# The checks of which some variant is skipped on two devices, leaving aside those for another kind of scenario.
_STORE = """aggregation.aliasing aggregation.keys aggregation.lengths aggregation.sparse aggregation.updater
    counts.epochs equivalence.store flags.compression init.key_once protocol.duplicates protocol.refusals"""
_NO_JOB = "defaults.settings init.again init.once"
_TRAINER = """counts.updates equivalence.optimizers flags.compression flags.reused_optimizer flags.schedule_base
    flags.type_name flags.update_on_kvstore metrics.evaluation metrics.loss protocol.refusals resume.other_devices
    resume.position"""
_NO_MASTER = "aggregation.gradient_overflow equivalence.master_weights resume.same"
_PADDLE = f"""{_TRAINER} {_NO_MASTER} counts.skips defaults.settings equivalence.clipping equivalence.dtypes
    equivalence.sparse metrics.norm protocol.uneven_inputs aggregation.gradient_precision
    aggregation.gradient_underflow"""
SKIPS = {
    ("torch", "collectives"): _STORE,
    ("torch", "two_phase"): f"{_STORE} {_NO_JOB}",
    ("torch", "ddp"): f"{_TRAINER} {_NO_MASTER}",
    ("torch", "zero"): f"{_TRAINER} {_NO_MASTER}",
    ("torch", "fsdp2"): f"{_TRAINER} equivalence.sparse protocol.uneven_inputs",
    ("paddle", "collectives"): f"{_STORE} {_NO_JOB}",
    ("paddle", "data_parallel"): _PADDLE,
    ("paddle", "fleet"): _PADDLE,
}
_OTHER_KIND = ("offer store scenarios", "offer training scenarios", "offer stock models")


@pytest.mark.parametrize(("driver", "kvstore"), SKIPS)
def test_no_check_is_skipped_unnoticed(bench_of, driver, kvstore):
    skips = bench_of(driver).skips(kvstore, 2)
    assert {cell.check for cell, why in skips if why and not why.endswith(_OTHER_KIND)} == set(
        SKIPS[driver, kvstore].split()
    )


@pytest.mark.parametrize(("driver", "unjudged"), [("torch", set()), ("paddle", {"A2", "D3"})])
def test_which_invariants_are_judged(bench_of, driver, unjudged):
    bench = bench_of(driver)
    kvstores = [kvstore for name, kvstore in SKIPS if name == driver]
    played = {cell.check for kvstore in kvstores for cell, why in bench.skips(kvstore, 2) if not why}
    judged = {invariant for name in played for invariant in CHECKS[name].invariants}
    assert {invariant for check in CHECKS.values() for invariant in check.invariants} - judged == unjudged


# The script of the race is left out: it may miss, and a hit costs a timeout.
SCRIPTS = sorted(
    (name, path.name) for name in PLANTED for path in FINDINGS.glob(f"{name}_*.py") if "race" not in path.name
)
MENDED_SINCE = (
    "torch_destroy_deadlock.py",
    "torch_scattered_average_is_a_sum.py",
)


@pytest.mark.parametrize(
    ("driver", "script"),  # only the part `paddle` of ci/frameworks has the network that Paddle needs
    [pytest.param(*each, marks=pytest.mark.nightly) if each[0] == "torch" else each for each in SCRIPTS],
)
def test_a_plain_script_shows_each_defect(python_of, driver, script):
    command = [python_of(driver), FINDINGS / script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    status = int(script not in MENDED_SINCE)
    assert done.returncode == status and "due" in done.stdout, done.stdout + done.stderr  # a traceback exits with 1 too
