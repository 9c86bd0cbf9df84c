"""Reading a launcher's variables, and jobs that are started from them by hand."""

import numpy as np
import pytest

import kvref
from kvref import errors
from kvref.cluster.job import first_slurm_host, read_job

KVREF = {"KVREF_NUM_WORKERS": "4", "KVREF_RANK": "3", "KVREF_RENDEZVOUS": "/jobs/1"}
DMLC = {"DMLC_NUM_WORKER": "4", "DMLC_NUM_SERVER": "2", "DMLC_PS_ROOT_URI": "head", "DMLC_PS_ROOT_PORT": "9091"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[08-11]", "SLURM_JOB_ID": "7"}
OUTER_SLURM = SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("variables", "rank", "root_host"),
    [
        (KVREF, 3, None),
        (KVREF | {"KVREF_RENDEZVOUS": "head:9000"}, 3, "head"),
        (DMLC, None, "head"),
        (DMLC | {"DMLC_WORKER_ID": "3"}, 3, "head"),
        (TORCHRUN, 3, "head"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, 3, "127.0.0.1"),
        (TORCHRUN | OUTER_SLURM, 3, "head"),
        (SLURM, 3, "n08"),
        (SLURM | {"PMI_RANK": "3", "PMI_SIZE": "4"}, 3, "n08"),
        (OUTER_SLURM | {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, 3, None),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, 3, None),
    ],
)
def test_the_innermost_launcher_places_the_process(variables, rank, root_host):
    job = read_job(variables)
    assert (job.role, job.rank, job.workers, job.root and job.root[0]) == ("worker", rank, 4, root_host)


def test_a_batch_script_or_a_plain_process_is_no_worker():
    assert read_job({}) is None
    assert read_job({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "RANK": "0"}) is None


def test_jobs_on_neighbouring_ports_meet_at_ports_of_their_own():
    ports = [read_job(TORCHRUN | {"MASTER_PORT": str(port)}).root[1] for port in range(29500, 29510)]
    assert len(set(ports)) == 10 and max(ports) < 29400


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b", "a"), ("n[08-11,15],login", "n08"), ("r[1,3]n[2-4].x,b[1-2]", "r1n2.x")]
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_slurm_host(hosts) == first


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        (KVREF | {"KVREF_RANK": "4"}, "KVREF_RANK is '4'; a whole number from 0 to 3"),
        (KVREF | {"KVREF_NUM_WORKERS": "two"}, "KVREF_NUM_WORKERS is 'two'"),
        (KVREF | {"KVREF_RENDEZVOUS": ""}, "KVREF_RENDEZVOUS is not set"),
        (KVREF | {"KVREF_RENDEZVOUS": "head:99999"}, "KVREF_RENDEZVOUS's port"),
        (KVREF | {"KVREF_ROLE": "boss"}, "KVREF_ROLE is 'boss'"),
        (KVREF | {"KVREF_SECRET": "hunter2"}, "kvref secret"),
        (DMLC | {"DMLC_NUM_SERVER": "0"}, "DMLC_NUM_SERVER is '0'"),
        (TORCHRUN | {"MASTER_PORT": ""}, "MASTER_PORT is not set"),
        (TORCHRUN | {"KVREF_NUM_SERVERS": "5"}, "from 1 to 4"),
    ],
)
def test_a_wrong_variable_is_named(variables, complaint):
    with pytest.raises(errors.ClusterError, match=complaint):
        read_job(variables)


def test_the_secret_is_never_shown():
    assert "s3cret" not in repr(read_job(KVREF | {"KVREF_SECRET": "s3cret" * 8}))


def sum_ranks():
    with kvref.create("dist_sync", settings={"big_array_bound": 2}) as store:
        total = np.full(4, store.rank + 1, "float32")
        store.init(0, total)
        store.pushpull(0, total)
    return store.rank, total.tolist()


def test_one_script_takes_every_role_from_dmlc_variables(fork, port):
    job = DMLC | {"DMLC_NUM_WORKER": 3, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": port}
    roles = ["worker", "worker", "server", "server", "scheduler"]
    processes = [fork(sum_ranks, job | {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": 1})]
    processes += [fork(sum_ranks, job | {"DMLC_ROLE": role}) for role in roles]
    named, *others = [process.outcome() for process in processes[:3]]
    assert [named, *sorted(others)] == [(rank, [6] * 4) for rank in (1, 0, 2)]
    assert [process.status() for process in processes] == [0] * 6


def slurm_step(port):
    step = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_NUM_NODES": 1, "KVREF_NUM_SERVERS": 2}
    return step | {"KVREF_RENDEZVOUS": f"127.0.0.1:{port}"}


def test_workers_host_the_servers_under_slurm_variables(fork, port):
    processes = [fork(sum_ranks, slurm_step(port) | {"SLURM_PROCID": rank}) for rank in (2, 1, 0)]
    assert [process.outcome() for process in processes] == [(rank, [6] * 4) for rank in (2, 1, 0)]
    assert [process.status() for process in processes] == [0] * 3


def test_a_job_that_does_not_assemble_says_who_came(fork, port):
    outcome = fork(kvref.init, slurm_step(port) | {"SLURM_PROCID": 0, "KVREF_PROGRESS_TIMEOUT_S": 2}).outcome()
    assert isinstance(outcome, errors.ClusterTimeoutError) and "1 of 3 workers came [0]" in str(outcome)


def test_a_process_of_another_job_is_turned_away_and_the_job_assembles(fork, port):
    first = fork(sum_ranks, slurm_step(port) | {"SLURM_PROCID": 0})
    stray = fork(sum_ranks, slurm_step(port) | {"SLURM_PROCID": 3, "SLURM_STEP_NUM_TASKS": 4})
    assert "it expects 4 workers" in str(stray.outcome())
    for rank in 1, 2:
        fork(sum_ranks, slurm_step(port) | {"SLURM_PROCID": rank})
    assert first.outcome() == (0, [6] * 4)


def test_a_folder_that_another_job_has_used_is_refused(job, tmp_path):
    (tmp_path / "job-0").mkdir()
    (tmp_path / "job-0" / "server-0").touch()
    assert "Use an empty folder" in str(job().servers[0].outcome())
