"""Inside a scheduler's job, a script forms the world that kvproof was asked for."""

import pytest

from kvproof.script import launch

from .studies import changes, checker, outcome

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[3-4]", "SLURM_NNODES": "2", "SLURM_TMPDIR": "/scratch"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8", "PMIX_NAMESPACE": "outer"}
KUBEFLOW = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "master-0", "PET_NNODES": "8", "JOB_COMPLETION_INDEX": "5"}
TORCHRUN = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "2"}


def test_outside_a_job_a_script_sees_only_torchrun():
    outer = {"HOME": "/home/me", "SLURM_CONF": "/etc/slurm.conf"}
    given = launch.variables(outer, rank=1, world=3)
    assert (given["RANK"], given["LOCAL_WORLD_SIZE"], given["MASTER_ADDR"]) == ("1", "3", "127.0.0.1")
    assert not [name for name in given if name.startswith(("SLURM", "OMPI", "PMI", "PET"))]
    assert launch.changes(outer, as_ranks=True) == []


@pytest.mark.parametrize(
    ("outer", "expected"),
    [
        (SBATCH, {"SLURM_PROCID": "1", "SLURM_NTASKS": "3", "SLURM_NNODES": "1", "SLURM_JOB_NODELIST": "127.0.0.1"}),
        (MPIRUN, {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}),
        ({"PMI_RANK": "5"}, {"PMI_RANK": "1", "PMI_SIZE": "3", "MPI_LOCALRANKID": "1"}),
        (KUBEFLOW, {"RANK": "1", "PET_NNODES": "1", "PET_NPROC_PER_NODE": "3", "JOB_COMPLETION_INDEX": "0"}),
    ],
)
def test_a_scheduler_that_is_present_describes_kvproofs_world(outer, expected):
    assert launch.variables(outer, rank=1, world=3).items() >= expected.items()
    assert all(name in launch.changes(outer, as_ranks=True)[0] for name in expected)


@pytest.mark.frameworks
def test_a_script_that_asks_each_scheduler_gets_one_answer(python_with, tmp_path):
    asks = """
from os import environ
assert environ["SLURM_TMPDIR"] == "/scratch" and not {"PMIX_NAMESPACE", "TORCHELASTIC_USE_AGENT_STORE"} & set(environ)
[rank] = {int(environ[name]) for name in ("SLURM_PROCID", "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK", "RANK")}
[world] = {int(environ[name]) for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PET_NPROC_PER_NODE")}
dist.init_process_group("gloo", f"tcp://{environ['SLURM_JOB_NODELIST']}:1234", rank=rank, world_size=world)
"""
    with checker(python_with("torch==2.13.0", "numpy"), tmp_path, **SBATCH, **MPIRUN, **KUBEFLOW, **TORCHRUN) as check:
        record = check("corpus/plain_ddp.py", ('dist.init_process_group("gloo")', asks))
    assert outcome(record) == ("simulated", "pass")
    changed, hidden = (each for each in changes(record) if "SLURM_PROCID" in each or "PMIX_NAMESPACE" in each)
    assert "MASTER_ADDR" in changed and "TORCHELASTIC_USE_AGENT_STORE" in hidden
