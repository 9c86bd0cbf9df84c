"""Whether the parts of a merge belong together: when they ran, and with what."""

from collections.abc import Iterator, Mapping
from datetime import timedelta

from kvproof.model.record import Run

# Half the time between two nightly runs, so that last night's record is stale and a job that was tried again is not.
STALE_AFTER = timedelta(hours=12)
# Left beside a shard's record by a later command that was to replace it, and was refused.
REFUSAL_NAME = "not-run.txt"


def _span(gap: timedelta) -> str:
    hours = gap / timedelta(hours=1)
    return f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.3g} h"


def stale(runs: Mapping[str, Run], after: timedelta) -> dict[str, str]:
    """Describe each of the labelled runs that had ended more than `after` before the last one started."""
    last = max(runs, key=lambda label: runs[label].started_at)
    found = {}
    for label, run in runs.items():
        gap = runs[last].started_at - run.started_at - timedelta(seconds=max(run.duration_s, 0))
        if gap > after:
            found[label] = f"{label} ran on {run.started_at:%Y-%m-%d}, and had ended {_span(gap)} before {last} started"
    return found


def _software(run: Run) -> Iterator[tuple[str, str]]:
    """Give what a run judged. Its machine is no part of that, and nor is the patch level of its Python."""
    machine = run.environment
    if run.shard:  # whole runs may be of different projects
        yield "kvproof", machine.kvproof
        if machine.uncommitted is not None:
            yield "the uncommitted changes", machine.uncommitted or "none"
    for name, target in machine.targets.items():
        yield f"target {name}: driver", target.driver
        for role, content in target.files.items():
            yield f"target {name}: the content of its {role} file", content
        yield f"target {name}: Python", ".".join(target.python.split(".")[:2])
        for package, version in target.packages.items():
            yield f"target {name}: package {package}", version


def unlike(runs: Mapping[str, Run]) -> list[str]:
    """Describe each thing that two of the labelled runs both recorded, and that differs between them."""
    holders: dict[str, dict[str, list[str]]] = {}
    for label, run in runs.items():
        for what, value in _software(run):
            if value:
                holders.setdefault(what, {}).setdefault(value, []).append(label)
    return [
        f"{what}: " + " and ".join(f"{value} in {', '.join(labels)}" for value, labels in values.items())
        for what, values in holders.items()
        if len(values) > 1
    ]
