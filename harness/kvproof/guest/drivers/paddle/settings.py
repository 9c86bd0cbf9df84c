"""Settings that `fleet` must leave as they are without it."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle.distributed import fleet

# With FLAGS_ in front, each is a flag of the single-card path. `DistributedStrategy` has a field for the first four.
_FLAGS = (
    *("conv_workspace_size_limit", "cudnn_exhaustive_search", "cudnn_batchnorm_spatial_persistent"),
    *("sync_nccl_allreduce", "allocator_strategy", "eager_delete_tensor_gb", "check_nan_inf"),
)
# A field of `DistributedStrategy`, and the argument of `DataParallel` that it stands for.
_ARGUMENTS = {"find_unused_parameters": "find_unused_parameters", "last_comm_group_size_MB": "last_comm_buffer_size"}


def _flag(name: str) -> Any:
    """Return a flag's value, or None if this build lacks it."""
    try:
        return paddle.get_flags(f"FLAGS_{name}")[f"FLAGS_{name}"]
    except ValueError:
        return None


def declared() -> dict[str, str]:
    flags = {name: f"this build of Paddle has no FLAGS_{name}" if _flag(name) is None else "" for name in _FLAGS}
    return {**flags, **dict.fromkeys(_ARGUMENTS, "")}


def without_fleet() -> dict[str, Any]:
    """Return every setting. Call it before the job is joined."""
    arguments = inspect.signature(paddle.DataParallel).parameters
    defaults = {name: arguments[argument].default for name, argument in _ARGUMENTS.items()}
    return {**{name: _flag(name) for name in _FLAGS}, **defaults}


def with_fleet(name: str, before: Any) -> Any:
    """Return the flag if joining has changed it, and otherwise what a default strategy holds."""
    if name in _FLAGS and _flag(name) != before:
        return _flag(name)
    strategy = fleet.DistributedStrategy()
    return getattr(strategy, name, before) if name in _FLAGS else getattr(strategy, name)
