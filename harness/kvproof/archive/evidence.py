"""The files that results point to, which travel with their record."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from kvproof.archive.folder import Folder
from kvproof.model.errors import UsageError
from kvproof.model.record import Result
from kvproof.model.storage import digest

EVIDENCE_FOLDER = "evidence"


def evidence_file(folder: Path, name: str) -> Path | None:
    """Return the file that a result names, if it is there. A name or a link that leads out of `folder` names none."""
    parts = PurePosixPath(name).parts
    if not parts or parts[0].startswith("/") or ".." in parts or "\\" in name or not name.isprintable():
        return None
    try:
        file = folder / name
        return file if file.is_file() and file.resolve().is_relative_to(folder.resolve()) else None
    except OSError:
        return None


def present_evidence(results: Iterable[Result], folder: Path) -> dict[str, Path]:
    """Return each evidence file that really lies below `folder`, by the name that its result gives."""
    names = {result.evidence for result in results if result.evidence}
    return {name: file for name in sorted(names) if (file := evidence_file(folder, name))}


def read_evidence(results: Iterable[Result], folder: Path) -> dict[str, bytes]:
    return {name: file.read_bytes() for name, file in present_evidence(results, folder).items()}


def write_evidence(files: Iterable[tuple[str, bytes]], out: Path) -> list[str]:
    """Write files, each given by its name and content, and return their paths below `out`."""
    try:
        return Folder(out).add((f"{EVIDENCE_FOLDER}/{name}", content) for name, content in files)
    except OSError as error:
        raise UsageError(f"{error.filename or out}: cannot write the evidence: {error.strerror}") from error


def attach_evidence(results: Sequence[Result], files: Mapping[str, tuple[str, bytes]], out: Path) -> list[Result]:
    """Write the evidence below `out`, and return the results, pointing to it.

    `files` gives a file's name and content by the id of its result. No file that is there already is replaced.
    """
    written = dict(zip(files, write_evidence(files.values(), out), strict=True))
    return [
        replace(result, evidence=written[result.id], evidence_sha256=digest(files[result.id][1]))
        if result.id in written
        else replace(result, evidence="", evidence_sha256="")
        for result in results
    ]
