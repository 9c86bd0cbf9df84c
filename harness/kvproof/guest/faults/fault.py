"""What a fault is, how it gets into a process, and how it proves that it changed something."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FIRED_VARIABLE = "KVPROOF_FAULT_FIRED"  # names the file that `fired` creates
TRAINER = "kvref.trainer.steps:Trainer"
LOOP = "kvproof.guest.drivers.reference.trainer:ReferenceTrainer"  # what a user of kvref writes


@dataclass(frozen=True)
class Fault:
    name: str
    invariants: tuple[str, ...]
    summary: str
    source: str  # the address of the public report that it is modelled on
    kvstore: str  # with `devices` and `workers`, a world where it bites
    devices: int
    workers: int
    symptom: str  # if the bug as reported is an error or a hang, words of the failure that shows it
    races: str  # a check in which it bites only if it wins a race, and which is therefore played again
    needs: str  # a feature that it bites in, and that the reference has only with an extra
    plant: Callable[[], None]


def fault(
    invariants: str,
    report: str,
    *,
    on: str = "device",
    devices: int = 0,
    workers: int = 0,
    symptom: str = "",
    races: str = "",
    needs: str = "",
) -> Callable[[Callable[[], None]], Fault]:
    """Make a fault of a function that plants it. The function gives the name, and its docstring the summary.

    Left unset, the world has two replicas: two workers of a distributed type, or two devices of another.
    """
    distributed = on.startswith("dist")

    def decorate(plant: Callable[[], None]) -> Fault:
        return Fault(
            name=plant.__name__.replace("_", "-"),
            invariants=tuple(invariants.split()),
            summary=" ".join((inspect.getdoc(plant) or "").split()),
            source=f"https://github.com/{report}",
            kvstore=on,
            devices=devices or (1 if distributed else 2),
            workers=workers or (2 if distributed else 1),
            symptom=symptom,
            races=races,
            needs=needs,
            plant=plant,
        )

    return decorate


def around(path: str) -> Callable[[Callable[..., Any]], None]:
    """Replace the function or method `module:name` by one that is given the original, then the arguments."""

    def decorate(replacement: Callable[..., Any]) -> None:
        module, _, dotted = path.partition(":")
        inner, _, name = dotted.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{inner}")
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*arguments: Any, **options: Any) -> Any:
            return replacement(original, *arguments, **options)

        setattr(owner, name, patched)

    return decorate


def fired(differs: object = True) -> bool:
    """Note that the fault makes a difference here, if it does, and say whether it does."""
    if differs and FIRED_VARIABLE in os.environ:
        os.close(os.open(os.environ[FIRED_VARIABLE], os.O_WRONLY | os.O_CREAT))
    return bool(differs)
