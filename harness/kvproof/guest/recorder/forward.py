"""Logs each call of a model, and compares a replay's last activations with the ranks'.

That comparison shows whether the replay was faithful at all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from kvproof.guest.protocol import events

from . import flat, loss_terms, source_lines
from .inventory import groups_of_shards
from .joining import distance
from .observer import Observer
from .patching import after_import, wrap
from .substitution import Substitution, is_data, telling_input
from .tensors import content_of, local, row_digests, signs, tensors_in, unwatched
from .weights import is_a, is_wrapper, wrapped_by

_MOST_OUTPUT_ELEMENTS = 1 << 16
_MOST_ROWS = 1 << 16  # of one call, and of all calls that lead to no gradient


def _holds_shards(module: Module) -> bool:
    """Say whether a module is about to compute with a part of a weight. FSDP gathers its weights first."""
    weights: Iterable[Any] = module._parameters.values()
    split = (
        placement.is_shard() and weight.device_mesh.size(axis) > 1
        for weight in weights
        for axis, placement in enumerate(getattr(weight, "placements", ()))
    )
    return any(split) and not is_a(module, {"FSDPModule"})


def _has_weights(module: Module) -> bool:
    return bool(flat.names_in(module)) or not all(map(flat.is_replaced, module._parameters.values()))


def is_model(module: Module) -> bool:
    if is_a(module, {"FullyShardedDataParallel"}):  # it gathers the weights before it calls its module
        module = wrapped_by(module)
    hands_on = is_wrapper(module) or is_a(module, {"LightningModule"})
    return not hands_on and next(flat.parameters(module), None) is not None


class Forward(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer, self._tape = observer, observer.tape
        self._substitution = Substitution(observer)
        self._event = events.Forward()  # of the call in progress
        self._entered = (-1, -1)  # the last micro-batch in which data met a model that is a plain function
        self._last_output: Tensor | None = None
        self._evaluated_rows = 0
        wrap(torch.nn, "Module._call_impl", self._call)
        for name in ("jit.trace", "jit.trace_module", "export.export"):
            wrap(torch, name, self._export, needed_by=())
        after_import("torch.onnx", lambda onnx: wrap(onnx, "export", self._export, needed_by=()))

    def _export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A model that is called only to record its graph is not being trained or used."""
        with self._tape.paused():
            return original(*args, **kwargs)

    def _call(self, original: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if not self._tape.listening or observer.in_backward or not (observer.model_depth or is_model(module)):
            return original(module, *args, **kwargs)
        if observer.model_depth:
            self._substitution.enter_layer(args[0] if args else None)
            return self._run(original, module, args, kwargs)
        trains = observer.active and torch.is_grad_enabled()
        own = wrapped_by(module)
        observer.models.used[id(own)] = own
        observer.trainings += trains and module.training
        observer.evaluations += not (trains and module.training)
        self._event, self._last_output = events.Forward(source_lines.site(), trains), None
        if trains:
            args, kwargs = self._enter(type(own).__name__.replace("FSDP", ""), (args, kwargs))
        else:
            self._note_rows((args, kwargs))
        try:
            output = self._run(original, module, args, kwargs)
            if trains and not self._tape.split.computes_apart:
                self._compare_output()
            return output
        finally:
            self._substitution.leave()
            if trains or self._event.rows or self._event.on_shards:
                observer.log(self._event)

    def _run(self, original: Callable[..., Any], module: Module, args: Any, kwargs: Any) -> Any:
        observer = self._observer
        if _holds_shards(module):
            self._event.on_shards = True
            with self._tape.paused(), unwatched():
                groups = (group for weight in module._parameters.values() for group in groups_of_shards(weight))
                observer.window.computed_over.update(map(tuple, groups if not self._tape.window else ()))
        observer.layer = observer.models.layers.get(id(module), observer.layer)
        observer.model_depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            observer.model_depth -= 1
        if observer.active and torch.is_grad_enabled() and (_has_weights(module) or self._last_output is None):
            self._last_output = next(iter(tensors_in(output, depth=1)), None)
        return output

    def _enter(self, place: str, call: Any) -> Any:
        self._observer.begin_step(call)
        call, self._event.substituted = self._substitution.enter(place, call)
        self._note_rows(call)
        self._tape.align_randomness(place)
        return call

    def _note_rows(self, call: Any) -> None:
        event = self._event
        with self._tape.paused(), unwatched():
            first = telling_input(call)
            given = (each for each in (first, *tensors_in(call)) if each is not None and event.training)
            data = next((each for each in given if not (each.requires_grad or each.is_nested) and each.dim()), None)
            if data is not None:
                event.shape, event.content = list(local(data).shape), content_of(data)
                event.indices = not (data.is_floating_point() or data.is_complex())
                first = local(data) if first is None and is_data(local(data)) else first  # of a DTensor
            if first is not None:
                event.samples = len(first)
                if not self._tape.replaying and (event.training or self._evaluated_rows < _MOST_ROWS):
                    event.rows = row_digests(first[:_MOST_ROWS])
                if not event.training:
                    self._evaluated_rows += len(event.rows)

    def _compare_output(self) -> None:
        tape = self._tape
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
            output, pieces = output.cpu(), [piece for piece, _ in recorded]
            if tape.recording:
                tape.put(key, (output, large))
            elif pieces and all(piece.shape == output.shape for piece in pieces):
                self._event.gap = distance([output] * len(pieces), pieces)
            elif pieces:
                self._event.gap = self._observer.arrangement.closest(output, pieces)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        observer = self._observer
        if observer.in_backward or not (observer.active and torch.is_grad_enabled()):
            return function(*args, **kwargs)
        if observer.model_depth or len(args) + len(kwargs) < 2:
            result = function(*args, **kwargs)
        else:
            result = self._outside_a_model(function, args, kwargs)
        loss_terms.note_site(result)
        return result

    def _outside_a_model(self, function: Any, args: Any, kwargs: Any) -> Any:
        observer, name = self._observer, getattr(function, "__name__", "")
        with self._tape.paused(), unwatched():
            tensors = tensors_in((args, kwargs), depth=3)
            learned = [tensor for tensor in tensors if tensor.requires_grad and tensor.dim()]
            data = [tensor for tensor in tensors if is_data(tensor) and not tensor.requires_grad]
        if not (learned and data) or name.startswith(("__set", "_foreach", "all_", "reduce_")):
            return function(*args, **kwargs)
        now = (self._tape.window, self._tape.micro)
        if observer.models.used or self._entered == now:
            return self._substitution.meet(function, data, learned, (args, kwargs))
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.grad_fn is None or any(result is each for each in tensors):
            return result
        self._entered, self._event = now, events.Forward(source_lines.site())  # the model is a plain function
        observer.trainings += 1
        args, kwargs = self._enter(name, (args, kwargs))
        self._substitution.leave()
        observer.log(self._event)
        return function(*args, **kwargs) if self._tape.replaying else result  # now with the ranks' weights and data
