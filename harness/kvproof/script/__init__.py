"""Checks a PyTorch training script, unmodified. docs/script.md is the guide."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from kvproof.config.script import DEFAULTS, read_script_keywords
from kvproof.model.record import RunRecord, exit_status
from kvproof.script.request import Request

__all__ = ["assert_passes", "check", "check_command"]


class _Options(TypedDict, total=False):
    arguments: Sequence[object]
    python: str | os.PathLike[str] | None
    devices: int | Sequence[int]
    steps: int
    seed: int
    cpu: bool
    allow_writes: bool
    allow_unprotected: bool
    deadline_s: float
    epochs: int | None
    resume_with: str | Sequence[object] | None
    reach_s: float
    intended: Mapping[str, str] | None
    out: str | os.PathLike[str] | None


def check(
    script: str | os.PathLike[str],
    *,
    module: bool = False,
    arguments: Sequence[object] = (),
    python: str | os.PathLike[str] | None = None,
    devices: int | Sequence[int] = DEFAULTS.devices,
    steps: int = DEFAULTS.steps,
    seed: int = 0,
    cpu: bool = False,
    allow_writes: bool = False,
    allow_unprotected: bool = False,
    deadline_s: float = DEFAULTS.deadline_s,
    epochs: int | None = None,
    resume_with: str | Sequence[object] | None = None,
    reach_s: float = DEFAULTS.reach_s,
    intended: Mapping[str, str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> RunRecord:
    """Do what `kvproof script` does, and return the run record. It reads no config, and writes reports only to `out`.

    Raises `UsageError` for a wrong argument or a machine that cannot hold writes back, and `CannotTell` if the
    interpreter has no working torch.
    """
    return _check(
        os.fspath(script),
        module=module,
        arguments=arguments,
        python=python,
        devices=devices,
        steps=steps,
        seed=seed,
        cpu=cpu,
        allow_writes=allow_writes,
        allow_unprotected=allow_unprotected,
        deadline_s=deadline_s,
        epochs=epochs,
        resume_with=resume_with,
        reach_s=reach_s,
        intended=intended,
        out=out,
    )


def check_command(command: str, **options: Unpack[_Options]) -> RunRecord:
    """Do what `kvproof script --command` does. It takes the keywords of `check`, apart from `module`."""
    if unknown := options.keys() - _Options.__annotations__.keys():
        raise TypeError(f"check_command() has no keyword {min(unknown)!r}")
    return _check("", command=command, **options)


def _words(given: Sequence[object]) -> list[str]:
    return shlex.split(given) if isinstance(given, str) else list(map(str, given))


def _check(script: str, *, module: bool = False, command: str | None = None, **given: Unpack[_Options]) -> RunRecord:
    from kvproof.report import publish, retract
    from kvproof.script.interpreter import Interpreter
    from kvproof.script.run import run_checks

    python, devices = given.get("python"), given.get("devices", DEFAULTS.devices)
    options = read_script_keywords(
        command=command,
        resume_with=shlex.join(_words(given.get("resume_with") or ())) or None,
        python=None if python is None else os.fspath(python),
        devices=devices if isinstance(devices, int | str) else list(devices),
        intended={cause: str(why).strip() or "intended" for cause, why in (given.get("intended") or {}).items()},
        **{key: given.get(key) for key in ("steps", "seed", "deadline_s", "epochs", "reach_s")},
        **{key: bool(given.get(key)) for key in ("cpu", "allow_writes", "allow_unprotected")},
    )
    words, out = _words(given.get("arguments", ())), given.get("out")
    request = Request(script=script, module=module, arguments=words, **options)
    if out is not None:
        retract(Path(out))
    with Interpreter(request) as interpreter:
        record = run_checks(request, interpreter, out=None if out is None else Path(out))
    if out is not None:
        publish(record, Path(out))
    return record


def assert_passes(record: RunRecord) -> None:
    """Raise `AssertionError`, with the findings, wherever `kvproof script` would not exit with 0.

    That includes a script whose gradients could not be judged. A `warn` does not raise.
    """
    from kvproof.script.terminal import describe

    __tracebackhide__ = True
    if exit_status(result.verdict for result in record.results):
        raise AssertionError("\n".join(line.plain for line in describe(record)).strip())
