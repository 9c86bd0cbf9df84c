"""Hands a process's plan to the new interpreters below it. Forked children have it anyway."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvproof.guest.protocol import lift, lower
from kvproof.guest.protocol.script import Plan, note_file

from .patching import after_import
from .sandbox import shelter

_PLAN = "KVPROOF_PLAN"
_STARTUP = str(Path(__file__).with_name("startup"))


def hand_down(plan: Plan) -> None:
    file = note_file(plan, plan.rank, "plan")
    Path(file).write_text(json.dumps(replace(plan, is_first=False), default=lower))
    os.environ[_PLAN] = file
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


def take_up(attach: Callable[[Plan], None]) -> None:
    """Call this in a new interpreter that is about to import torch, or has. `attach` is called once it has."""
    if os.path.exists(os.environ.get(_PLAN, "")):
        plan = json.loads(Path(os.environ[_PLAN]).read_text(), object_hook=lift)
        shelter.apply(plan.shelter)
        after_import("torch", lambda _: attach(plan))
