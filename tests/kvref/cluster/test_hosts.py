"""Jobs under real torchrun, and across two hosts that are network namespaces."""

import json
import secrets
import shlex
import sys

import pytest

pytestmark = pytest.mark.frameworks

SECRET = secrets.token_hex(32)


@pytest.fixture
def torchrun(python_with):
    """torchrun from its own environment, which starts our interpreter."""
    return lambda *options: [python_with("torch==2.13.0", "numpy").with_name("torchrun"), *options, "--no-python"]


def has_sums(output, ranks, workers):
    total = workers * (workers + 1) // 2
    return all(f"rank {rank} of {workers} has {total} to {total}" in output for rank in ranks)


def test_a_job_starts_under_torchrun(host, torchrun, summing_script):
    status, output = host.run(*torchrun("--nproc-per-node=2"), sys.executable, summing_script, "dist_sync")
    assert status == 0 and has_sums(output, [0, 1], 2), output


@pytest.mark.nightly
def test_a_torchrun_job_spans_hosts(hosts, torchrun, summing_script):
    options = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"
    command = sys.executable, summing_script, "dist_sync"
    nodes = [
        one.start(*torchrun(*options, f"--node-rank={number}"), *command, KVREF_SECRET=SECRET, KVREF_NUM_SERVERS=3)
        for number, one in enumerate(hosts)
    ]
    for number, node in enumerate(nodes):
        status, output = node.finish()
        assert status == 0 and has_sums(output, [2 * number, 2 * number + 1], 4), output


def slurm(rank):
    step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
    return step | {"SLURM_STEP_NODELIST": "10.0.0.[1-2]", "SLURM_PROCID": rank}


def test_beyond_loopback_nobody_listens_or_connects_without_a_secret(hosts, summing_script):
    for rank, one in enumerate(hosts):
        status, output = one.run(sys.executable, summing_script, "dist_sync", **slurm(rank))
        assert status == 1 and "10.0.0.1 is not a loopback address" in output and "kvref secret" in output, output


def test_both_sides_of_a_partition_name_the_other(hosts, script, tmp_path):
    path = script("""
        store, total = kvref.create("dist_sync"), np.zeros(1000, "float32")
        store.init(0, total)
        while True:
            total[:] = store.rank + 1
            store.pushpull(0, total)
            assert (total == 3).all()
            open(f"summed-{store.rank}", "w").close()
    """)
    settings = {"KVREF_SECRET": SECRET, "KVREF_LIVENESS_TIMEOUT_S": 4}
    near, far = (one.start(sys.executable, path, **settings, **slurm(rank)) for rank, one in enumerate(hosts))
    while len(list(tmp_path.glob("summed-*"))) < 2:
        assert near.wait(0.1) is None, near.finish()
    hosts[1].ip("link set cable down")
    (near_status, near_output), (far_status, far_output) = near.finish(), far.finish()
    assert near_status == 1 and "PeerLostError: Worker 1 is lost" in near_output, near_output
    assert far_status == 1 and "PeerLostError: Server 0 at 10.0.0.1:" in far_output, far_output


@pytest.mark.nightly
def test_the_worlds_of_a_kvproof_target_span_hosts(hosts, tmp_path):
    starts = [
        shlex.join(["env", *(f"{name}={value}" for name, value in slurm(rank).items()), *one.prefix]) + ' "$@"'
        for rank, one in enumerate(hosts)
    ]
    (tmp_path / "kvproof.toml").write_text(f"""
        [targets.reference]
        launcher = ["sh", "-c", {json.dumps(" & ".join(starts) + "; wait")}, "launcher"]
        address = "{hosts[0].address}"
        variables = {{KVREF_SECRET = "{SECRET}", KVREF_NUM_SERVERS = "2"}}
        kvstores = ["dist_sync"]
        devices = [2]
    """)
    run = [sys.executable, "-m", "kvproof", "run", "--config", "kvproof.toml", "-n", "0", "--out", "o"]
    status, output = hosts[0].run(*run, "--check", "aggregation.*,counts.updates,replicas.*", apart=False)
    assert status == 0, output
    results = json.loads((tmp_path / "o" / "results.json").read_text())["results"]
    assert [result["verdict"] for result in results].count("pass") > 10
