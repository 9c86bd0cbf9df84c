"""What each of Paddle's ways of synchronising offers."""

from __future__ import annotations

from dataclasses import replace

from kvproof.guest import KVStore
from kvproof.guest.drivers.paddle import collectives, job, optimizers, settings, trainers

_NO_NAMES = "collectives are matched by their order, and have no names"
_NO_SERVER = "Paddle's parameter server needs static-graph mode"
_LACKS = {
    **dict.fromkeys(("keys_by_name", "refusals", "dtype_refusals"), _NO_NAMES),
    **dict.fromkeys(("update_on_kvstore", "placement", "capitals", "set_optimizer", "set_updater"), _NO_SERVER),
    **dict.fromkeys(("compress", "compression"), "Paddle has no 2-bit compression"),
    **dict.fromkeys(("loss", "evaluate"), "Paddle leaves this to the user's loop"),
    **dict.fromkeys(("sparse", "sparse_array"), "the driver keeps to what Paddle has on gloo too: dense tensors"),
    "long_lists": "a collective takes one tensor from each rank",
    "ftml": "paddle.optimizer has no FTML",
    "skip_nonfinite": "the driver keeps to what works on the CPU too, where Paddle's GradScaler switches itself off",
    "norm": "Paddle clips inside the optimizer, and does not report the norm",
    "fit_from": "Paddle's sampler keeps no position; that is left to the user's loop",
    "run_out": "Paddle has no way for a rank to run out of batches",
    "same_optimizer": "a Paddle optimizer belongs to the parameters that it was built with",
    "schedule_base": "a Paddle scheduler always holds the base learning rate itself",
    "shifted": "a rank keeps its one device",
}
_ON_NCCL = {"dead_peers": "NCCL notices only when its timeout of minutes has passed"}
_NO_KERNELS = dict.fromkeys(
    ("float16", "bfloat16"),
    "the driver keeps to what works on the CPU too, where Paddle lacks the 16-bit kernels to train",
)
# Paddle has each of these on the CPU alone, or on GPUs alone.
ON_SOME_MACHINES = (*_ON_NCCL, *_NO_KERNELS, "sparse", "sparse_array", "skip_nonfinite")
_CONVENTIONS = {"momentum": "buffer", "adam_epsilon": "corrected", "padding": "replicas", "drop_last": "padded"}


def declare() -> dict[str, KVStore]:
    lacks = {**_LACKS, **(_ON_NCCL if job.has_gpus() else {})}
    store = KVStore(
        store=collectives.Collectives,
        features=("float16", "bfloat16", "float64", "dead_peers"),
        lacks=lacks,
        process_per_device=True,
        own_gpus=True,
    )
    data_parallel = replace(
        store,
        store=None,
        trainer=trainers.DataParallel,
        features=(*optimizers.FEATURES, "float64", "dead_peers", "unused", "frozen", "tied", "buffer", "resize"),
        lacks={**lacks, **_NO_KERNELS},
        conventions=_CONVENTIONS,
        tunings=trainers.TUNINGS,
        entry_points={"init_parallel_env": job.init_parallel_env},
        optimizer_defaults=optimizers.DEFAULTS,
    )
    through_fleet = replace(
        data_parallel,
        trainer=trainers.Fleet,
        entry_points={**data_parallel.entry_points, "fleet.init": job.fleet_init},
        settings=settings.declared(),
    )
    return {"collectives": store, "data_parallel": data_parallel, "fleet": through_fleet}
