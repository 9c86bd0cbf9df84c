"""Bugs planted inside torch. The file that `FAULT_CHOICE` names holds the name of the one to plant, or nothing."""

import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint import default_planner
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param
from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.distributed.tensor.parallel import loss as parallel_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler


def plant():
    if name := Path(os.environ["FAULT_CHOICE"]).read_text():
        globals()[name]()


def around(owner, name):
    """Replace a function by the decorated one, which gets the original first."""
    original = getattr(owner, name)
    return lambda patch: setattr(owner, name, lambda *args, **options: patch(original, *args, **options))


def all_reduce_misses_the_tail():
    around(dist, "all_reduce")(lambda real, tensor, **options: real(tensor.view(-1)[: 1 << 20], **options))


def broadcast_from_the_last_rank():
    around(dist, "broadcast")(lambda real, tensor, src, **options: real(tensor, dist.get_world_size() - 1, **options))


def barrier_does_not_wait():
    dist.barrier = lambda: None


def reduce_takes_the_maximum():
    around(dist, "reduce")(lambda real, tensor, dst: real(tensor, dst, op=dist.ReduceOp.MAX))


def all_gather_in_reverse():
    around(dist, "all_gather")(lambda real, outs, tensor: real(outs[::-1], tensor))


def init_turns_benchmark_on():
    @around(dist, "init_process_group")
    def _(real, *args, **options):
        real(*args, **options)
        torch.backends.cudnn.benchmark = True


def ddp_builds_its_own_group():
    around(DDP, "__init__")(lambda real, *args, **options: real(*args, process_group=dist.new_group(), **options))


def ddp_sums():
    def total(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    class Summing(DDP):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.register_comm_hook(None, total)

    torch.nn.parallel.DistributedDataParallel = Summing


def fp16_hook_divides_last():
    def mean(_, bucket):
        summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return summed.then(lambda done: done.value()[0].div_(dist.get_world_size()))

    default_hooks.fp16_compress_hook = mean


def fsdp_divides_last():
    @around(_fsdp_collectives, "_get_gradient_divide_factors")
    def _(real, *args, **options):
        before, after, *operations = real(*args, **options)
        return (None, before * after, *operations) if before else (before, after, *operations)


def momentum_is_the_first_gradient():
    @around(torch.optim.SGD, "step")
    def _(real, optimizer):
        plain = [each for group in optimizer.param_groups if not group["weight_decay"] for each in group["params"]]
        fresh = [each for each in plain if not optimizer.state[each]]
        real(optimizer)
        for each in fresh:
            optimizer.state[each]["momentum_buffer"] = each.grad


def ddp_skips_the_first_broadcast():
    torch.nn.parallel.distributed._sync_module_states = lambda *args, **options: None


def ddp_stops_syncing_buffers():
    DDP._sync_buffers = lambda self: None


def no_sync_never_ends():
    @contextlib.contextmanager
    def no_sync(self):
        self.require_backward_grad_sync = False
        yield

    DDP.no_sync = no_sync


def fp16_hook_divides_twice():
    @around(default_hooks, "_compress_hook")
    def _(real, dtype, group, bucket):
        bucket.buffer().div_(dist.get_world_size())
        return real(dtype, group, bucket)


def join_skips_the_final_broadcast():
    DDP._sync_final_model = lambda self, is_last_joiner: None


def join_ignores_its_divisor():
    around(DDP, "join_hook")(lambda real, self, **options: real(self))


def zero_keeps_its_shard():
    Zero._sync_params = lambda self: None


def zero_ignores_a_new_rate():
    Zero._sync_param_groups = staticmethod(lambda source, destination: None)


def fsdp_divides_twice():
    @around(_fsdp_collectives, "foreach_reduce_scatter_copy_in")
    def _(real, gradients, flat, ranks):
        real(gradients, flat, ranks)
        flat.div_(ranks)


def clipping_by_the_local_norm():
    @around(torch.nn.utils.clip_grad, "_get_total_norm")
    def _(real, tensors, *args):
        return real([each.to_local() for each in tensors], *args)


def adam_counts_each_rank():
    @around(torch.optim.Adam, "step")
    def _(real, self):
        real(self)
        for state in self.state.values():
            state["step"] += dist.get_world_size() - 1


def schedule_steps_for_each_rank():
    @around(torch.optim.lr_scheduler.LRScheduler, "step")
    def _(real, self):
        for _ in range(1 if self.last_epoch < 0 else dist.get_world_size()):
            real(self)


def scaler_never_skips():
    torch.amp.GradScaler._maybe_opt_step = lambda self, optimizer, state: optimizer.step()


def loading_drops_the_moments():
    around(torch.optim.Optimizer, "load_state_dict")(lambda real, self, saved: real(self, {**saved, "state": {}}))


def sampler_ignores_the_epoch():
    DistributedSampler.set_epoch = lambda self, epoch: None


def sampler_seeds_each_rank_apart():
    @around(DistributedSampler, "__init__")
    def _(real, *args, **options):
        real(*args, seed=int(torch.randint(1 << 30, ())), **options)


def sampler_ignores_drop_last():
    around(DistributedSampler, "__init__")(lambda real, *args, drop_last, **options: real(*args, **options))


def _doubled_backward(tensor):
    return 2 * tensor - tensor.detach()


def column_input_is_not_reduced():
    """Each rank keeps its own part of the input's gradient, as if that were the whole."""
    from torch.distributed.tensor import _api

    @around(_api._FromTorchTensor, "backward")
    def _(backward, ctx, gradient):
        if gradient.placements[0].is_partial():
            return (gradient.to_local(), *[None] * (len(ctx.needs_input_grad) - 1))
        return backward(ctx, gradient)


def last_stage_is_not_scaled():
    around(pipelining.stage._PipelineStageBase, "scale_grads")(
        lambda real, stage, factor: real(stage, 1 if stage.is_last else factor)
    )


def schedule_clears_gradients():
    @around(pipelining.schedules.PipelineScheduleSingle, "step")
    def _(real, schedule, *args, **options):
        if schedule._has_backward:
            schedule._stage.submod.zero_grad()
        return real(schedule, *args, **options)


def evaluation_clears_gradients():
    @around(pipelining.schedules._PipelineSchedule, "eval")
    def _(real, schedule, *args, **options):
        schedule._stage.submod.zero_grad()
        return real(schedule, *args, **options)


def split_backward_skips_the_weights():
    pipelining.stage.stage_backward_weight = lambda weights, groups, **_: ()


def norm_of_the_local_shards():
    around(torch.nn.utils.clip_grad, "_get_total_norm")(
        lambda real, tensors, *args: real([each.to_local() for each in tensors], *args)
    )


def column_style_thaws():
    @around(ColwiseParallel, "_partition_linear_fn")
    def _(real, style, name, module, mesh):
        real(style, name, module.requires_grad_(), mesh)


def parallel_softmax_of_one_shard():
    parallel_loss._log_softmax = lambda x, dim, *_: x - x.logsumexp(dim, keepdim=True)


def exchange_doubles_its_gradient():
    around(_functional_collectives, "all_to_all_single_autograd")(lambda real, *args: _doubled_backward(real(*args)))


def uneven_shard_loses_its_last_row():
    @around(RowwiseParallel, "_partition_embedding_fn")
    def _(real, style, name, module, mesh):
        if len(module.weight) % mesh.size():
            module.weight.data[-1] = 0
        real(style, name, module, mesh)


def split_embedding_trains_its_padding():
    @around(RowwiseParallel, "_apply")
    def _(real, style, module, mesh):
        module.padding_idx = None
        return real(style, module, mesh)


def sequence_style_keeps_no_bias():
    @around(SequenceParallel, "_apply")
    def _(real, style, module, mesh):
        real(style, module, mesh)
        if getattr(module, "bias", None) is not None:
            module.bias.register_hook(torch.zeros_like)
        return module


def backward_gathers_the_first_weights():
    @around(_fsdp_param.FSDPParam, "init_unsharded_param")
    def _(real, param):
        real(param)
        first = vars(param).setdefault("first", param.unsharded_param.detach().clone())
        if torch._C._current_graph_task_id() >= 0:
            param.unsharded_param.data.copy_(first)


def loading_keeps_the_new_biases():
    @around(default_planner, "create_default_local_load_plan")
    def _(real, state, *args, **options):
        return real({key: each for key, each in state.items() if not key.endswith("bias")}, *args, **options)


def loading_reads_one_saved_shard():
    @around(default_planner, "_create_read_items")
    def _(real, *args):
        return real(*args)[:1]


def fsdp1_does_not_divide():
    _runtime_utils._div_if_needed = lambda tensor, factor: None


def hsdp_keeps_its_replicas_apart():
    @around(_fsdp_collectives.dist, "all_reduce")
    def _(real, tensor, *args, **options):
        return None if tensor.is_floating_point() else real(tensor, *args, **options)
