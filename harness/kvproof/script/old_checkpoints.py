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


def ways_to_hide(baseline: Trace, arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yield the paths to try hiding. A checkpoint that the arguments name is meant to be resumed from."""
    for file in (Path(event.detail) for event in baseline.happened("resumes")[:1]):
        named = {os.path.abspath(word.rpartition("=")[2]) for word in arguments}
        in_series = file.parent.name[-1:].isdigit()
        if str(file) not in named and not (in_series and str(file.parent) in named):
            paths = [file.parent, file] if in_series else [file, file.parent]
            yield from (_series(path) for path in paths if not Path.cwd().is_relative_to(path))
