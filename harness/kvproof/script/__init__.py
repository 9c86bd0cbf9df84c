"""Checks a PyTorch training script, unmodified. docs/script.md is the guide."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvproof.model.record import RunRecord, exit_status
from kvproof.script.request import DEFAULT_DEADLINE_S, DEFAULT_DEVICES, DEFAULT_STEPS, Request

__all__ = ["assert_passes", "check"]


def check(
    script: str | os.PathLike[str],
    *,
    module: bool = False,
    arguments: Sequence[object] = (),
    python: str | os.PathLike[str] | None = None,
    devices: int | Sequence[int] = DEFAULT_DEVICES,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    cpu: bool = False,
    allow_writes: bool = False,
    allow_unprotected: bool = False,
    deadline_s: float = DEFAULT_DEADLINE_S,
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

    request = Request(
        script=os.fspath(script),
        module=module,
        arguments=shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments)),
        python=sys.executable if python is None else os.fspath(python),
        devices=[devices] if isinstance(devices, int | str) else devices,
        steps=steps,
        seed=seed,
        cpu=cpu,
        allow_writes=allow_writes,
        allow_unprotected=allow_unprotected,
        deadline_s=deadline_s,
        intended=intended or {},
    )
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
