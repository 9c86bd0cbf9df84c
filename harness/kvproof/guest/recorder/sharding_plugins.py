"""Has accelerate, Trainer and Lightning set up FSDP or DeepSpeed on the CPU, as they would on cards.

By themselves, accelerate and Trainer would silently use DDP there, and Lightning would refuse.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from .changes import note_change
from .patching import after_import, by_name, wrap


def allow_on_the_cpu() -> None:
    after_import("accelerate.state", _patch_state)
    after_import("accelerate.utils.dataclasses", _patch_plugin)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(
            f"{package}.trainer.connectors.accelerator_connector", functools.partial(_patch, "_AcceleratorConnector")
        )
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.connector", functools.partial(_patch, "_Connector"))


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _patch_state(module: Any) -> None:
    def construct(original: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
        is_new = not type(state)._shared_state
        original(state, *args, **kwargs)
        if is_new and state.distributed_type == "MULTI_CPU":
            _choose_plugin(module.DistributedType, state, by_name(functools.partial(original, state), args, kwargs))
            module.PartialState._shared_state["distributed_type"] = state.distributed_type

    wrap(module, "AcceleratorState.__init__", construct, needed_by=())


def _choose_plugin(kinds: Any, state: Any, call: dict[str, Any]) -> None:
    if call.get("deepspeed_plugin") and _is_on("ACCELERATE_USE_DEEPSPEED"):
        note_change("accelerate was made to use DeepSpeed on the CPU")
        given = state.deepspeed_plugins = call["deepspeed_plugin"]
        plugins = list(given.values()) if isinstance(given, dict) else [given]
        for plugin in plugins:
            plugin.set_mixed_precision(state._mixed_precision)
        state.distributed_type, state._mixed_precision = kinds.DEEPSPEED, "no"
        plugins[0].select(_from_accelerator_state=True)
    elif call.get("fsdp_plugin"):
        note_change("accelerate was made to use FSDP on the CPU")
        state.distributed_type, state.fsdp_plugin = kinds.FSDP, call["fsdp_plugin"]
        if state._mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state._mixed_precision)


def _patch_plugin(module: Any) -> None:
    def finish(original: Callable[[Any], None], plugin: Any) -> None:
        """With `sync_module_states` it refuses the CPU, as the place for weights that have yet to be made."""
        backend = module.get_torch_accelerator_backend
        module.get_torch_accelerator_backend = lambda *_, **__: ("meta", None)
        try:
            original(plugin)
        finally:
            module.get_torch_accelerator_backend = backend
        if plugin.sync_module_states:
            plugin.param_init_fn = lambda layer: layer.to_empty(device="cpu", recurse=False)

    if hasattr(module, "get_torch_accelerator_backend"):
        wrap(module, "FullyShardedDataParallelPlugin.__post_init__", finish, needed_by=())


def _patch(connector: str, module: Any) -> None:
    wrap(module, f"{connector}._check_strategy_and_fallback", _check_strategy, needed_by=())


def _check_strategy(original: Callable[[Any], None], connector: Any) -> None:
    strategy, accelerator = connector._strategy_flag, connector._accelerator_flag
    if "fsdp" in (strategy if isinstance(strategy, str) else type(strategy).__name__).lower():
        note_change("Lightning was made to use FSDP on the CPU")
        connector._accelerator_flag = "cuda"
    try:
        original(connector)
    finally:
        connector._accelerator_flag = accelerator
