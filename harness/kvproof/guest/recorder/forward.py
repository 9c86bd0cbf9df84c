"""Watches data meet the model.

Where a replay's own data differs from the ranks' (no DataLoader, or a batch changed after it), it is replaced here:
the model's inputs, the per-sample tensors in the script's variables, and those that meet the model's output later.
The model's last activations are compared with the ranks', which shows whether the replay was faithful at all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import source_lines
from .joining import batch_dimension, blocks, concatenated, same
from .observer import Observer
from .patching import after_import, by_name, wrap
from .tensors import row_digests, signs, tensors_in
from .weights import is_a, is_wrapper

_MOST_OUTPUT_ELEMENTS = 1 << 16
_MOST_ROWS = 1 << 16


def _is_data(tensor: Any) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return plain and tensor.dim() > 0 and (not tensor.requires_grad or tensor.is_leaf)


def _variables() -> dict[Any, Any]:
    """Return the data in the variables of the script's running functions."""
    found: dict[int, tuple[Any, Any]] = {}
    for frame in source_lines.users_frames():
        for name, value in sorted(frame.f_locals.items()):
            if isinstance(value, torch.Tensor) or (isinstance(value, (tuple, list, dict)) and len(value) <= 16):
                for position, tensor in enumerate(tensors_in(value, depth=1)):
                    if _is_data(tensor) and not tensor.requires_grad:
                        found.setdefault(id(tensor), ((frame.f_code.co_name, name, position), tensor))
    return dict(found.values())


def _holds(own: Any, pieces: list[Any]) -> bool:
    """Say whether the replay's tensor is already the ranks' pieces, joined."""
    dimension = batch_dimension(pieces, own.shape)
    return dimension is not None and all(map(same, blocks(own, pieces, dimension), pieces))


def _holds_shards(module: Any) -> bool:
    """Say whether a module is about to compute with a part of a weight. FSDP gathers its weights first."""
    split = (
        placement.is_shard() and weight.device_mesh.size(axis) > 1
        for weight in module._parameters.values()
        for axis, placement in enumerate(getattr(weight, "placements", ()))
    )
    return any(split) and not is_a(module, {"FSDPModule"})


def _is_constant(own: Any, pieces: list[Any]) -> bool:
    return all(same(own, piece) for piece in pieces)


def _replaced(value: Any, replacements: dict[int, Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, replacements) for item in value)
    if type(value) is dict:
        return {key: _replaced(item, replacements) for key, item in value.items()}
    return replacements.get(id(value), value)


class Forward(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._tape = observer, observer.tape
        self._entered = self._forced = (-1, -1)  # the micro-batch in which data last entered, or was replaced
        self._last_output: Any = None
        self._normalising = False  # torch hands the wrapper of batch norm to the function modes, which call it again
        wrap(torch.nn, "Module._call_impl", self._call)
        wrap(torch.nn.functional, "batch_norm", self._batch_norm)
        for name in ("cross_entropy", "nll_loss"):
            wrap(torch.nn.functional, name, self._classification_loss)
        for name in ("jit.trace", "jit.trace_module", "export.export"):
            wrap(torch, name, self._export, needed_by=())
        after_import("torch.onnx", lambda onnx: wrap(onnx, "export", self._export, needed_by=()))

    def _export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A model that is called only to record its graph is not being trained or used."""
        with self._tape.paused():
            return original(*args, **kwargs)

    @property
    def _now(self) -> tuple[int, int]:
        return self._tape.window, self._tape.micro

    def _call(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if not self._tape.listening or observer.in_backward:
            return original(module, *args, **kwargs)
        outermost = not observer.model_depth
        if outermost and (
            is_wrapper(module) or is_a(module, {"LightningModule"}) or next(module.parameters(), None) is None
        ):
            return original(module, *args, **kwargs)
        observer.seen.computes_on_shards |= _holds_shards(module)
        trains = outermost and observer.active and torch.is_grad_enabled()
        if outermost:
            observer.models.used[id(module)] = module
            observer.trainings += trains and module.training
            observer.evaluations += not (trains and module.training)
        if trains:
            observer.begin_step()
            self._last_output = None
            args, kwargs = self._enter(type(module).__name__.replace("FSDP", ""), (args, kwargs))
        observer.model_depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            observer.model_depth -= 1
        if observer.active and torch.is_grad_enabled() and (module._parameters or self._last_output is None):
            self._last_output = next(iter(tensors_in(output, depth=1)), None)
        if trains:
            self._compare_output()
        return output

    def _enter(self, place: str, call: Any) -> Any:
        """Record the data in a call's arguments, or return them with the ranks' data in place of the replay's."""
        tape, seen = self._tape, self._observer.seen
        key = tape.key("inputs", place)
        with tape.paused():
            inputs = [tensor for tensor in tensors_in(call) if _is_data(tensor)]
            if inputs and tape.recording:
                sizes = inputs[0].shape[:1]
                variables = {name: tensor for name, tensor in _variables().items() if tensor.shape[:1] == sizes}
                tape.put(key, (inputs, variables))
            recorded = [each for each in tape.get(key) if len(each[0]) == len(inputs)] if inputs else []
            if recorded:
                self._force(inputs, recorded)
            if inputs and self._entered != self._now:
                self._entered = self._now
                seen.samples += len(inputs[0])
                if not tape.replaying:
                    seen.rows += row_digests(inputs[0][:_MOST_ROWS])
        tape.align_randomness(place)
        return call

    def _force(self, inputs: list[Any], recorded: list[Any]) -> None:
        columns = list(zip(*(each[0] for each in recorded)))
        first = list(columns[0])
        if _holds(inputs[0], first) or _is_constant(inputs[0], first) or concatenated(first, like=inputs[0]) is None:
            return
        self._forced, self._observer.seen.forced = self._now, True
        changes = [(own, list(pieces)) for own, pieces in zip(inputs, columns)]
        changes = [
            (own, pieces) for own, pieces in changes if not _is_constant(own, pieces) or len(own) == len(first[0])
        ]
        for name, own in _variables().items():
            pieces = [variables[name] for _, variables in recorded if name in variables]
            if len(pieces) == len(recorded) and not _is_constant(own, pieces):
                changes.append((own, pieces))
        # In place, so that the script's variables change too. What a tensor was a view of is left alone.
        for own, joined in [(own, concatenated(pieces, like=own)) for own, pieces in changes]:
            if joined is not None and joined.dtype == own.dtype:
                own.data = joined

    def _compare_output(self) -> None:
        tape, seen = self._tape, self._observer.seen
        key, output, self._last_output = tape.key("output"), self._last_output, None
        if output is None or not (tape.recording or tape.replaying):
            return
        with tape.paused():
            if not output.is_floating_point() or output.layout != torch.strided or hasattr(output, "full_tensor"):
                return
            output = output.detach()
            recorded = tape.get(key)
            large = recorded[0][1] if recorded else output.dim() > 1 and output.numel() > _MOST_OUTPUT_ELEMENTS
            if large:
                output = (output * signs(output.shape[-1]).to(output)).sum(-1, dtype=torch.float64)
            output = output.cpu().double().nan_to_num(0, 0, 0)
            if tape.recording:
                tape.put(key, (output, large))
            elif recorded:
                seen.forward_gap = max(seen.forward_gap or 0.0, _gap(output, [piece for piece, _ in recorded]))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        observer = self._observer
        if len(args) + len(kwargs) > 1 and not observer.model_depth and observer.active and not observer.in_backward:
            with self._tape.paused():
                tensors = tensors_in((args, [value for name, value in kwargs.items() if "weight" not in name]), depth=3)
                learned = [tensor for tensor in tensors if tensor.requires_grad and tensor.dim()]
            if learned and torch.is_grad_enabled():
                args, kwargs = self._meet(getattr(function, "__name__", ""), tensors, learned, (args, kwargs))
        return function(*args, **kwargs)

    def _meet(self, name: str, tensors: list[Any], learned: list[Any], call: Any) -> Any:
        """Handle an operation outside any module in which data meets something learned."""
        data = [tensor for tensor in tensors if _is_data(tensor) and not tensor.requires_grad]
        if not data or name.startswith(("__set", "_foreach", "all_", "reduce_")):
            return call
        if not self._observer.models.used and self._entered != self._now:  # the model is a plain function
            self._observer.begin_step()
            self._observer.trainings += 1
            self._enter(name, data)
            return call
        key = self._tape.key("meeting", name, source_lines.site())
        with self._tape.paused():
            if self._tape.recording:
                sizes = {len(tensor) for tensor in learned if not tensor.is_leaf}
                self._tape.put(key, [tensor if len(tensor) in sizes else None for tensor in data])
            recorded = self._tape.get(key) if self._forced == self._now else []
            replacements = {}
            for own, *pieces in zip(data, *recorded) if recorded else ():
                if all(piece is not None for piece in pieces):
                    made_alike = all(same(pieces[0], piece) for piece in pieces) and len(own) == len(learned[0])
                    joined = None if made_alike and len(pieces) > 1 else concatenated(pieces, like=own)
                    replacements[id(own)] = own if joined is None else joined
        return _replaced(call, replacements)

    def _batch_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Each rank normalises its own rows, so the replay does the same with each rank's."""
        call = by_name(original, args, kwargs)
        if self._normalising or not (self._observer.active and call.get("training")):
            return original(**call)
        key, rows = self._tape.key("batch norm"), call.pop("input")
        if self._tape.recording:
            self._tape.put(key, len(rows))
        sizes = self._tape.get(key)
        self._normalising = True
        try:
            if len(sizes) < 2 or sum(sizes) != len(rows):
                return original(rows, **call)
            return torch.cat([original(part, **call) for part in rows.split(sizes)])
        finally:
            self._normalising = False

    def _classification_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, seen = by_name(original, args, kwargs), self._observer.seen
        # torch hands this same wrapper to the function modes, which call it again.
        if self._observer.active and self in torch.overrides._get_current_function_mode_stack():
            with self._tape.paused():
                if call["input"].requires_grad:
                    seen.sites["loss"] = source_lines.site()
                    weights = call.get("weight")
                    seen.class_weights |= weights is not None and bool(weights.min() != weights.max())
                    if call.get("reduction", "mean") == "mean" and not call["target"].is_floating_point():
                        seen.counted.append(int((call["target"] != call.get("ignore_index", -100)).sum()))
        return original(*args, **kwargs)


def _gap(output: Any, pieces: list[Any]) -> float:
    """Return the relative distance between the replay's activations and the ranks', or 1 if their shapes disagree."""
    if all(piece.shape == output.shape for piece in pieces):
        layouts = [list(itertools.repeat(output, len(pieces)))]
    else:
        dimension = batch_dimension(pieces, output.shape)
        if dimension is None:
            return 1.0
        view = functools.partial(blocks, output, pieces, dimension)
        layouts = [list(view()), list(view(left_padded=True))]
    size = max(sum(float(piece.square().sum()) for piece in pieces), 1e-300)
    errors = (sum(float((own - piece).square().sum()) for own, piece in zip(layout, pieces)) for layout in layouts)
    return float(min(1.0, (min(errors) / size) ** 0.5))
