"""Finds what to hide from a script that resumes from an earlier run, whose files fit only that run's device count."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvproof.script.recording import Trace


def _series(path: Path) -> list[str]:
    """Return what lies beside a file or folder and has its name but for the numbers, itself included."""
    name = re.sub(r"\d+", "0", path.name)
    return sorted(str(each) for each in path.parent.glob("*") if re.sub(r"\d+", "0", each.name) == name)


def _is_numbered(folder: Path) -> bool:
    return folder.name[-1:].isdigit() and not Path.cwd().is_relative_to(folder)


def in_the_way_of(written: Sequence[str]) -> list[str]:
    """Return the real files that a restart could take for newer ones of those that a run writes."""
    paths = {path.parent if _is_numbered(path.parent) else path for path in map(Path, written)}
    return sorted({each for path in paths if re.search(r"\d", path.name) for each in _series(path)})


def ways_to_hide(baseline: Trace, arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yield the paths to try hiding. A checkpoint that the arguments name is meant to be resumed from."""
    for file in (Path(event.detail) for event in baseline.happened("resumes")[:1]):
        named = {os.path.abspath(value) for word in arguments for value in (word, word.partition("=")[2])}
        in_series = _is_numbered(file.parent)
        if str(file) not in named and not (in_series and str(file.parent) in named):
            paths = [file.parent, file] if in_series else [file, file.parent]
            yield from (_series(path) for path in paths if not Path.cwd().is_relative_to(path))
