"""What surrounded a run, as labelled text: its options, its machine and its code. And how two runs differ in that."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvproof.model.record import Run, RunRecord

Side = Literal["options", "machine", "code"]
Circumstances = dict[tuple[Side, str], str]

_SIDES: tuple[Side, ...] = ("options", "machine", "code")


@dataclass(frozen=True)
class Change:
    side: Side
    what: str
    before: str
    after: str


def _stated(run: Run) -> Iterator[tuple[Side, str, object]]:
    machine = run.environment
    yield "options", "name", run.name or "default"
    yield "options", "planted fault", run.fault or "none"
    yield "options", "selection", run.selection or "the whole matrix"
    yield "options", "seed", run.seed
    yield "machine", "GPU count", len(machine.gpus)
    yield "machine", "GPU model", ", ".join(sorted(set(machine.gpus)))
    yield "machine", "GPU driver", machine.gpu_driver
    yield "machine", "host", machine.host
    yield "machine", "platform", machine.platform
    yield "machine", "CPU count", machine.cpus or ""
    yield "code", "commit", machine.commit[:12]
    yield "code", "kvproof", machine.kvproof
    yield "code", "Python", machine.python
    for name, target in machine.targets.items():
        yield "machine", f"{name}: GPUs seen", target.gpus
        yield "code", f"{name}: driver", target.driver
        yield "code", f"{name}: Python", target.python
        for package, version in target.packages.items():
            yield "code", f"{name}: {package}", version
        for convention, choice in target.conventions.items():
            yield "code", f"{name}: convention {convention}", choice


def circumstances(record: RunRecord) -> Circumstances:
    """Describe a run. Where the parts of a merged run differ, each value is given."""
    values: dict[tuple[Side, str], set[str]] = defaultdict(set)
    for run in record.run.parts or [record.run]:
        for side, what, value in _stated(run):
            if value != "":
                values[side, what].add(str(value))
    if shard := record.run.shard:
        values["options", "shard"].add(f"{shard.index} of {shard.count}")
    modes: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    judged = {(r.target, r.device_mode, r.devices) for r in record.results if r.verdict not in ("skip", "error")}
    for target, mode, devices in sorted(judged):
        modes[target][mode].add(devices)
    for target, counts in modes.items():
        uses = (f"{', '.join(map(str, sorted(devices)))} ({mode})" for mode, devices in counts.items())
        values["machine", f"{target}: devices"].add("; ".join(uses))
    return {key: " | ".join(sorted(found)) for key, found in values.items()}


def changes(before: Circumstances, after: Circumstances) -> list[Change]:
    """Return what differs: the options first, then the machine, then the code."""
    found = [
        Change(*key, before.get(key, "absent"), after.get(key, "absent"))
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    return sorted(found, key=lambda change: _SIDES.index(change.side))
