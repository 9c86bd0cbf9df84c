"""Reports, all rendered from the run record, and the folder that they go to."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from kvproof.archive.evidence import EVIDENCE_FOLDER, present_evidence
from kvproof.archive.folder import Folder, refuse, require_writable
from kvproof.archive.likeness import REFUSAL_NAME
from kvproof.archive.store import Archive, is_entry
from kvproof.model.errors import UsageError
from kvproof.model.record import RECORD_NAME, RunRecord, load_record
from kvproof.model.storage import to_json
from kvproof.report.site import LINEAGE_FOLDERS

if TYPE_CHECKING:
    from kvproof.archive.triage import Triage

__all__ = ["claim", "note_refusal", "publish", "replacing", "retract"]

_FILES = (RECORD_NAME, "junit.xml", "ctrf.json", "summary.md", "badge.json", "badge.svg", "index.html")


@contextmanager
def _writing(out: Path) -> Iterator[Folder]:
    try:
        yield Folder(out)
    except OSError as error:
        raise UsageError(f"{error.filename or out}: cannot write the reports: {error.strerror}") from error


def _files_of_a_run(folder: Folder) -> list[str]:
    """Return the names that a run takes in a folder, the record's first. A dashboard may share the folder."""
    return [*_FILES, *(name for name in folder.listed() if not name.startswith(LINEAGE_FOLDERS))]


def claim(out: Path, *, archive: Path | None = None) -> None:
    """Raise `UsageError` now, rather than after a run, if its reports cannot be written or archived.

    That is so wherever a file that is not kvproof's stands in the way. Nothing is changed.
    """
    require_writable(out, "--out")
    if is_entry(out):
        raise UsageError(f"{out} is an entry of an archive, which never changes. Name another folder for the reports.")
    with _writing(out) as folder:
        obstacles = folder.obstacles([*_files_of_a_run(folder), f"{EVIDENCE_FOLDER}/"])
    refuse(obstacles, "Move them, or name another folder for the reports.")
    if archive is not None:
        Archive(archive).require_writable()


def retract(out: Path, *, archive: Path | None = None) -> None:
    """Claim the folders, then remove an earlier run's files, lest they pass for those of a run that is killed."""
    claim(out, archive=archive)
    with _writing(out) as folder:
        folder.remove(_files_of_a_run(folder))


@contextmanager
def replacing(out: Path, *, archive: Path | None = None) -> Iterator[None]:
    """Claim the folders before a run's preparation, and retract after it, unless it finds the command wrong."""
    claim(out, archive=archive)
    try:
        yield
    except UsageError:
        raise
    except BaseException:
        retract(out)
        raise
    retract(out)


def note_refusal(out: Path, command: str, began: datetime) -> None:
    """Leave a note beside a shard's record, if it is older than a command that was to replace it and was refused.

    The record stays, and a merge calls it stale. A folder that cannot be claimed is left as it is.
    """
    with suppress(UsageError, OSError):
        claim(out)
        run = load_record(out / RECORD_NAME).run
        if run.shard and run.started_at + timedelta(seconds=run.duration_s) < began:
            note = f"The reports here are of an earlier run. At {began:%Y-%m-%d %H:%M} UTC this command exited 2:"
            Folder(out).write({REFUSAL_NAME: f"{note}\n{command}\n".encode(errors="backslashreplace")})


def publish(record: RunRecord, out: Path, *, archive: Path | None = None) -> "Triage | None":
    """Write the record and its reports to `out`, where the record's evidence files must be already.

    With an archive, add the run to it, lead the reports with its triage, and return that. Raises `UsageError` if the
    archive cannot be written, or if somebody's file has taken a report's name since the claim. The rest is written.
    """
    from kvproof.archive.triage import archive_and_triage

    triage = None
    with _writing(out) as folder:
        obstacles = _write_around(folder, {RECORD_NAME: to_json(record) + "\n"})
        try:
            if archive is not None:
                triage = archive_and_triage(record, archive, evidence_from=out)
        finally:
            obstacles += _write_around(folder, _reports(record, triage, out))
    refuse(obstacles, "The run's other reports are written.")
    return triage


def _write_around(folder: Folder, files: dict[str, str]) -> list[str]:
    """Write the files that have nothing in their way, and describe what is in the others'."""
    obstacles = {name: folder.obstacles([name]) for name in files}
    folder.write({name: text for name, text in files.items() if not obstacles[name]})
    return [obstacle for found in obstacles.values() for obstacle in found]


def _reports(record: RunRecord, triage: "Triage | None", out: Path) -> dict[str, str]:
    from kvproof.report import run_page
    from kvproof.report.exports import badge, ctrf, junit, markdown

    return {
        "junit.xml": junit.render(record),
        "ctrf.json": ctrf.render(record, triage),
        "summary.md": markdown.render(record, triage),
        "badge.json": badge.render_endpoint(record, triage),
        "badge.svg": badge.render_picture(record, triage),
        "index.html": run_page.render(record, triage, present_evidence(record.results, out)),
    }
