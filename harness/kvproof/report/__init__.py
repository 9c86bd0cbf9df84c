"""Reports, all rendered from the run record."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kvproof.model.errors import UsageError
from kvproof.model.record import RECORD_NAME, RunRecord, save_record
from kvproof.model.storage import write_atomically

if TYPE_CHECKING:
    from kvproof.archive.triage import Triage

__all__ = ["publish", "replacing", "retract"]

_FILES = (RECORD_NAME, "junit.xml", "ctrf.json", "summary.md", "badge.json", "badge.svg", "index.html")


def retract(out: Path) -> None:
    """Remove an earlier run's record and reports, lest they pass for those of a run that is killed."""
    try:
        for name in _FILES if (out / RECORD_NAME).is_file() else ():
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{error.filename}: cannot replace the reports: {error.strerror}") from error


@contextmanager
def replacing(out: Path) -> Iterator[None]:
    """Retract the reports after a run's preparation, however that ends, unless it finds the command wrong."""
    try:
        yield
    except UsageError:
        raise
    except BaseException:
        retract(out)
        raise
    retract(out)


def publish(record: RunRecord, out: Path, *, archive: Path | None = None) -> "Triage | None":
    """Write the record and its reports to `out`, where the record's evidence files must be already.

    With an archive, add the run to it, lead the reports with its triage, and return that. Raises `UsageError` if a
    folder cannot be written; if that is the archive, the reports are written first.
    """
    from kvproof.archive.triage import archive_and_triage

    triage = None
    try:
        save_record(record, out)
        try:
            if archive is not None:
                triage = archive_and_triage(record, archive, evidence_from=out)
        finally:
            _write_reports(record, triage, out)
    except OSError as error:
        raise UsageError(f"{out}: cannot write the reports: {error.strerror}") from error
    return triage


def _write_reports(record: RunRecord, triage: "Triage | None", out: Path) -> None:
    from kvproof.archive.evidence import present_evidence
    from kvproof.report import run_page
    from kvproof.report.exports import badge, ctrf, junit, markdown

    write_atomically(out / "junit.xml", junit.render(record))
    write_atomically(out / "ctrf.json", ctrf.render(record, triage))
    write_atomically(out / "summary.md", markdown.render(record, triage))
    write_atomically(out / "badge.json", badge.render_endpoint(record, triage))
    write_atomically(out / "badge.svg", badge.render_picture(record, triage))
    write_atomically(out / "index.html", run_page.render(record, triage, present_evidence(record.results, out)))
