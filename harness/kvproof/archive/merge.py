"""Joins the shards of one run, or whole runs that have no cell in common, into one record."""

import hashlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from kvproof.archive.evidence import copy_evidence, evidence_file
from kvproof.model.cell import WorldKey
from kvproof.model.errors import UsageError
from kvproof.model.record import Result, Run, RunRecord, load_record

_MOST_SHARDS = 10_000
_FLAGS_OF_A_RUN = ("--config", "--python", "--fault", "--require-gpus")


@dataclass(frozen=True)
class _Part:
    folder: Path
    record: RunRecord


def merge(sources: Sequence[Path], out: Path, *, name: str | None = None) -> RunRecord:
    """Return the joined record, and copy its evidence to `out`.

    A shard that is missing or unreadable becomes an `error` result, and so do worlds that no shard ran. Records that
    do not belong together raise `UsageError`, and then nothing is written.
    """
    parts, unreadable = _read(sources)
    for part in parts:
        if part.folder.resolve() == out.resolve():
            raise UsageError(f"{out} holds one of the records to join, which would be overwritten. Name another --out.")
    _refuse_strangers(parts)
    parts.sort(key=lambda part: part.record.run.shard.index if part.record.run.shard else 0)
    results, files = _gather(parts)
    results += _losses(parts, unreadable)
    try:
        copy_evidence(files, out)
    except OSError as error:
        raise UsageError(f"{error.filename}: cannot copy the evidence: {error.strerror}") from error
    run = _joined_run([part.record.run for part in parts], name)
    return RunRecord(run=run, results=results, faults=[fault for part in parts for fault in part.record.faults])


def _read(sources: Sequence[Path]) -> tuple[list[_Part], list[str]]:
    parts, unreadable = [], []
    for source in sources:
        try:
            parts.append(_Part(source if source.is_dir() else source.parent, load_record(source)))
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
        shared["matrix"] = lambda run: run.shard and run.shard.matrix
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


def _gather(parts: list[_Part]) -> tuple[list[Result], dict[str, Path]]:
    """Return all results, and their evidence files by their new names, which change only where two parts clash."""
    results, files = [], dict[str, Path]()
    for number, part in enumerate(parts, 1):
        for result in part.record.results:
            name = ""
            if file := evidence_file(part.folder, result.evidence):
                name = result.evidence
                while files.setdefault(name, file) != file:
                    name = f"part-{number}/{name}"
            results.append(replace(result, evidence=name))
    return results, files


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
    return " ".join(filter(None, ["kvproof run", run.selection, given]))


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


def _joined_run(runs: list[Run], name: str | None) -> Run:
    if len(runs) == 1 and runs[0].shard is None:
        return runs[0] if name is None else replace(runs[0], name=name)
    earliest = min(runs, key=lambda run: run.started_at)
    # The id depends on the parts alone, so that joining them again does not make a second run in an archive.
    digest = hashlib.sha256("\n".join(sorted(run.id for run in runs)).encode()).hexdigest()
    targets = {key: target for run in runs for key, target in run.environment.targets.items()}
    return Run(
        id=f"{earliest.started_at:%Y%m%d-%H%M%S}-{digest[:6]}",
        started=earliest.started,
        seed=runs[0].seed,
        environment=replace(runs[0].environment, targets=targets),
        name="+".join(sorted({run.name for run in runs} - {""})) if name is None else name,
        duration_s=max((run.started_at - earliest.started_at).total_seconds() + run.duration_s for run in runs),
        fault=runs[0].fault,
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        selection="; ".join(dict.fromkeys(run.selection for run in runs if run.selection)),
        parts=[part for run in runs for part in run.parts or [run]],
    )
