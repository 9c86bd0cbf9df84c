"""Checks edited scripts in an interpreter that several tests share, since its imports cost more than a check."""

import contextlib
import os
from pathlib import Path
from unittest import mock

from kvproof.script.interpreter import Interpreter
from kvproof.script.request import Request
from kvproof.script.run import run_checks
from kvproof.script.terminal import describe

HERE = Path(__file__).parent
DROPOUT_INSIDE = ["attention", "recurrent"]  # the arguments of cards/dropout_inside.py


@contextlib.contextmanager
def checker(python, folder, *, imports="", **variables):
    """Give a function that checks a script of this folder, with each pair of `edits` applied."""
    file, opening = folder / "train.py", folder / "opening.py"
    opening.write_text(imports)

    def check(script, *edits, **options):
        text = (HERE / script).read_text()
        for old, new in edits:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        file.write_text(text)
        with mock.patch.dict(os.environ, variables):
            options = {"steps": 2, "reach_s": 0, **options}
            record = run_checks(Request(script=str(file), python=str(python), **options), interpreter)
        print(*(line.plain for line in describe(record)), sep="\n")
        return record

    with mock.patch.dict(os.environ, variables):
        interpreter = Interpreter(Request(script=str(opening), python=str(python)))
    with interpreter:
        yield check


def outcome(record):
    """Return the device mode, and each finding's verdict and cause or else the verdict on the gradients."""
    [mode] = {result.device_mode for result in record.results}
    [gradient] = [result for result in record.results if result.check == "equivalence.gradient"]
    found = [f"{result.verdict} {result.cause}" for result in record.results if result.cause]
    return mode, ", ".join(found) or gradient.verdict


def steps_matched(record):
    """Count the steps whose gradient was that of the joined batch."""
    [gradient] = [result for result in record.results if result.check == "equivalence.gradient"]
    return gradient.compared.get("steps", 0)


def changes(record):
    """Return what the report lists as changed."""
    [note] = [note for note in record.run.notes if note.startswith("kvproof changed how the script runs: ")]
    return note.partition(": ")[2].removesuffix(".").split("; ")
