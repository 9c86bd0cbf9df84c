"""Times pushpull on kvref and on its peers in turn, checks every result, and prints Markdown tables.

    python benchmarks/pushpull.py [--rounds 2] [--only speed|memory|scaling|profile]

The first run builds environments with MXNet 1.9.1 and torch. Everything listens on loopback only. Linux only.
"""

import argparse
import collections
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from kvproof.execution import environments
from kvref.cluster.launch import die_with_parent

PLAYER = Path(__file__).with_name("pushpull_player.py")
WORKLOADS = ("small", "big", "ResNet-50")
WORKERS = 2
TIMEOUT_S = 1200
TUNING_PREFIXES = ("KVREF_", "MXNET_", "DMLC_", "OMP_", "MALLOC_")  # every contender runs on its defaults
# A row's name, kvref's contender, the peer's, and how many times faster kvref aims to be on each workload.
ROWS = (
    ("4 devices, one process", "kvref local", "MXNet 1.9.1 local", (3, 2, 1.3)),
    ("2 workers, TCP", "kvref dist_sync, TCP", "MXNet 1.9.1 dist_sync", (1, 2.5, 1.2)),
    ("2 workers, one host", "kvref dist_sync", "torch gloo all-reduce", (1, 1.4, 2)),
)
OURS = [row[1] for row in ROWS]


def mxnet_python():
    return environments.build(("mxnet==1.9.1", "numpy==1.23.5"))


def kvref_job(folder, transport):
    job = {"KVREF_RENDEZVOUS": folder, "KVREF_NUM_WORKERS": WORKERS, "KVREF_TRANSPORT": transport}
    places = [("server", 0), *(("worker", rank) for rank in range(WORKERS))]
    return [job | {"KVREF_ROLE": role, "KVREF_RANK": rank} for role, rank in places]


def mxnet_job():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": port, "DMLC_NUM_WORKER": WORKERS, "DMLC_NUM_SERVER": 1}
    loopback = {"DMLC_NODE_HOST": "127.0.0.1", "DMLC_INTERFACE": "lo"}
    return [job | loopback | {"DMLC_ROLE": role} for role in ("scheduler", "server", *["worker"] * WORKERS)]


def gloo_job():
    return [{"RANK": rank, "WORLD_SIZE": WORKERS, "GLOO_SOCKET_IFNAME": "lo"} for rank in range(WORKERS)]


# Each gives an interpreter, the player's arguments, and each process's variables.
CONTENDERS = {
    "kvref local": lambda folder: (sys.executable, ("kvref", "local", "4"), [{}]),
    "kvref dist_sync, TCP": lambda folder: (sys.executable, ("kvref", "dist_sync", "1"), kvref_job(folder, "tcp")),
    "kvref dist_sync": lambda folder: (sys.executable, ("kvref", "dist_sync", "1"), kvref_job(folder, "auto")),
    "MXNet 1.9.1 local": lambda folder: (mxnet_python(), ("mxnet", "local", "4"), [{}]),
    "MXNet 1.9.1 dist_sync": lambda folder: (mxnet_python(), ("mxnet", "dist_sync", "1"), mxnet_job()),
    "torch gloo all-reduce": lambda folder: (
        environments.build(("torch==2.13.0", "numpy")),
        ("gloo", f"{folder}/rendezvous", "1"),
        gloo_job(),
    ),
}


def play(contender, workloads):
    """Run one job, and return each workload's figures: of each, the highest among the processes."""
    with tempfile.TemporaryDirectory() as folder:
        python, arguments, job = CONTENDERS[contender](folder)
        inherited = environments.isolated_variables().items()
        base = {name: value for name, value in inherited if not name.startswith(TUNING_PREFIXES)}
        base["KVREF_SIMULATED_DEVICES"] = "4"
        processes = []
        try:
            for index, variables in enumerate(job):
                env = base | {name: str(value) for name, value in variables.items()}
                processes.append(
                    subprocess.Popen(
                        [python, PLAYER, f"{folder}/{index}.json", *arguments, *workloads],
                        env=env,
                        preexec_fn=die_with_parent,
                    )
                )
                if variables.get("KVREF_ROLE") == "server":
                    base["SERVER_PID"] = str(processes[-1].pid)
            if any(process.wait(TIMEOUT_S) for process in reversed(processes)):
                sys.exit(f"{contender} failed")
        finally:
            for process in processes:
                process.kill()
                process.wait()
        highest = collections.defaultdict(collections.Counter)
        for path in Path(folder).glob("*.json"):
            for name, figures in json.loads(path.read_text()).items():
                highest[name] |= collections.Counter(figures)
        return highest


def table(title, header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows)]
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def speed(rounds):
    order = [contender for row in ROWS for contender in row[1:3]]
    runs = [{contender: play(contender, WORKLOADS) for contender in order} for _ in range(rounds)]
    ms = {who: [statistics.median(run[who][name]["ms"] for run in runs) for name in WORKLOADS] for who in order}
    rows = []
    for name, ours, peer, aims in ROWS:
        ratios = [theirs / own for own, theirs in zip(ms[ours], ms[peer], strict=True)]
        cells = [f"{r:.2f} (aim {aim}{', missed' * (r < aim)})" for r, aim in zip(ratios, aims, strict=True)]
        rows.append([name, peer, *cells])
    table("How many times faster kvref is:", ["", "than", *WORKLOADS], rows)
    table("Median ms per pushpull:", ["", *WORKLOADS], [[who, *(f"{one:.3g}" for one in ms[who])] for who in order])


def memory(rounds):
    rows = []
    for contender in OURS[1:]:
        for name in WORKLOADS[1:]:
            peak = play(contender, [name])
            figures = (peak[name]["models"], 1.5), (peak["server"]["models"], WORKERS + 2)
            rows.append(
                [contender, name, *(f"{f:.2f} (limit {most}{', missed' * (f >= most)})" for f, most in figures)]
            )
    table("Peak memory beyond the caller's arrays, in models:", ["", "", "worker", "server"], rows)


def scaling(rounds):
    rows = []
    for contender in OURS:
        figures = play(contender, ["keys", "10 x keys", "size", "10 x size"])
        ms = {name: figures[name]["ms"] for name in figures}
        rows.append([contender, *(f"{ms[f'10 x {name}'] / ms[name]:.1f}" for name in ("keys", "size"))])
    table("Growth in time, where 10 is linear:", ["", "200 to 2,000 keys of 16 KiB", "one key, 32 to 320 MiB"], rows)


def profile(rounds):
    rows = []
    for contender in OURS[1:]:
        figures = play(contender, WORKLOADS[1:])
        for name in WORKLOADS[1:]:
            rows.append([contender, name, *(f"{figures[name][who]:.1f}" for who in ("worker copies", "server copies"))])
    table("CPU time of a pushpull, where 1 is numpy copying the model:", ["", "", "worker", "server"], rows)


def main():
    parts = {"speed": speed, "memory": memory, "scaling": scaling, "profile": profile}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 10), help="turns of each speed contender")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}, float32, simulated devices")
    for name, part in parts.items():
        if options.only in (None, name):
            part(options.rounds)


if __name__ == "__main__":
    main()
