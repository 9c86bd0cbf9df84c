"""Time, memory and size of `kvproof dashboard` for a year of nightly runs, and how they grow with the runs.

    python benchmarks/dashboard.py [--runs 365] [--cells 2000]

The archive is made up: each night some cells start to fail and others are fixed, and one night a month half of all
cells fail. The exit status is 1 if a limit is missed.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kvproof.archive.store import Archive
from kvproof.model.record import Environment, Result, Run, RunRecord, Series

LIMIT_S, LIMIT_MEMORY_MB, LIMIT_FRONT_MB = 30, 1024, 2
LIMIT_GROWTH = 1.25  # CPU time per run in the whole archive, over that in a quarter of it
WORLDS = list(itertools.product(["reference", "mxnet"], ["local", "device", "dist_sync", "dist_async"], [1, 2, 4]))


def result(number: int, failing: bool) -> Result:
    row, column = divmod(number, len(WORLDS))
    target, kvstore, devices = WORLDS[column]
    check, variant = f"family{row // 12}.check{row // 3}", f"adam,variant{row % 3}"
    cell = Result(
        id=f"{target}/{kvstore}/d{devices}/w1/{check}[{variant}]",
        target=target,
        kvstore=kvstore,
        devices=devices,
        workers=1,
        device_mode="simulated",
        check=check,
        variant=variant,
        verdict="pass",
        replay=f"kvproof run --target {target} --kvstore {kvstore} --devices {devices} --check '{check}[{variant}]'",
        duration_s=0.02,
    )
    if failing:
        cell.verdict, cell.cause = "fail", f"cause-{row % 7}"
        cell.message = "key 'fc1' on rank 0 took 12 updates in 3 steps; 3 were due."
        cell.where, cell.seen, cell.due = "step 1, key 'fc1', replica 0", "12", "3"
        cell.series = Series("updates", list(range(10)), [4.0 * n for n in range(10)], [1.0 * n for n in range(10)])
    elif number % 31 == 0:
        cell.verdict, cell.message = "skip", f"the target has no feature {row % 5}"
    return cell


def add_nights(archive: Archive, nights: range, cells: int) -> None:
    for night in nights:
        failing = {
            cell for begun in range(night - 4, night + 1) for cell in random.Random(begun).sample(range(cells), 8)
        }
        if night % 30 == 4:
            failing.update(range(0, cells, 2))
        started = datetime(2025, 1, 1, 2, tzinfo=UTC) + timedelta(days=night)
        run = Run(id=f"night-{night}", started=started.isoformat(), environment=Environment(commit=f"{night:012x}"))
        results = [result(number, number in failing) for number in range(cells)]
        archive.add(RunRecord(run=run, results=results), evidence_from=archive.folder)


def measure(archive: Path, site: Path) -> tuple[float, float, float, float]:
    """Return the command's wall seconds, CPU seconds and peak memory in MB, and the front page's size in MB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "kvproof", "dashboard", str(archive), "--out", str(site)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("kvproof dashboard failed")
    memory_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    front_mb = (site / "index.html").stat().st_size / 2**20
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, memory_mb, front_mb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=365)
    parser.add_argument("--cells", type=int, default=2000)
    arguments = parser.parse_args()
    cpu_per_run = []
    print(f"{'runs':>5} {'wall s':>7} {'CPU s':>7} {'CPU ms/run':>11} {'memory MB':>10} {'front page MB':>14}")
    with tempfile.TemporaryDirectory() as scratch:
        archive = Archive(Path(scratch, "archive"))
        for done, runs in itertools.pairwise([0, arguments.runs // 4, arguments.runs // 2, arguments.runs]):
            add_nights(archive, range(done, runs), arguments.cells)
            wall_s, cpu_s, memory_mb, front_mb = measure(archive.folder, Path(scratch, f"site-{runs}"))
            cpu_per_run.append(cpu_s / runs)
            print(f"{runs:5} {wall_s:7.1f} {cpu_s:7.1f} {1000 * cpu_s / runs:11.1f} {memory_mb:10.0f} {front_mb:14.2f}")
    growth = cpu_per_run[-1] / cpu_per_run[0]
    print(f"CPU time per run, all runs over a quarter of them: {growth:.2f}")
    within = wall_s < LIMIT_S and memory_mb < LIMIT_MEMORY_MB and front_mb < LIMIT_FRONT_MB and growth < LIMIT_GROWTH
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
