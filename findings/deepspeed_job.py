"""A small model and its engine, for the scripts on DeepSpeed. It is no finding. Nothing is compiled."""

import importlib
import os

import torch

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="1")
deepspeed = importlib.import_module("deepspeed")
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes in float16 on any processor


class Gain(torch.nn.Module):
    """Its weights start at 1. The gradient of the sum of its outputs is its input."""

    def __init__(self, size=4):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size))

    def forward(self, x):
        return x * self.weight


class Gains(torch.nn.ModuleList):
    def forward(self, x, used):
        return sum(self[number](x) for number in used)


def engine_for(model, *, zero=None, optimizer=None, **config):
    """By default SGD at a rate of 1, with no clipping. An option of None is left unset."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"reduce_bucket_size": 1024, "allgather_bucket_size": 1024, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **config,
    }
    config = {key: value for key, value in config.items() if value is not None}
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def two_stages():
    """Return a pipeline of two `Gain`s, whose loss is the sum of its outputs."""
    deepspeed.init_distributed("gloo")
    return deepspeed.PipelineModule([Gain(), Gain()], num_stages=2, loss_fn=lambda outputs, _: outputs.sum())


def one_pass(engine, gradient, **arguments):
    dtype = next(engine.parameters()).dtype
    engine.backward(engine(torch.full((4,), gradient, dtype=dtype), **arguments).sum())
    engine.step()


def moved(model):
    """Return how far each of this rank's weights has moved, as the mean over its elements."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [round(1 - each.float().mean().item(), 4) for each in model.parameters()]
