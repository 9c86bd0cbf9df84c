"""The drivers on machines and releases unlike this one: in a scheduler's job, on an older torch, beside a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvproof
from kvproof.cli import main

pytestmark = pytest.mark.frameworks
HERE = Path(__file__).parent
LIBRARIES = ("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6")
LOAD_GUEST = f"""
import sys, types
sys.modules["kvproof"] = types.ModuleType("kvproof")
sys.modules["kvproof"].__path__ = {list(kvproof.__path__)!r}
from kvproof.guest import World, vetting
world = World("ddp", 0, 1, 1, 1, 1, "", list(range(20000, 20005)))
"""
BEFORE_THE_FORK = """
driver = vetting.load_driver({driver!r}, launched=False)
driver.preload(), driver.helpers(world), driver.variables(world)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        main(["run", "-n", "0", *map(str, words)])
        results = json.loads(Path("kvproof-report/results.json").read_text())["results"]
        return {each["id"].split("/", 1)[1]: (each["verdict"], each["message"]) for each in results}

    return call


def in_guest(python, source, **variables):
    command = [python, "-c", LOAD_GUEST + source]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=600).strip()


@pytest.mark.parametrize(
    ("in_a_job", "driver"),
    [pytest.param("slurm", "lightning", marks=pytest.mark.nightly), ("all", "accelerate")],
    indirect=["in_a_job"],
)
def test_a_library_forms_the_world_that_was_asked_for_inside_a_job(run, python_with, in_a_job, driver):
    python = python_with(*LIBRARIES, on_torch=True)
    found = run("--target", driver, "--python", python, "--devices", "1,2", "--check", "equivalence.step[sgd]")
    assert {verdict for verdict, _ in found.values()} == {"pass"}, found


@pytest.mark.nightly
def test_lightning_ignores_slurm_s_variables_where_a_target_or_launcher_keeps_them(run, python_with):
    Path("kvproof.toml").write_text(
        f"[targets.lightning]\npython = {json.dumps(str(python_with(*LIBRARIES, on_torch=True)))}\n"
        'variables = {SLURM_NTASKS = "1", SLURM_PROCID = "0", SLURM_LOCALID = "0", SLURM_NODEID = "0"}'
    )
    found = run("--devices", "2", "--check", "equivalence.step[sgd]")
    assert [verdict for verdict, _ in found.values()] == ["pass", "pass"], found


@pytest.mark.parametrize(
    ("lacks", "due"),
    [
        pytest.param(
            "little",
            {
                "ddp/d2/w1/equivalence.tunings[batched_copy]": ("skip", "batched_grad_copy"),
                "fsdp2/d2/w1/equivalence.unused[everywhere]": ("skip", "set_reduce_scatter_unused_params"),
                "fsdp2/d2/w1/equivalence.tunings[keep_between_passes+sum_reduction]": ("skip", "set_force_sum"),
                "fsdp2/d2/w1/equivalence.step[sgd]": ("pass", ""),
            },
            marks=pytest.mark.nightly,
        ),
        (
            "much",
            {
                "ddp/d2/w1/equivalence.step[sgd]": ("pass", ""),
                "fsdp2/d2/w1/equivalence.step[sgd]": ("skip", "fully_shard"),
                "fsdp2/d2/w1/defaults.settings[default_dtype]": ("skip", "fully_shard"),
                "two_phase/d2/w1/aggregation.sum[int,push]": ("pass", ""),
                "two_phase/d2/w1/aggregation.sum[int,pushpull]": ("skip", "reduce_scatter on gloo"),
                "ddp/d2/w1/init.once": ("error", "get_pg_count"),
            },
        ),
    ],
)
def test_what_a_release_lacks_is_named_and_is_no_failure(run, python_with, monkeypatch, lacks, due):
    monkeypatch.setenv("LACKS", lacks)
    chosen = [word for cell in due for word in ("--check", cell.rpartition("/")[2])]
    python = python_with("torch==2.13.0", "numpy")
    found = run("--target", HERE / "planted" / "older_torch.py", "--python", python, "--devices", "2", *chosen)
    assert {cell: (found[cell][0], words in found[cell][1]) for cell, (_, words) in due.items()} == {
        cell: (verdict, True) for cell, (verdict, _) in due.items()
    }, found
    assert "fail" not in {verdict for verdict, _ in found.values()}


@pytest.mark.parametrize("driver", ["torch", pytest.param("accelerate", marks=pytest.mark.nightly)])
def test_a_scaler_that_takes_no_bfloat16_as_on_a_card_is_no_failure(run, python_with, driver):
    python, fault = python_with(*LIBRARIES, on_torch=True), HERE / "planted" / "scaler_as_on_a_card.py"
    cells = ("--devices", "1", "--kvstore", "ddp", "--check", "counts.skips")
    found = run("--target", driver, "--python", python, "--fault", fault, *cells)
    verdict, message = found["ddp/d1/w1/counts.skips[bfloat16]"]
    assert (verdict, "GradScaler for bfloat16" in message) == ("skip", True), found
    assert {verdict for verdict, _ in found.values()} == {"pass", "skip"}


def test_a_library_s_one_device_is_a_plain_process_on_one_card_however_many_the_world_has(python_with):
    source = """
import dataclasses
from kvproof.guest.drivers.on_torch.driver import LibraryDriver
print(LibraryDriver().variables(dataclasses.replace(world, gpus=2)))
"""
    printed = in_guest(python_with("torch==2.13.0", "numpy"), source, CUDA_VISIBLE_DEVICES="5,7")
    assert printed == str({"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "5"})


@pytest.mark.parametrize(("release", "due"), [("535.1", "1"), ("580.1", "None")])
@pytest.mark.nightly
def test_accelerate_gets_what_its_launcher_sets_for_cards_with_no_peer_access(python_with, tmp_path, release, due):
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\ncase $1 in *driver*) echo {release};; *) yes "2, RTX 4090" | head -2;; esac\n')
    program.chmod(0o755)
    source = """
for name in ("accelerate", "transformers"):
    print(vetting.load_driver(name, launched=False).variables(world).get("NCCL_P2P_DISABLE"))
"""
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert in_guest(python_with(*LIBRARIES, on_torch=True), source, PATH=path).split() == [due, due]


ON_CARDS = """
import dataclasses, os, torch
from kvproof.guest import Unobservable
from kvproof.guest.drivers.torch import job
torch.cuda.device_count, torch.cuda.set_device = lambda: int(os.environ["CARDS"]), lambda _: None
"""


@pytest.mark.nightly
def test_accelerate_gets_the_local_rank_that_only_mpirun_s_own_variable_holds(python_with):
    source = """
driver = vetting.load_driver("accelerate", launched=True)
job.join, driver.enter = lambda *_, **__: 2, lambda _: print(os.environ.get("LOCAL_RANK"))
driver.join(dataclasses.replace(world, rank=3, ranks=4, gpus=2))
"""
    python = python_with(*LIBRARIES, on_torch=True)
    variables = {"CARDS": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    assert in_guest(python, ON_CARDS + source, **variables) == "1"


@pytest.mark.parametrize(
    ("driver", "kvstore", "cards", "ranks", "words"),
    [
        pytest.param("lightning", "ddp", "1", 2, "must see them all", marks=pytest.mark.nightly),
        pytest.param("accelerate", "ddp", "1", 2, "must see them all", marks=pytest.mark.nightly),
        pytest.param("lightning", "ddp", "2", 3, "as many ranks", marks=pytest.mark.nightly),
        ("torch", "fsdp2", "1", 2, "has put two on one"),
        ("torch", "ddp", "1", 2, "joined"),
    ],
)
def test_a_launcher_s_layout_that_a_target_cannot_take_is_a_skip(python_with, driver, kvstore, cards, ranks, words):
    source = f"""
job.join, torch.distributed.get_backend = lambda *_, **__: "joined", lambda: "gloo"
world = dataclasses.replace(world, kvstore={kvstore!r}, ranks={ranks}, gpus=2)
try:
    print(vetting.load_driver({driver!r}, launched=True).join(world))
except Unobservable as reason:
    print(reason)
"""
    python = python_with(*LIBRARIES, on_torch=True)
    assert words in in_guest(python, ON_CARDS + source, CARDS=cards, SLURM_STEP_TASKS_PER_NODE="2")


@pytest.mark.parametrize(("cards", "due"), [("1", "False"), ("4", "True")])
def test_one_device_joins_a_group_where_a_launcher_shows_it_more_cards_than_were_leased(python_with, cards, due):
    """With no group, transformers would spread the model over all of them."""
    source = "from kvproof.guest.drivers.on_torch.driver import is_distributed\nprint(is_distributed(world))"
    assert in_guest(python_with("torch==2.13.0", "numpy"), ON_CARDS + source, CARDS=cards) == due


@pytest.mark.parametrize(("cards", "due"), [("1", "gloo"), ("2", "nccl")])
@pytest.mark.nightly
def test_ranks_on_unevenly_filled_hosts_choose_one_backend(python_with, cards, due):
    """Two ranks are on one host, and one on another. torch's store listens on every address, hence the namespace."""
    source = """
import platform, torch.distributed as dist
rank, start = int(sys.argv[1]), dist.init_process_group
platform.node = lambda: "aab"[rank]
os.environ.update(LOCAL_RANK="010"[rank], LOCAL_WORLD_SIZE="221"[rank])
dist.init_process_group = lambda backend, **options: (os.write(1, f"{backend} ".encode()), start("gloo", **options))
assert job.join(dataclasses.replace(world, rank=rank, ranks=3, gpus=int(os.environ["CARDS"])), launched=True) == 3
dist.barrier()
os.write(1, b"joined ")
"""
    three = 'ip link set lo up && { for rank in 0 1 2; do timeout 120 "$@" $rank & done; wait; }'
    python = python_with("torch==2.13.0", "numpy")
    command = ["unshare", "-rn", "sh", "-c", three, "-", python, "-c", LOAD_GUEST + ON_CARDS + source]
    variables = {"CARDS": cards, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    words = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=150).split()
    assert (words.count(due), words.count("joined")) == (3, 3), words


def test_mxnet_s_nccl_store_is_not_offered_what_it_refuses():
    source = """
from unittest.mock import MagicMock
sys.modules["mxnet"] = sys.modules["mxnet.runtime"] = MagicMock()
offers = vetting.load_driver("mxnet", launched=False).kvstores()
print(sorted(offers["nccl"].lacks.keys() - offers["local"].lacks.keys()))
"""
    assert in_guest(sys.executable, source) == str(["long_lists", "short_lists", "sparse", "sparse_array"])


def test_no_driver_on_torch_starts_cuda_before_the_fork(python_with):
    watch = """
import torch
touched = []
for name in ("_lazy_init", "init", "is_available", "current_device", "set_device"):
    def noting(*_, name=name):
        touched.extend([name] * ("/drivers/" in sys._getframe(1).f_code.co_filename or name != "is_available"))
    setattr(torch.cuda, name, noting)
"""
    loads = "".join(
        BEFORE_THE_FORK.format(driver=name) for name in ("torch", "accelerate", "transformers", "lightning")
    )
    source = f"{watch}{loads}print(touched)\ndriver.kvstores()\nprint(set(touched))"
    assert in_guest(python_with(*LIBRARIES, on_torch=True), source).splitlines() == ["[]", "{'is_available'}"]


@pytest.mark.parametrize(("cuda", "imported"), [("12.9", "False"), ("False", "True")])
def test_a_gpu_build_of_paddle_is_not_imported_before_the_fork(tmp_path, cuda, imported):
    (tmp_path / "paddle" / "version").mkdir(parents=True)
    (tmp_path / "paddle" / "version" / "__init__.py").write_text(f"cuda_version = {cuda!r}")
    (tmp_path / "paddle" / "__init__.py").write_text("print(True)\nraise SystemExit")
    source = BEFORE_THE_FORK.format(driver="paddle") + "print(False)"
    assert in_guest(sys.executable, source, PYTHONPATH=str(tmp_path)) == imported


def test_an_optimizer_for_a_library_has_its_state_on_the_rank_s_device(python_with):
    """torch's device `meta` stands in for a card."""
    source = """
import numpy, torch
from types import SimpleNamespace as Fields
from kvproof.guest.drivers.on_torch.trainer import LibraryTrainer
from kvproof.guest.drivers.torch import job
job.device = lambda world: torch.device("meta")
weight = Fields(name="w", tied_to="", role="dense", lr_mult=1, wd_mult=1)
adagrad = Fields(name="adagrad", options={}, schedule=None)
setup = Fields(parameters=[weight], starts=[{"w": numpy.ones(2)}], dtype="float32", optimizer=adagrad)
vars(setup).update(skip_nonfinite=False, tuning="")
print([state["sum"].device.type for state in LibraryTrainer(world, setup).optimizer.state.values()])
"""
    assert in_guest(python_with("torch==2.13.0", "numpy"), source) == "['meta']"
