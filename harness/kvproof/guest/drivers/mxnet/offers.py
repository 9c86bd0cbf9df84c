"""What each of MXNet's kvstore types offers."""

from __future__ import annotations

from functools import lru_cache

import mxnet as mx

from kvproof.guest import KVStore
from kvproof.guest.drivers.mxnet import optimizers
from kvproof.guest.drivers.mxnet.store import MXNetStore
from kvproof.guest.drivers.mxnet.trainer import GluonTrainer

_FEATURES = (
    *optimizers.DEFAULTS,
    *("float16", "float64", "long_lists", "refusals", "factor_schedule", "linear_schedule", "schedule_base"),
    *("update_on_kvstore", "multipliers", "clip_norm", "multi_precision", "compression", "unused", "frozen", "tied"),
    *("clip_gradient", "buffer", "sparse", "capitals", "same_optimizer", "shifted", "resize"),
)
_LACKS = {
    "average": "MXNet's stores only sum",
    "bfloat16": "MXNet has bfloat16 only for inference",
    "dtype_refusals": "MXNet casts between types, and promises no refusal",
    "dead_peers": "an MXNet job waits for a dead worker to be restarted",
    "loss": "Gluon's Trainer reports no loss",
    "run_out": "MXNet needs the same number of steps from every worker",
    "skip_nonfinite": "MXNet skips updates only under its mixed-precision mode, which rewrites operators for good",
}
LATER_VERBS = ("pushpull", "broadcast")  # older releases lack them
_UNCOMPRESSED = "MXNet compresses only on device and distributed stores"
_NCCL_LACKS = {
    **dict.fromkeys(("sparse", "sparse_array"), "MXNet's nccl store refuses sparse arrays"),
    **dict.fromkeys(("long_lists", "short_lists"), "MXNet's nccl store keeps to one set of devices"),
}
_DISTRIBUTED_LACKS = {
    "set_updater": "MXNet's servers take an optimizer, not a function",
    "same_optimizer": "an MXNet job has one distributed store, whose keys belong to its first trainer",
}


def _lacks(name: str) -> dict[str, str]:
    lacks = dict(_LACKS)
    for verb in LATER_VERBS:
        if not hasattr(mx.kv.KVStore, verb):
            lacks[verb] = f"this release has no KVStore.{verb}"
    if "dist" in name:
        lacks.update(_DISTRIBUTED_LACKS)
    elif "device" not in name:
        lacks.update(compress=_UNCOMPRESSED, compression=_UNCOMPRESSED)
    if name == "nccl":
        lacks.update(_NCCL_LACKS)
    if "async" in name:
        lacks["clip_norm"] = "an asynchronous store gives no summed gradient"
    return lacks


def _offer(name: str, unavailable: str) -> KVStore:
    return KVStore(
        store=MXNetStore,
        trainer=GluonTrainer,
        features=_FEATURES,
        lacks=_lacks(name),
        conventions={"averaging": "once", "linear_start": "one"},
        distributed="dist" in name,
        asynchronous="async" in name,
        reusable="dist" not in name,
        own_gpus=True,
        unavailable=unavailable,
        tunings=("store-object",) if "async" in name else ("store-object", "split-step"),
        optimizer_defaults=optimizers.DEFAULTS,
    )


def _nccl_obstacle() -> str:
    try:
        from mxnet.runtime import Features
    except ImportError:
        return "this release cannot say whether it was built with NCCL"
    return "" if Features().is_enabled("NCCL") else "this build of MXNet has no NCCL"


@lru_cache(maxsize=None)
def declare(*, launched: bool) -> dict[str, KVStore]:
    no_servers = "kvproof starts MXNet's servers itself, so it takes no launcher" if launched else ""
    obstacles = {"local": "", "device": "", "nccl": _nccl_obstacle()}
    obstacles.update(dict.fromkeys(("dist_sync", "dist_device_sync", "dist_async"), no_servers))
    return {name: _offer(name, obstacle) for name, obstacle in obstacles.items()}
