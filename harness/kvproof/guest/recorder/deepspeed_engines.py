"""Finds the weights in the flat partitions of DeepSpeed's optimizers, and shows its step as one step."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as distributed
from torch import Tensor

from kvproof.guest.protocol.script import Occurrence

from . import deepspeed_operators, flat, source_lines
from .backward import log_clipping
from .changes import note_change
from .observer import Observer
from .patching import after_import, wrap
from .tape import Reader
from .tensors import state_sketch, unwatched
from .weights import is_a

_ZERO, _ZERO_3 = {"DeepSpeedZeroOptimizer"}, {"DeepSpeedZeroOptimizer_Stage3"}


def _ranks(group: Any) -> list[int]:
    return list(distributed.get_process_group_ranks(group or distributed.group.WORLD))


def _in_the_model(piece: flat.Piece) -> Tensor:
    weight: Any = piece.weight
    own: Tensor = (
        weight.ds_tensor.data[: len(piece.span)]
        if piece.is_hollow
        else weight.data.view(-1)[piece.span.start : piece.span.stop]
    )
    return own


def _copy_to_the_model(piece: flat.Piece) -> None:
    weight: Any = piece.weight
    values = piece.cut(piece.holder)
    _in_the_model(piece).copy_(values.view(-1))
    if piece.is_hollow and weight.ds_status.name == "AVAILABLE":  # small weights stay gathered
        if piece.shard is None:
            weight.data.copy_(values)
        elif not weight.ds_active_sub_modules:
            weight.partition()


def _linked(piece: flat.Piece) -> flat.Piece:
    piece.working, piece.publish = functools.partial(_in_the_model, piece), functools.partial(_copy_to_the_model, piece)
    return piece


def _of_a_buffer(weights: list[Tensor], buffer: Tensor, master: Tensor, group: list[int]) -> Iterator[flat.Piece]:
    """The weights are views of one buffer. Each rank of the group has a master copy of an equal part of it."""
    first = group.index(distributed.get_rank()) * master.numel()
    for weight in weights:
        at = (weight.data_ptr() - buffer.data_ptr()) // buffer.element_size()
        span = range(max(0, first - at), min(weight.numel(), first + master.numel() - at))
        offset = at + span.start - first if span else 0
        yield _linked(
            flat.Piece(
                weight.shape, span or range(0), group, weight, master, offset, master.numel(), is_replicated=True
            )
        )


def _of_a_partition(weight: Any, master: Tensor | None = None, offset: int = 0) -> flat.Piece:
    """In stage 3, each weight is cut into equal parts by itself."""
    group, size = _ranks(weight.ds_process_group), weight.ds_tensor.ds_numel
    first = group.index(distributed.get_rank()) * size
    span = range(first, min(first + size, weight.ds_numel)) or range(0)
    holder = weight.ds_tensor if master is None else master
    return _linked(flat.Piece(weight.ds_shape, span, group, weight, holder, offset, holder.numel(), is_hollow=True))


def _pieces(outer: Any) -> list[list[flat.Piece]] | None:
    """Return those of each parameter group, if DeepSpeed's optimizer has master copies."""
    if is_a(outer, _ZERO_3):
        groups: list[list[flat.Piece]] = [[] for _ in outer.optimizer.param_groups]
        for index, (weights, master) in enumerate(zip(outer.fp16_groups, outer.fp32_partitioned_groups_flat)):
            offset = 0
            for weight in weights:
                groups[outer.sub_group_to_group_id[index]].append(_of_a_partition(weight, master, offset))
                offset += weight.ds_tensor.ds_numel
        return groups
    alone = [distributed.get_rank()]
    if is_a(outer, _ZERO):
        parts = outer.bit16_groups, outer.bit16_groups_flat, outer.single_partition_of_fp32_groups
        ranks = list(map(_ranks, outer.real_dp_process_group))
    elif is_a(outer, {"BF16_Optimizer"}):
        parts = outer.bf16_groups, outer.bf16_groups_flat, outer.fp32_groups_flat_partition
        ranks = list(map(_ranks, outer.real_dp_process_group))
    elif is_a(outer, {"FP16_Optimizer"}):
        parts, ranks = (
            (outer.fp16_groups, outer.fp16_groups_flat, outer.fp32_groups_flat),
            [alone] * len(outer.fp16_groups),
        )
    elif is_a(outer, {"FP16_UnfusedOptimizer"}):
        pairs = map(zip, outer.fp16_groups, outer.fp32_groups)
        return [[next(_of_a_buffer([each], each, master, alone)) for each, master in group] for group in pairs]
    else:
        return None
    return [list(_of_a_buffer(*each)) for each in zip(*parts, ranks)]


def _unknown_construct(engine: Any) -> str:
    """Name what keeps weights or steps where no piece shows them."""
    outer = engine.optimizer
    if getattr(outer, "swap_optimizer", False) or getattr(outer, "params_in_nvme_and_cpu", False):
        return "DeepSpeed's offloading to NVMe"
    if getattr(outer, "partial_offload", 1) != 1 and getattr(outer, "offload_optimizer", False):
        return "DeepSpeed's partial offloading"
    if getattr(outer, "zenflow", False) or is_a(getattr(outer, "optimizer", None), {"MuonWithAuxAdam"}):
        return "DeepSpeed's ZenFlow or Muon, which update weights outside the optimizer's step"
    return ""


class DeepSpeedEngines:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._waiting: dict[int, Tensor | None] = {}  # the gradients of the groups that have yet to be stepped
        self._copied: list[flat.Piece] = []  # those that have a master copy
        self._masters: dict[int, bytes] = {}  # their sketches by a stand-in's id, as DeepSpeed last left them
        self._untrained: dict[str, flat.Piece] = {}  # what stage 3 shards and no optimizer holds, such as a teacher
        self._last: dict[str, bytes] = {}  # their sketches, as the last step began
        after_import("deepspeed", self._patch)
        if observer.plan.role in ("rank", "replay"):
            observer.before_step.append(self._look_at_untrained)
        if observer.plan.role == "rank":
            observer.before_step.append(self._look_for_changes)

    def _note_masters(self) -> None:
        """A script that sets a master copy means to, and the next step brings the model up to date."""
        observer = self._observer
        if observer.plan.role == "rank":
            with observer.tape.paused(), unwatched():
                stand_ins = (piece.stand_in() for piece in self._copied)
                self._masters = {id(each): state_sketch(each) for each in stand_ins}

    def _then_note_masters(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._note_masters()
        return result

    def _look_for_changes(self) -> None:
        observer = self._observer
        changed = (
            name
            for name, each in observer.models.trained().items()
            if flat.changed_beside(each) is not None and self._masters.get(id(each)) == state_sketch(each)
        )
        name = next(changed, "")
        if name:
            observer.channel.send(Occurrence("master-stale", source_lines.site(), observer.tape.window, name))

    def _look_at_untrained(self) -> None:
        """Say whether the script has written to those shards since the last step."""
        now = {name: state_sketch(piece.stand_in()) for name, piece in self._untrained.items() if piece.span}
        if now and now.keys() == self._last.keys():
            moved = [name for name in now if now[name] != self._last[name]]
            what, name = "shards-moved" if moved else "shards-still", (moved or list(now))[0]
            self._observer.channel.send(Occurrence(what, step=self._observer.tape.window, detail=name))
        self._last = now

    def _patch(self, package: Any) -> None:
        if not hasattr(package, "runtime"):  # a module of the script's own
            return
        deepspeed_operators.replace(package)
        runtime = package.runtime
        wrap(runtime, "engine.DeepSpeedEngine.__init__", self._construct)
        wrap(runtime, "engine.DeepSpeedEngine._configure_optimizer", self._unrecorded)
        wrap(runtime, "engine.DeepSpeedEngine.clip_fp32_gradients", self._clip_whole, needed_by=())
        for name in ("_take_model_step", "load_checkpoint"):
            wrap(runtime, f"engine.DeepSpeedEngine.{name}", self._then_note_masters, needed_by=())
        wrap(runtime, "utils.CheckOverflow.has_overflow", self._overflows, needed_by=())
        wrap(runtime, "bf16_optimizer.BF16_Optimizer.step", self._step_in_bfloat16, needed_by=())
        for module, name in (
            ("zero.stage_1_and_2", "DeepSpeedZeroOptimizer"),
            ("zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
            ("fp16.fused_optimizer", "FP16_Optimizer"),
            ("fp16.unfused_optimizer", "FP16_UnfusedOptimizer"),
        ):
            after_import(f"deepspeed.runtime.{module}", functools.partial(self._patch_optimizer, name))

    def _patch_optimizer(self, name: str, module: Any) -> None:
        wrap(module, f"{name}.unscale_and_clip_grads", self._clip, needed_by=())
        wrap(module, f"{name}._optimizer_step", self._step_group, needed_by=())
        wrap(module, f"{name}.has_overflow", self._overflows, needed_by=())

    def _overflows(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A replay skips the steps that the ranks skip, so that its loss scale stays theirs."""
        found, tape = original(*args, **kwargs), self._observer.tape
        if not (tape.listening and "float16" in self._observer.window.precision):
            return found
        found = tape.micro < tape.micro_expected if isinstance(tape, Reader) else found
        if found:
            self._observer.channel.send(Occurrence("scaler-skip", source_lines.site(), tape.window))
        return found

    def _unrecorded(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """To make its state, some releases step the optimizer once."""
        with self._observer.tape.paused():
            original(*args, **kwargs)

    def _construct(self, original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        construct = _unknown_construct(engine)
        if construct:
            self._observer.channel.send(Occurrence("unknown-sharding", source_lines.site(), detail=construct))
            return
        if engine.gradient_accumulation_steps() > 1:
            self._observer.channel.send(Occurrence("divides-loss", source_lines.site()))
        places = collections.defaultdict(list)
        for module in engine.module.modules():
            for name, weight in module._parameters.items():
                places[id(weight)].append((module, name))
        groups = _pieces(engine.optimizer)
        if groups is not None:
            flat.set_groups(engine.optimizer.optimizer, groups)
        for piece in (piece for group in groups or () for piece in group):
            flat.add(piece, places[id(piece.weight)])
            self._copied.append(piece)
        for name, weight in engine.module.named_parameters():
            if hasattr(weight, "ds_tensor") and not flat.is_replaced(weight):
                piece = _of_a_partition(weight)
                flat.add(piece, places[id(weight)])
                if groups is None:
                    self._untrained[f"{type(engine.module).__name__}({source_lines.site()}).{name}"] = piece
        self._note_masters()

    def _clip_whole(self, original: Callable[..., None], engine: Any) -> None:
        log_clipping(self._observer, list(engine.module.parameters()), engine.gradient_clipping())
        original(engine)

    def _log_clipping(self, outer: Any, holders: list[Tensor], scale: float) -> None:
        self._observer.window.loss_scale = scale
        if outer.clip_grad > 0:
            log_clipping(self._observer, holders, outer.clip_grad, scale=1 / scale)

    def _clip(self, original: Callable[..., Any], outer: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the groups that are about to be clipped have a gradient, unless the optimizer is offloaded."""
        if is_a(outer, _ZERO_3):
            holders = [outer.fp32_partitioned_groups_flat[args[0]]]
        elif is_a(outer, _ZERO):
            holders = [outer.single_partition_of_fp32_groups[len(self._waiting)]]
        else:
            holders = [each for group in outer.optimizer.param_groups for each in group["params"]]
        scale = outer.loss_scale_config.cur_scale if hasattr(outer, "loss_scale_config") else None
        self._log_clipping(outer, holders, float(scale or getattr(outer, "loss_scale", None) or outer.cur_scale))
        return original(outer, *args, **kwargs)

    def _step_in_bfloat16(self, original: Callable[..., Any], outer: Any, *args: Any, **kwargs: Any) -> Any:
        masters = outer.fp32_groups_flat_partition
        for master, gradient in zip(masters, outer.fp32_groups_gradient_flat_partition):
            master.grad = gradient.to(master.dtype)  # as the step does, once it has clipped
        self._log_clipping(outer, masters, 1.0)
        return original(outer, *args, **kwargs)

    def _step_group(self, original: Callable[..., None], outer: Any, index: int, **kwargs: Any) -> None:
        """ZeRO calls the optimizer once for each group. Here the last of those calls steps them all."""
        is_third = is_a(outer, _ZERO_3)
        masters = outer.fp32_partitioned_groups_flat if is_third else outer.single_partition_of_fp32_groups
        if len(masters) == 1:
            return original(outer, index, **kwargs)
        note_change("DeepSpeed's optimizer stepped all its parameter groups in one call")
        self._waiting[index] = masters[index].grad
        if index + 1 < len(masters):
            return None
        earlier, groups = [master.grad for master in masters], outer.optimizer.param_groups
        for at, master in enumerate(masters):
            master.grad = self._waiting.pop(at)
            if is_third:
                groups[outer.sub_group_to_group_id[at]]["params"].append(master)
        scaler = getattr(outer, "torch_autocast_gradscaler", None)
        if scaler:
            scaler.step(outer.optimizer)
            scaler.update()
        else:
            outer.optimizer.step()
        for at, master in enumerate(masters):
            master.grad = earlier[at]
            if is_third:
                groups[outer.sub_group_to_group_id[at]]["params"] = []
                outer._reassign_or_swap_out_partitioned_parameters(at)
            else:
                own = distributed.get_rank(outer.real_dp_process_group[at])
                outer.parallel_partitioned_bit16_groups[at][own].data.copy_(master.data)
        if hasattr(outer, "_lazy_init_hp_params_optimizer_state"):
            outer._lazy_init_hp_params_optimizer_state()
        return None
