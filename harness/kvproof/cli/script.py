"""`kvproof script`: check a PyTorch training script, unmodified."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from kvproof.config import values
from kvproof.config.flags import DEFAULT_OUT, add_config_flag, add_flags
from kvproof.config.toml_file import read_toml
from kvproof.script import request
from kvproof.script.judges.finding import CAUSES

_READERS: dict[str, values.Reader] = {
    "python": values.text,
    "devices": partial(values.counts, most=request.MAX_DEVICES),
    "steps": partial(values.whole_number, least=1, most=request.MAX_STEPS),
    "seed": partial(values.whole_number, most=request.MAX_SEED),
    "cpu": values.switch,
    "allow_writes": values.switch,
    "allow_unprotected": values.switch,
    "deadline_s": values.seconds,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kvproof script (FILE | -m MODULE) [options] [-- the script's arguments]"
    add = parser.add_argument
    add("script", metavar="FILE", help="the file that torchrun would start")
    add("-m", dest="module", action="store_true", help="FILE is a module's name, as for `python -m`")
    add("--python", metavar="EXE", help="the interpreter that runs the script (default: kvproof's own)")
    add("--devices", metavar="2,4", help="device counts to compare with one device (default: 2)")
    add("--steps", metavar="N", help=f"optimizer steps to check (default: {request.DEFAULT_STEPS})")
    add("--cpu", action="store_const", const=True, help="run a script written for cuda and nccl on the CPU")
    add("--seed", metavar="N", help="the seed of whatever the script leaves unseeded (default: 0)")
    add("--allow-writes", action="store_const", const=True, help="let the script write its files for real")
    summary = "run even where the kernel cannot hold the script's writes back"
    add("--allow-unprotected", action="store_const", const=True, help=summary)
    summary = f"the longest that the script may go without a step (default: {request.DEFAULT_DEADLINE_S:g})"
    add("--deadline", dest="deadline_s", metavar="SECONDS", help=summary)
    add_config_flag(add)
    add_flags(add, only=("archive", "out"))
    # With "*", argparse would fill it with nothing as soon as it met FILE.
    add("passed_on", nargs="+", default=[], help=argparse.SUPPRESS).required = False


def _intended(value: object, place: str) -> dict[str, str]:
    return {
        values.one_of(cause, place, "cause", CAUSES): values.text(reason, f"{place}.{cause}")
        for cause, reason in values.table(value, place).items()
    }


def _configured(named: str | None) -> dict[str, Any]:
    """Read the `[script]` table. The rest of the config belongs to `kvproof run`."""
    path = Path(named or ".")
    path = path / "kvproof.toml" if path.is_dir() else path
    if named is None and not os.path.lexists(path):
        return {}
    table: object = next((value for key, value in read_toml(path).items() if values.fold(key) == "script"), {})
    found = values.fields(table, f"{path}: script.", _READERS | {"intended": _intended})
    if "/" in found.get("python", ""):
        found["python"] = os.path.join(path.parent, os.path.expanduser(found["python"]))
    return found


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from kvproof.model.record import exit_status
    from kvproof.report import publish, retract, terminal
    from kvproof.script.interpreter import Interpreter
    from kvproof.script.run import run_checks
    from kvproof.script.terminal import describe

    options = _configured(arguments.config)
    for name, read in _READERS.items():
        if (value := getattr(arguments, name)) is not None:
            options[name] = read(value, "--" + name.removesuffix("_s").replace("_", "-"))
    asked = request.Request(script=arguments.script, module=arguments.module, arguments=arguments.passed_on, **options)
    out = Path(arguments.out or DEFAULT_OUT)
    archive = Path(arguments.archive) if arguments.archive else None
    retract(out, archive=archive)
    with Interpreter(asked) as interpreter:
        record = run_checks(asked, interpreter, announce=lambda doing: print(f"kvproof: {doing}", file=sys.stderr))
    triage = publish(record, out, archive=archive)
    console = Console(file=sys.stdout, soft_wrap=True, highlight=False, markup=False, emoji=False)
    console.print(*describe(record), sep="\n")
    if triage:
        terminal.print_triage(triage, most_cells=0)
    console.print(f"Report: {out / 'index.html'}")
    return exit_status(result.verdict for result in record.results)
