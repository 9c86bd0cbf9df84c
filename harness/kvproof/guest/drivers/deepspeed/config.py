"""DeepSpeed's JSON config for a scenario, and the options in it that must change no result."""

from __future__ import annotations

from typing import Any

from kvproof.guest import Setup

_OFFLOADED = {"device": "cpu", "pin_memory": False}
_ZERO: dict[str, dict[str, Any]] = {  # within `zero_optimization`
    "offload": {"offload_optimizer": _OFFLOADED},
    "offload_weights": {"offload_param": _OFFLOADED},
    "small_buckets": {"reduce_bucket_size": 16, "allgather_bucket_size": 8, "sub_group_size": 8},
    "overlap": {"overlap_comm": True},
    "loose_gradients": {"contiguous_gradients": False},
    "all_reduce": {"reduce_scatter": False},
    "round_robin": {"round_robin_gradients": True},
    "persistent": {"stage3_param_persistence_threshold": 10},
}
_OTHER: dict[str, dict[str, Any]] = {
    "float32_accumulation": {"data_types": {"grad_accum_dtype": "fp32"}},
    "predivide": {"gradient_predivide_factor": 2.0},
    "prescale": {"prescale_gradients": True},
    "recompute": {"pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False}},
}


def _precision(setup: Setup) -> dict[str, Any]:
    if setup.dtype == "float16":  # no sound gradient overflows at 128, and a few skips leave that above its floor of 1
        return {
            "fp16": {"enabled": True, **({"initial_scale_power": 7} if setup.skip_nonfinite else {"loss_scale": 1})}
        }
    if setup.dtype == "bfloat16":
        return {"bf16": {"enabled": True, **({"check_grad_overflow": True} if setup.skip_nonfinite else {})}}
    return {}


def tunings(setup: Setup) -> list[str]:
    """A tuning's name may join several options with a plus. Those that are not in the config are the trainer's."""
    return setup.tuning.split("+")


def least(stage: int, micro_batches: int = 1) -> dict[str, Any]:
    """Return what it takes to run one of torch's optimizers on a small model.

    By default a bucket takes 2 GB, and ZeRO 3 keeps a whole copy of every small weight.
    """
    sizes = {"reduce_bucket_size": 8192, "allgather_bucket_size": 8192, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only its loader and its logs go by this
        "gradient_accumulation_steps": micro_batches,
        "zero_optimization": {"stage": stage, **sizes},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def of(setup: Setup, stage: int, micro_batches: int) -> dict[str, Any]:
    config = {**least(stage, micro_batches), **_precision(setup), "gradient_clipping": setup.clip_norm or 0.0}
    for tuning in tunings(setup):
        config["zero_optimization"].update(_ZERO.get(tuning, {}))
        config.update(_OTHER.get(tuning, {}))
    return config
