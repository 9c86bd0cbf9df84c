"""Gives Lightning and Fabric the device count, which they take from the script and not from its launcher."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from kvproof.guest.protocol.script import Plan

from .changes import note_change
from .patching import after_import, wrap

_ALL = ("auto", -1, "-1")


def adapt(plan: Plan) -> None:
    def patch_trainer(module: Any) -> None:
        wrap(module, "Trainer.__init__", partial(_construct, plan))

    def patch_fabric(module: Any) -> None:
        wrap(module, "Fabric.__init__", partial(_construct, plan))
        if plan.launch == "ranks":
            wrap(module, "Fabric._validate_launched", _launch_if_needed, needed_by=())

    def set_rank(module: Any) -> None:  # it was read at import, before the fork
        module.rank_zero_only.rank = plan.rank

    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", patch_trainer)
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.fabric", patch_fabric)
        if plan.launch == "ranks" and plan.is_first:
            after_import(f"{package}.utilities.rank_zero", set_rank)


def _construct(plan: Plan, original: Callable[..., None], owner: Any, **options: Any) -> None:
    if os.environ.get("LT_CLI_USED") == "1":  # `fabric run` says all this itself
        return original(owner, **options)
    devices, nodes = options.get("devices", "auto"), options.get("num_nodes", 1)
    if devices in _ALL:
        if plan.world > 1:
            note_change("Lightning's `devices` was set to the device count")
    elif (len(devices) if isinstance(devices, (list, tuple)) else devices) not in (plan.world, str(plan.world)):
        note_change(f"Lightning's `devices` was set to the device count, and not to {devices}", may_crash=True)
    if nodes != 1:
        note_change(f"Lightning's `num_nodes` was set to 1, and not to {nodes}")
    options.update(devices=plan.world, num_nodes=1)
    accelerator = options.get("accelerator", "auto")
    if plan.cpu or (accelerator == "auto" and not plan.cards):
        if accelerator not in ("auto", "cpu"):
            note_change(f"Lightning's `accelerator` was set to cpu, and not to {accelerator}")
        options["accelerator"] = "cpu"
    original(owner, **options)


def _launch_if_needed(original: Callable[[Any], None], fabric: Any) -> None:
    try:
        original(fabric)
    except RuntimeError:
        note_change("`Fabric.launch()` was called for the script, as `fabric run` would")
    else:
        return
    fabric.launch()
