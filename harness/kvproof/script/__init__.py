"""Checks a PyTorch training script, unmodified. docs/script.md is the guide."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvproof.config.script import DEFAULTS, read_script_keywords
from kvproof.model.record import RunRecord, exit_status
from kvproof.script.request import Request

__all__ = ["assert_passes", "check"]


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
    intended: Mapping[str, str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> RunRecord:
    """Do what `kvproof script` does, and return the run record. It reads no config, and writes reports only to `out`.

    Raises `UsageError` for a wrong argument or a machine that cannot hold writes back, and `CannotTell` if the
    interpreter has no working torch.
    """
    from kvproof.report import publish, retract
    from kvproof.script.interpreter import Interpreter
    from kvproof.script.run import run_checks

    options = read_script_keywords(
        python=None if python is None else os.fspath(python),
        devices=devices if isinstance(devices, int | str) else list(devices),
        steps=steps,
        seed=seed,
        cpu=bool(cpu),
        allow_writes=bool(allow_writes),
        allow_unprotected=bool(allow_unprotected),
        deadline_s=deadline_s,
        intended={cause: str(reason).strip() or "intended" for cause, reason in (intended or {}).items()},
    )
    words = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    request = Request(script=os.fspath(script), module=module, arguments=words, **options)
    if out is not None:
        retract(Path(out))
    with Interpreter(request) as interpreter:
        record = run_checks(request, interpreter)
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
