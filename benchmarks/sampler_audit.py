"""Memory and time that `kvproof script` needs to list a large epoch.

    python benchmarks/sampler_audit.py --python EXE [--millions 1,100]

EXE has torch. Each size runs on 2 devices with a sampler that needs no memory of its own, so all growth is kvproof's.
Two sets of shards are checked: a correct one, and one in which a thousandth of the samples go to both ranks.
Memory is the peak resident size of kvproof's own process, and of the largest of the script's processes.
The exit status is 1 if a verdict is wrong, or if either peak grows by more than the limit.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_GROWTH_MIB = 200
SCRIPT = """
import sys, torch, torch.distributed as dist

dist.init_process_group("gloo")
size, shift = int(sys.argv[1]), int(sys.argv[2]) * dist.get_rank()
share = size // dist.get_world_size()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return size
    def __getitem__(self, index):
        return torch.randn(4, generator=torch.Generator().manual_seed(index))

class Scattered(torch.utils.data.Sampler):
    def __iter__(self):
        start = share * dist.get_rank() - shift
        return (position * 48_271 % size for position in range(start, start + share))

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for rows in torch.utils.data.DataLoader(Data(), 32, sampler=Scattered()):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
"""


def family(pid: int) -> list[int]:
    found = [pid]
    for each in found:
        for children in Path(f"/proc/{each}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
    return found


def peak_mib(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return 0.0


def measure(python: str, folder: Path, size: int, shift: int) -> tuple[str, float, float]:
    """Return the verdict on the coverage, and the two peaks."""
    command = [sys.executable, "-m", "kvproof", "script", "train.py", "--python", python, "--steps", "3"]
    own = largest = 0.0
    began = time.monotonic()
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--", str(size), str(shift)], cwd=folder, stdout=quiet, stderr=quiet) as run:
        while run.poll() is None:
            with contextlib.suppress(OSError):
                processes = family(run.pid)[1:]
                forks = [pid for pid in processes if len(family(pid)) == 1 and len(processes) > 2]
                own, largest = max(own, peak_mib(run.pid)), max([largest, *map(peak_mib, forks)])
            time.sleep(0.05)
    results = json.loads((folder / "kvproof-report" / "results.json").read_text())["results"]
    [found] = [result["cause"] or result["verdict"] for result in results if result["check"] == "data.coverage"]
    wall_s = time.monotonic() - began
    print(f"{size:>11,} samples, {shift:>7,} on both ranks: {found}; {own:.0f} and {largest:.0f} MiB; {wall_s:.0f} s")
    return found, own, largest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath)
    parser.add_argument("--millions", default="1,100")
    arguments = parser.parse_args()
    right, peaks = True, []
    with tempfile.TemporaryDirectory() as name:
        Path(name, "train.py").write_text(SCRIPT)
        for size in (int(millions) * 10**6 for millions in arguments.millions.split(",")):
            for shift, expected in ((0, "pass"), (size // 1000, "samples-repeated")):
                found, *own = measure(arguments.python, Path(name), size, shift)
                right, peaks = right and found == expected, [*peaks, own]
    growth = [max(column) - min(column) for column in zip(*peaks, strict=True)]
    print(f"growth: {growth[0]:.0f} MiB in kvproof, {growth[1]:.0f} MiB in a process (limit {LIMIT_GROWTH_MIB})")
    return int(not right or max(growth) > LIMIT_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
