"""Joins the shards of one run, or whole runs that have no cell in common, into one record."""

import hashlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from kvproof.archive import likeness
from kvproof.archive.evidence import evidence_file
from kvproof.archive.scripts import told_apart, with_arguments
from kvproof.model.cell import WorldKey
from kvproof.model.errors import UsageError
from kvproof.model.record import RECORD_NAME, REPLAY_OUT, Result, Run, RunRecord, load_record, running_s

_MOST_SHARDS = 10_000
_FLAGS_OF_A_RUN = ("--config", "--python", "--fault", "--require-gpus")


@dataclass(frozen=True)
class _Part:
    folder: Path
    record: RunRecord


@dataclass(frozen=True)
class Merged:
    record: RunRecord
    evidence: dict[str, tuple[str, bytes]]  # a file's name and content, by the id of its result


def merge(
    sources: Sequence[Path], out: Path, *, name: str | None = None, stale_after: timedelta = likeness.STALE_AFTER
) -> Merged:
    """Join records for a report in `out`. Nothing is written.

    A shard that is missing, unreadable or stale becomes an `error` result, and so do shards that ran unlike software
    and worlds that no shard ran. Between whole runs, age and software are noted. Records that do not belong together
    raise `UsageError`.
    """
    parts, unreadable = _read(sources)
    for part in parts:
        if os.path.realpath(part.folder / RECORD_NAME) == os.path.realpath(out / RECORD_NAME):
            raise UsageError(f"{out} holds one of the records to join, which would be overwritten. Name another --out.")
    parts = list(map(_Part, [part.folder for part in parts], told_apart([part.record for part in parts])))
    _refuse_strangers(parts)
    parts.sort(key=lambda part: part.record.run.shard.index if part.record.run.shard else 0)
    labelled = _labelled(parts)
    results = [result for part in parts for result in part.record.results] + list(_losses(parts, unreadable))
    notes = _notes(labelled)
    if parts[0].record.run.shard:
        results += _misfits(labelled, stale_after)
    else:
        notes += _differences(labelled, stale_after)
    run = _joined_run([part.record.run for part in parts], name, notes)
    record = RunRecord(run=run, results=results, faults=[fault for part in parts for fault in part.record.faults])
    return Merged(record, _evidence(parts))


def _read(sources: Sequence[Path]) -> tuple[list[_Part], list[str]]:
    parts, unreadable = [], []
    for source in sources:
        try:
            parts.append(_Part(source if source.is_dir() else source.parent, with_arguments(load_record(source))))
        except UsageError as error:
            unreadable.append(str(error))
    if not parts:
        raise UsageError("no record could be read:\n  " + "\n  ".join(unreadable))
    return parts, unreadable


def _refuse_strangers(parts: list[_Part]) -> None:
    shared: dict[str, Callable[[Run], object]] = {
        "planted fault": lambda run: run.fault,
        "number of shards": lambda run: run.shard and run.shard.count,
    }
    if parts[0].record.run.shard:
        shared["name"] = lambda run: run.name
        shared["commit"] = lambda run: run.environment.commit
        shared["seed"] = lambda run: str(run.seed)
        shared["digest of the matrix (config, flags and kvproof's release)"] = lambda run: (
            run.shard and run.shard.matrix
        )
    first, holders = parts[0], dict[str, _Part]()
    for part in parts:
        for what, read in shared.items():
            if (own := read(part.record.run)) != (other := read(first.record.run)):
                raise UsageError(
                    f"these are not parts of one run: the {what} is {other or 'none'} in {first.folder}, "
                    f"and {own or 'none'} in {part.folder}."
                )
        shard = part.record.run.shard
        if shard and not 1 <= shard.index <= shard.count <= _MOST_SHARDS:
            raise UsageError(f"{part.folder}: there is no shard {shard.index} of {shard.count}.")
        claims = [f"shard {shard.index} of {shard.count}"] if shard else []
        for claim in claims + [f"the cell {result.id}" for result in part.record.results]:
            if (holder := holders.setdefault(claim, part)) is not part:
                raise UsageError(f"{claim} is in both {holder.folder} and {part.folder}. Leave one of them out.")


def _evidence(parts: list[_Part]) -> dict[str, tuple[str, bytes]]:
    try:
        return {
            result.id: (file.name, file.read_bytes())
            for part in parts
            for result in part.record.results
            if (file := evidence_file(part.folder, result.evidence))
        }
    except OSError as error:
        raise UsageError(f"{error.filename}: cannot copy the evidence: {error.strerror}") from error


def _labelled(parts: list[_Part]) -> dict[str, _Part]:
    """Name each part for a reader: a shard by its number, and a whole run by what tells it from the others."""

    def targets(part: _Part) -> str:
        return ", ".join(dict.fromkeys(result.target for result in part.record.results if result.devices))

    def devices(part: _Part) -> str:
        counts = sorted({result.devices for result in part.record.results if result.devices})
        return f"{targets(part)} on {', '.join(map(str, counts))} devices"

    if parts[0].record.run.shard:
        return {f"shard {part.record.run.shard.index}": part for part in parts if part.record.run.shard}
    for label in (targets, lambda part: part.record.run.name, devices):
        labels = list(map(label, parts))
        if all(labels) and len(set(labels)) == len(parts):
            return dict(zip(labels, parts, strict=True))
    return {f"part {number} (run {part.record.run.id})": part for number, part in enumerate(parts, 1)}


def _notes(parts: dict[str, _Part]) -> list[str]:
    """Lead each note with the parts that it came from, unless it holds of every shard of one run."""
    holders: dict[str, list[str]] = {}
    for label, part in parts.items():
        for note in dict.fromkeys(part.record.run.notes):
            holders.setdefault(note, []).append(label)
    are_one_run = len(parts) == 1 or all(part.record.run.shard for part in parts.values())
    return [
        note if are_one_run and len(labels) == len(parts) else f"{'; '.join(labels)}: {note}"
        for note, labels in holders.items()
    ]


def _differences(parts: dict[str, _Part], stale_after: timedelta) -> Iterator[str]:
    """Note how whole runs differ. Nobody has said that they are one run, so that is no error."""
    runs = {label: part.record.run for label, part in parts.items()}
    yield from (f"The parts differ in age: {age}." for age in likeness.stale(runs, stale_after).values())
    yield from (f"The parts differ in {difference}." for difference in likeness.unlike(runs))
    if len({run.seed for run in runs.values()}) > 1:
        yield "The parts differ in seed: " + " and ".join(f"{run.seed} in {label}" for label, run in runs.items()) + "."


def _misfits(parts: dict[str, _Part], stale_after: timedelta) -> Iterator[Result]:
    runs = {label: part.record.run for label, part in parts.items()}
    ages = likeness.stale(runs, stale_after)
    results = [result for part in parts.values() for result in part.record.results]
    for label, part in parts.items():
        if (refusal := part.folder / likeness.REFUSAL_NAME).exists():
            why = f"{label} was to run again, but its command was refused. Look at that job's log, and at {refusal}."
        elif label in ages:
            why = f"{ages[label]}. Run it again, or accept its age with --stale-hours."
        else:
            continue
        if shard := part.record.run.shard:
            replay = f"{_command(part.record.run, results)} --shard {shard.index}/{shard.count}"
            yield _loss("stale-shard", f"{shard.index}-of-{shard.count}", f"An earlier run's record: {why}", replay)
    if differences := likeness.unlike(runs):
        message = f"The shards did not judge the same software: {'; '.join(differences)}."
        yield _loss("unlike-shards", "software", message, _command(next(iter(runs.values())), results))


def _losses(parts: list[_Part], unreadable: list[str]) -> Iterator[Result]:
    shards = [part.record.run.shard for part in parts if part.record.run.shard]
    count = shards[0].count if shards else 0
    missing = sorted(set(range(1, count + 1)) - {shard.index for shard in shards})
    results = [result for part in parts for result in part.record.results]
    for index in missing:
        message = f"Shard {index} of {count} left no record, so its cells were not judged. Look at that job's log."
        replay = f"{_command(parts[0].record.run, results)} --shard {index}/{count}"
        yield _loss("missing-shard", f"{index}-of-{count}", " ".join([message, *unreadable]), replay)
    if missing:
        return
    for number, problem in enumerate(unreadable, 1):
        yield _loss("missing-record", str(number), problem, "")
    played = {WorldKey(result.target, result.kvstore, result.devices, result.workers).id for result in results}
    if lost := sorted({world for shard in shards for world in shard.worlds} - played):
        message = f"The shards' machines did not find the same worlds, and no shard ran these: {', '.join(lost)}."
        yield _loss("missing-world", "worlds", message, _command(parts[0].record.run, results))


def _command(run: Run, results: list[Result]) -> str:
    """Return the command of a shard's whole matrix. Only the results' replay commands name its files."""
    flags: dict[str, str] = {}
    with suppress(StopIteration, ValueError):
        words = shlex.split(next(result.replay for result in results))
        flags = {flag: value for flag, value in pairwise(words) if flag in _FLAGS_OF_A_RUN}
    flags |= {"--name": run.name, "--seed": str(run.seed)}
    given = shlex.join(word for flag, value in flags.items() if value for word in (flag, value))
    return " ".join(filter(None, ["kvproof run", run.selection, given, f"--out {REPLAY_OUT}"]))


def _loss(cause: str, variant: str, message: str, replay: str) -> Result:
    """Return an error that belongs to no world, which a device count of 0 stands for."""
    return Result(
        id=f"kvproof/merge/d0/w0/merge.complete[{variant}]",
        target="kvproof",
        kvstore="merge",
        devices=0,
        workers=0,
        device_mode="simulated",
        check="merge.complete",
        variant=variant,
        verdict="error",
        cause=cause,
        message=message,
        replay=replay,
    )


def _joined_run(runs: list[Run], name: str | None, notes: list[str]) -> Run:
    if len(runs) == 1 and runs[0].shard is None:
        return runs[0] if name is None else replace(runs[0], name=name)
    earliest = min(runs, key=lambda run: run.started_at)
    # The id depends on the parts alone, so that joining them again does not make a second run in an archive.
    digest = hashlib.sha256("\n".join(sorted(run.id for run in runs)).encode()).hexdigest()
    targets = {key: target for run in runs for key, target in run.environment.targets.items()}
    joined = Run(
        id=f"{earliest.started_at:%Y%m%d-%H%M%S}-{digest[:6]}",
        started=earliest.started,
        seed=earliest.seed,
        environment=replace(runs[0].environment, targets=targets),
        name="+".join(sorted({run.name for run in runs} - {""})) if name is None else name,
        fault=runs[0].fault,
        notes=notes,
        selection="; ".join(dict.fromkeys(run.selection for run in runs if run.selection)),
        parts=[part for run in runs for part in run.parts or [run]],
    )
    # A name that the user gives is one history, whatever its scripts' arguments are from night to night.
    if name is None and any(run.arguments for run in runs):
        joined.arguments = " | ".join(sorted({run.arguments or "(none)" for run in runs}))
    return replace(joined, duration_s=round(running_s(joined), 3))
