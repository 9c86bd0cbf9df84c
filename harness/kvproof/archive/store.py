"""The archive: `runs/ENTRY/results.json` and its evidence, one entry for each run.

There is no index and no lock. An entry appears by one rename, under a name made from its content, and never changes.
So parallel jobs can add to one archive, and two archives are joined by copying one over the other.
"""

import hashlib
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from msgspec import Struct

from kvproof.archive.evidence import copy_evidence, present_evidence
from kvproof.model.errors import UsageError
from kvproof.model.record import FORMAT, RECORD_NAME, Run, RunRecord, load_record
from kvproof.model.storage import read_document, to_json, write_atomically

ENTRY_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{12}")
_DRAFT_SUFFIX = ".draft"
_DRAFT_ABANDONED_AFTER = timedelta(days=1)


def lineage(run: Run) -> str:
    """Return the name under which a run is compared with others. A lone shard is compared with that shard only."""
    name = run.name or "default"
    return f"{name}, shard {run.shard.index} of {run.shard.count}" if run.shard else name


def order(run: Run) -> tuple[datetime, int, str]:
    """Sort runs, oldest first. Shards joined again, with a late or a repeated one, come after the first try."""
    return max(part.started_at for part in run.parts or [run]), len(run.parts), run.id


@dataclass(frozen=True)
class Entry:
    folder: Path
    run: Run


class _Heading(Struct):
    run: Run


class Archive:
    """A folder of past runs. An entry that cannot be read is described in `problems`, and otherwise left alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problems: list[str] = []
        self._runs = folder / "runs"

    def add(self, record: RunRecord, *, evidence_from: Path) -> Path:
        """Add a run with its evidence, and return its entry. Adding the same record again changes nothing."""
        content = to_json(record) + "\n"
        digest = hashlib.sha256(content.encode()).hexdigest()
        entry = self._runs / f"{record.run.started_at:%Y%m%d-%H%M%S}-{digest[:12]}"
        draft = self._draft()
        try:
            copy_evidence(present_evidence(record.results, evidence_from), draft)
            write_atomically(draft / RECORD_NAME, content)
            draft.rename(entry)
        except OSError as error:
            if not entry.is_dir():
                raise UsageError(f"{self.folder}: cannot add the run to the archive: {error.strerror}") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return entry

    def lineages(self) -> dict[str, list[Entry]]:
        """Return the entries of each lineage, oldest first."""
        try:
            folders = sorted(path for path in self._runs.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise UsageError(
                f"{self.folder}: not an archive (runs: {error.strerror}). `kvproof run --archive DIR` makes one."
            ) from error
        entries = []
        for folder in folders:
            try:
                heading = read_document(folder / RECORD_NAME, _Heading, what="run record", newest_format=FORMAT)
                entries.append(Entry(folder, heading.run))
            except UsageError as error:
                self._pass_over(folder, error)
        found: dict[str, list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: order(entry.run)):
            found.setdefault(lineage(entry.run), []).append(entry)
        return dict(sorted(found.items()))

    def records(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, RunRecord]]:
        """Read the entries' records, one at a time."""
        for entry in entries:
            try:
                record = load_record(entry.folder / RECORD_NAME)
            except UsageError as error:
                self._pass_over(entry.folder, error)
            else:
                yield entry, record

    def expired(self, *, keep: int | None, before: datetime | None, name: str | None = None) -> list[Entry]:
        """Return the readable entries beyond the newest `keep` of their lineage, and those started before `before`."""
        lineages = self.lineages().values()
        names = sorted({entries[0].run.name or "default" for entries in lineages})
        if name is not None and name not in names:
            raise UsageError(f"{self.folder}: no run is named {name!r}. The names are {names}.")
        return [
            entry
            for entries in lineages
            if name in (None, entries[0].run.name or "default")
            for age, (entry, _) in enumerate(self.records(reversed(entries)))
            if (keep is not None and age >= keep) or (before is not None and entry.run.started_at < before)
        ]

    def remove(self, entries: Iterable[Entry], *, now: datetime) -> None:
        """Remove entries, each in one step, and what writers that were killed long ago left behind."""
        try:
            for draft in self._runs.glob(f".*{_DRAFT_SUFFIX}"):
                with suppress(FileNotFoundError):
                    if draft.stat().st_mtime < (now - _DRAFT_ABANDONED_AFTER).timestamp():
                        shutil.rmtree(draft, ignore_errors=True)
            for entry in entries:
                with suppress(FileNotFoundError):  # another job pruned it first
                    shutil.rmtree(entry.folder.rename(self._draft()), ignore_errors=True)
        except OSError as error:
            raise UsageError(f"{error.filename}: cannot prune the archive: {error.strerror}") from error

    def _draft(self) -> Path:
        return self._runs / f".{uuid.uuid4().hex}{_DRAFT_SUFFIX}"

    def _pass_over(self, folder: Path, error: UsageError) -> None:
        if folder.exists():  # else it was pruned while we read
            self.problems.append(str(error).replace(str(self._runs), "runs", 1))
