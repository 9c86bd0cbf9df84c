"""The files that results point to, which travel with their record."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kvproof.model.record import Result
from kvproof.model.storage import write_atomically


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


def copy_evidence(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        write_atomically(folder / name, file.read_bytes())
