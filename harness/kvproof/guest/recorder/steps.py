"""Logs each optimizer step, and ends the script after the last that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kvproof.guest.protocol.events import Sketches, Update
from kvproof.guest.protocol.script import Ending, Occurrence

from . import flat, shards, source_lines
from .backward import BackwardPasses
from .hand_updates import HandUpdates
from .loaders import Loaders
from .observer import Observer, Window
from .patching import after_import, wrap
from .scalers import Scalers, scaler_owner
from .tape import Reader
from .tensors import dtype_name, number, unwatched, whole
from .updates import Updates
from .weights import is_narrow_weight

_HARMLESS_SCALE = 2.0**32  # a smaller one overflows no sound gradient in float32 or bfloat16, whose range is 2**128


def _sketches(tensors: dict[str, Tensor]) -> Sketches:
    return {name: shards.sketch(tensor, of_state=True) for name, tensor in tensors.items()}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class Steps:
    def __init__(self, observer: Observer, loaders: Loaders) -> None:
        self._observer, self._loaders, self._tape = observer, loaders, observer.tape
        self._depth = 0  # an optimizer may step another inside its own step
        self._stepped: list[int] = []
        self._updates = Updates(observer)
        self._narrow_weights = False
        self._hand_updates = HandUpdates(observer)
        BackwardPasses(observer, loaders, self._hand_updates)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        after_import("torch.distributed.checkpoint.state_dict", self._skip_priming)
        Scalers(observer)
        amp = scaler_owner()
        wrap(amp, "GradScaler._maybe_opt_step", self._step_unless_overflowed, needed_by=("equivalence.gradient",))

    def _skip_priming(self, module: Any) -> None:
        """To have a state to load into, torch steps a new optimizer once, with a rate of 0."""

        def prime(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with self._tape.paused():
                original(*args, **kwargs)

        wrap(module, "_init_optim_state", prime, needed_by=())

    def _step_unless_overflowed(
        self, original: Callable[..., Any], scaler: Any, optimizer: Optimizer, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A loss scaler skips a step on overflow, which need not strike a replay's larger batch at the same time."""
        tape, window, number_of_window = self._tape, self._observer.window, self._tape.window
        window.loss_scale = scaler.get_scale()
        if isinstance(tape, Reader):
            ranks_skipped = tape.micro < tape.micro_expected
            for found in state["found_inf_per_device"].values():  # so that its factor stays the ranks'
                found.fill_(ranks_skipped)
            result = None if ranks_skipped else optimizer.step(*args, **kwargs)
        else:
            result = original(scaler, optimizer, state, *args, **kwargs)
        if tape.window == number_of_window:
            self._note_skipped_gradient(optimizer)
            detail = "undefined" if window.undefined else ""
            self._observer.channel.send(Occurrence("scaler-skip", source_lines.site(), tape.window, detail))
        return result

    def _note_skipped_gradient(self, optimizer: Optimizer) -> None:
        window = self._observer.window
        if "float16" not in window.precision and window.loss_scale < _HARMLESS_SCALE:
            with self._tape.paused(), unwatched():
                gradients = [tensor.grad for tensor in _parameters(optimizer)]
                window.undefined |= not all(whole(each).isfinite().all() for each in gradients if each is not None)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1 or not self._tape.listening:
            return None
        closure = kwargs.get("closure") or next(iter(args[1:2]), None)
        if not callable(closure):
            self._report(optimizer)
            return None

        def closure_then_report() -> Any:
            self._updates.pause()
            loss = closure()
            self._report(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_then_report}
        return (args[0], closure_then_report, *args[2:]), kwargs

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth or not self._tape.listening:
            return
        self._updates.end()
        plan = self._observer.plan
        if self._tape.window >= plan.steps:
            if plan.role != "rank" or plan.overflow_at or plan.nudges or not self._loaders.go_on_to_next_epoch():
                self._loaders.list_epochs()
                self._observer.channel.end(Ending("stopped"))
            self._tape.recording = False
        if not self._observer.follows_changes:
            with self._tape.paused(), unwatched():
                self._observer.take_weights(trained_only=True)
        self._tape.align_randomness("after step")

    def _report(self, optimizer: Optimizer) -> None:
        observer, tape, window = self._observer, self._tape, self._observer.window
        if id(optimizer) not in self._stepped:
            self._stepped.append(id(optimizer))
        if not any(optimizer is known for known in observer.models.optimizers):
            observer.models.optimizers.append(optimizer)
        update = Update(self._stepped.index(id(optimizer)), source_lines.site())
        with tape.paused(), unwatched():
            update.rates = [number(group.get("lr")) for group in optimizer.param_groups]
            if observer.plan.role in ("rank", "replay"):
                self._measure_gradient(optimizer, update)
            if observer.plan.role == "rank":
                self._measure_replica(optimizer, update)
            if tape.window == 0:
                update.elements = observer.models.elements()
                update.optimized_elements = sum(flat.elements(each) for each in observer.models.trained().values())
            for report_on in observer.before_update:
                report_on(optimizer)
            update.differentiated, update.undefined = window.differentiated, window.undefined
            update.precision, update.cards, update.loss_scale = window.precision, window.cards, window.loss_scale
            update.buffers, update.overflowed, update.drops_out = window.buffers, tape.overflowed, window.drops_out
            if isinstance(tape, Reader):
                update.micro_expected = tape.micro_expected
            self._updates.begin(optimizer, update.gradient)
            tape.next_window()
        observer.channel.send(update)
        observer.window = Window()

    def _measure_gradient(self, optimizer: Optimizer, update: Update) -> None:
        observer = self._observer
        parameters = observer.models.trained(optimizer)
        scale = number(getattr(optimizer, "grad_scale", None))  # a fused optimizer unscales for itself
        observer.window.loss_scale = scale or observer.window.loss_scale
        if hasattr(optimizer, "found_inf"):
            self._note_skipped_gradient(optimizer)
        if self._tape.window == 0:
            self._narrow_weights = any(map(is_narrow_weight, observer.models.state().values()))
        update.gradient = shards.gradient_sketches(parameters, scale=1 / (scale or 1.0))
        update.scaler_skips = bool(number(getattr(optimizer, "found_inf", None)))
        update.dtypes = sorted(set(map(dtype_name, parameters.values())))
        update.narrow_weights = self._narrow_weights or any(map(is_narrow_weight, parameters.values()))
        for tensor in parameters.values():
            observer.note_card(tensor)

    def _measure_replica(self, optimizer: Optimizer, update: Update) -> None:
        models = self._observer.models
        parameters = models.trained(optimizer)
        update.state = {
            f"{key} of {name}": shards.sketch(torch.as_tensor(value), tensor, of_state=True)
            for name, tensor in parameters.items()
            for key, value in flat.state_of(optimizer, tensor).items()
            if isinstance(value, (Tensor, int, float))
            if not shards.found_for(tensor) or torch.as_tensor(value).shape == tensor.shape  # else it has no place
        }
        fixed: dict[str, Tensor] = {
            n: each for n, each in models.fixed().items() if isinstance(each, torch.nn.Parameter)
        }
        idle = {name: parameters.pop(name) for name in models.idle() if name in parameters}
        fixed.update(idle)
        shared_out = {name: each for name, each in models.left_to_others().items() if models.is_used(each)}
        used = {name: each for name, each in fixed.items() if self._tape.window == 0 and models.is_used(each)}
        loose, update.updated_by_hand = self._hand_updates.at_step()
        early = self._observer.window.frozen  # a forward pass may have updated them since, as it does a codebook
        at_start = {name: early.get(id(each)) or shards.sketch(each, of_state=True) for name, each in used.items()}
        update.weights = {**at_start, **_sketches({**parameters, **shared_out}), **loose}
        update.unused_weights = _sketches({name: each for name, each in fixed.items() if not models.is_used(each)})
