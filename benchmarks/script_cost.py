"""Time, disk and memory of `kvproof script`.

    python benchmarks/script_cost.py --python EXE [--parameters 100] [--steps 3,9] [--only time|disk]

EXE has torch. Times are those of small scripts, beside that of importing torch: the first steps alone at
`--devices 2,4`, and all checks on one script that resumes and one that evaluates.
Disk and memory are those of an MLP with Adam on 2 devices, as multiples of its weights, sampled from
/proc: the scratch folder, deleted files that are still mapped, and the processes' proportional set sizes.
The exit status is 1 if a limit is missed.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_IMPORTS, LIMIT_DISK, LIMIT_MEMORY = 3, 6, 18
LIMIT_WHOLE_S = 20  # on 2 cores
CORPUS = Path(__file__).resolve().parents[1] / "tests/kvproof/script/corpus"
LAYERS = 16
LARGE = """
import torch

torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear({width}, {width}) for _ in range({layers})]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
rows = torch.randn(400, {width}, generator=torch.Generator().manual_seed(0))
for batch in torch.utils.data.DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows)):
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def kvproof(script: Path, python: str, *options: str) -> list[str]:
    return [sys.executable, "-m", "kvproof", "script", str(script), "--python", python, *options]


def timed(command: list[str], folder: Path) -> float:
    began = time.monotonic()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.monotonic() - began


def measure_time(python: str, folder: Path) -> bool:
    import_s = timed([python, "-c", "import torch, torch._dynamo"], folder)  # as any script with an optimizer does
    wall_s = timed(kvproof(CORPUS / "plain_ddp.py", python, "--devices", "2,4", "--reach", "0"), folder)
    ratio = wall_s / import_s
    print(f"first steps, --devices 2,4: {wall_s:.1f} s, {ratio:.1f} x importing torch (limit {LIMIT_IMPORTS})")
    whole = {name: timed(kvproof(CORPUS / name, python), folder) for name in ("resumed.py", "validated.py")}
    for name, whole_s in whole.items():
        print(
            f"all checks, {name}: {whole_s:.1f} s (limit {LIMIT_WHOLE_S}), {whole_s / import_s:.1f} x importing torch"
        )
    return ratio <= LIMIT_IMPORTS and max(whole.values()) < LIMIT_WHOLE_S


def processes_using(scratch: Path) -> list[Path]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str(scratch).encode() in (process / "cmdline").read_bytes():
                found.append(process)
    return found


def sample(scratch: Path) -> tuple[int, int]:
    """Return the bytes on disk and in memory now."""
    files, memory = {}, 0
    for folder, _, names in os.walk(scratch):
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                files[status.st_ino] = status.st_blocks * 512
    for process in processes_using(scratch):
        with contextlib.suppress(OSError, IndexError):
            memory += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
            for fields in (
                line.split() for line in (process / "maps").read_text().splitlines() if str(scratch) in line
            ):
                start, end = (int(address, 16) for address in fields[0].split("-"))
                files.setdefault(int(fields[4]), end - start)
    return sum(files.values()), memory


def measure_disk(python: str, folder: Path, millions: float, steps: str) -> bool:
    width = round((millions * 1e6 / LAYERS) ** 0.5)
    model_bytes = 4 * LAYERS * width * (width + 1)
    script, scratch = folder / "large.py", Path(tempfile.mkdtemp(dir=folder))
    script.write_text(LARGE.format(width=width, layers=LAYERS))
    disk = memory = 0
    command, variables = kvproof(script, python, "--steps", steps), os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as run:
        while run.poll() is None:
            disk, memory = map(max, (disk, memory), sample(scratch))
            time.sleep(0.2)
        output = run.communicate()[0]
    judged = run.returncode == 0 and f"{steps} steps match one device" in output
    print(
        f"{model_bytes / 4e6:.0f} M parameters, {steps} steps: disk {disk / model_bytes:.2f} x the model "
        f"(limit {LIMIT_DISK}), memory {memory / model_bytes:.1f} x ({memory / 2**30:.1f} GiB, limit {LIMIT_MEMORY})"
    )
    if not judged:
        print(output)
    return judged and disk < LIMIT_DISK * model_bytes and 0 < memory < LIMIT_MEMORY * model_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, type=os.path.abspath)
    parser.add_argument("--parameters", type=float, default=100, help="in millions")
    parser.add_argument("--steps", default="3,9")
    parser.add_argument("--only", choices=["time", "disk"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        met = [measure_time(arguments.python, Path(name))] if arguments.only != "disk" else []
        for steps in arguments.steps.split(",") if arguments.only != "time" else []:
            met.append(measure_disk(arguments.python, Path(name), arguments.parameters, steps))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
