"""Watches backward passes, clipping and optimizer steps, and reports each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kvproof.guest.protocol.events import Increment, Update
from kvproof.guest.protocol.script import Ending, Occurrence

from . import source_lines
from .hand_updates import HandUpdates
from .loaders import Loaders
from .loss import Structure, last_divisor
from .observer import Observer, Seen, share_passes
from .patching import by_name, wrap
from .tensors import number, sketch, state_sketch, tensors_in, unwatched, whole
from .weights import is_narrow_weight

_GRADIENT_WIDTH = 64
_HARMLESS_SCALE = 2.0**32  # a smaller one overflows no sound gradient in float32 or bfloat16, whose range is 2**128
_MOST_BACKWARD_PASSES = 1024  # in one window; a script that makes more is taken never to step


def _gradients(parameters: dict[str, Any], *, scale: float = 1.0) -> dict[str, bytes]:
    with unwatched():
        present = {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}
        return {name: sketch(gradient, width=_GRADIENT_WIDTH, scale=scale) for name, gradient in present.items()}


def _is_undefined(loss: Any) -> bool:
    """A loss scaler's factor can make a float16 loss infinite, but never a NaN."""
    return bool((loss.isnan() if loss.dtype == torch.float16 else ~loss.isfinite()).any())


class Steps:
    def __init__(self, observer: Observer, loaders: Loaders) -> None:
        self._observer, self._loaders, self._tape = observer, loaders, observer.tape
        self._depth = 0  # an optimizer may step another inside its own step
        self._stepped: list[int] = []
        self._last: Seen | None = None
        self._hand_updates = HandUpdates(observer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.Tensor, "backward", self._tensor_backward)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(torch.nn.utils, name, self._clip, torch.nn.utils.clip_grad, needed_by=())
        amp = torch.amp if hasattr(torch.amp, "GradScaler") else torch.cuda.amp
        wrap(amp, "GradScaler._maybe_opt_step", self._step_unless_overflowed, needed_by=("equivalence.gradient",))

    def _tensor_backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # The method would switch the function modes off, and a checkpoint's second forward pass needs them.
        call = by_name(original, args, kwargs)
        torch.autograd.backward(call.pop("self"), call.pop("gradient", None), **call)

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        observer, seen = self._observer, self._observer.seen
        if observer.in_backward or not self._tape.listening:
            return original(tensors, *args, **kwargs)
        if self._tape.micro >= _MOST_BACKWARD_PASSES:
            self._loaders.list_epochs()
            observer.channel.end(
                Ending("stalled", f"{_MOST_BACKWARD_PASSES} backward passes", site=source_lines.site())
            )
        detailed = observer.plan.detail and self._tape.replaying
        structures = []
        with self._tape.paused(), unwatched():
            seen.sites["backward"], seen.library = source_lines.site(), source_lines.calling_library()
            for loss in tensors_in(tensors)[:1]:
                seen.losses.append(number(loss.detach()))
                seen.undefined |= seen.losses[-1] is None and _is_undefined(loss.detach())
                seen.divisor = last_divisor(loss)
                structures.append(Structure(loss))
            before = _gradients(observer.models.trained()) if detailed else {}
        observer.in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            observer.in_backward = False
            for structure in structures:
                structure.close()
                seen.divisors.append(structure.divisors)
                seen.curved |= structure.curved
                seen.loss_unread |= structure.unread
        with self._tape.paused():
            if detailed:
                seen.increments.append(Increment(before, _gradients(observer.models.trained())))
        self._loaders.note_backward()
        self._tape.next_micro()
        self._hand_updates.note_backward()
        self._tape.align_randomness("after backward")

    def _clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        seen, observer = self._observer.seen, self._observer
        listening = observer.active and observer.plan.role != "baseline"
        with self._tape.paused():
            if listening:
                chosen = {id(tensor) for tensor in parameters}
                trained = observer.models.trained().items()
                fresh = {
                    name: tensor for name, tensor in trained if id(tensor) in chosen and name not in seen.before_clip
                }
                if not seen.before_clip:
                    seen.clip_micro = self._tape.micro
                seen.before_clip.update(_gradients(fresh))
                seen.clip_is_finite |= number(next(iter([*args, *kwargs.values()]), None)) is not None
                seen.sites.setdefault("clip", source_lines.site())
            return original(parameters, *args, **kwargs)

    def _step_unless_overflowed(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A loss scaler skips a step on overflow, which need not strike a replay's larger batch at the same time."""
        tape: Any = self._tape
        window, result = tape.window, None
        if not tape.replaying:
            result = original(scaler, optimizer, state, *args, **kwargs)
        else:
            ranks_skipped = tape.micro < tape.micro_due
            for found in state["found_inf_per_device"].values():  # so that its factor stays the ranks'
                found.fill_(ranks_skipped)
            result = None if ranks_skipped else optimizer.step(*args, **kwargs)
        if tape.window == window:  # skipped, and what was clipped is thrown away
            self._observer.seen.before_clip = {}
            self._note_skipped_gradient(optimizer, scaler.get_scale())
            detail = "undefined" if self._observer.seen.undefined else ""
            self._observer.channel.send(Occurrence("scaler-skip", source_lines.site(), window, detail))
        return result

    def _note_skipped_gradient(self, optimizer: Any, scale: float) -> None:
        seen = self._observer.seen
        if "float16" not in seen.precision and scale < _HARMLESS_SCALE:
            gradients = [tensor.grad for group in optimizer.param_groups for tensor in group["params"]]
            with self._tape.paused(), unwatched():
                seen.undefined |= not all(whole(each).isfinite().all() for each in gradients if each is not None)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1 or not self._tape.listening:
            return None
        closure = kwargs.get("closure") or next(iter(args[1:2]), None)
        if not callable(closure):
            self._report(optimizer)
            return None

        def closure_then_report() -> Any:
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
        plan = self._observer.plan
        if self._tape.window >= plan.steps:
            if plan.role != "rank" or not self._loaders.go_on_to_next_epoch():
                self._loaders.list_epochs()
                self._observer.channel.end(Ending("stopped"))
            self._tape.recording = False
        with self._tape.paused(), unwatched():
            self._observer.take_weights()
        self._tape.align_randomness("after step")

    def _report(self, optimizer: Any) -> None:
        observer, tape = self._observer, self._tape
        if id(optimizer) not in self._stepped:
            self._stepped.append(id(optimizer))
        if not any(optimizer is known for known in observer.models.optimizers):
            observer.models.optimizers.append(optimizer)
        observer.seen.sites["step"] = source_lines.site()
        if self._last and not (tape.micro or observer.differentiated):
            observer.seen = share_passes(self._last, observer.seen)
        self._last, observer.differentiated = observer.seen, False
        with tape.paused(), unwatched():
            report = self._measure(optimizer) if observer.plan.role != "baseline" else {}
            if tape.window == 0:
                report.update(elements=observer.models.elements())
            rates = [number(group.get("lr")) for group in optimizer.param_groups]
            for report_on in observer.before_update:
                report_on(optimizer)
            report.update(vars(observer.seen), rates=rates, micro=tape.micro)
            report.update(micro_due=getattr(tape, "micro_due", 0), overflowed=getattr(tape, "overflowed", False))
            tape.next_window()
        observer.channel.send(Update(optimizer=self._stepped.index(id(optimizer)), **report))
        observer.seen = Seen()

    def _measure(self, optimizer: Any) -> dict[str, Any]:
        models = self._observer.models
        parameters = models.trained(optimizer)
        scale = number(getattr(optimizer, "grad_scale", None)) or 1.0  # a fused optimizer unscales for itself
        if hasattr(optimizer, "found_inf"):
            self._note_skipped_gradient(optimizer, scale)
        report: dict[str, Any] = {
            "gradient": _gradients(parameters, scale=1 / scale),
            "scaler_skips": bool(number(getattr(optimizer, "found_inf", None))),
            "dtypes": sorted({str(tensor.dtype).rpartition(".")[2] for tensor in parameters.values()}),
            "narrow_weights": any(map(is_narrow_weight, models.state().values())),
        }
        for tensor in parameters.values():
            self._observer.note_card(tensor)
        if self._observer.plan.role == "rank":
            state = {
                f"{key} of {name}": value if isinstance(value, torch.Tensor) else torch.tensor(value)
                for name, tensor in parameters.items()
                for key, value in optimizer.state.get(tensor, {}).items()
                if isinstance(value, (torch.Tensor, int, float))
            }
            fixed = models.fixed() if self._tape.window == 0 else {}
            frozen = {name: tensor for name, tensor in fixed.items() if isinstance(tensor, torch.nn.Parameter)}
            frozen.update(models.left_to_others())
            for part, tensors in {"weights": {**parameters, **frozen}, "state": state}.items():
                report[part] = {name: state_sketch(tensor) for name, tensor in tensors.items()}
            loose, report["updated_by_hand"] = self._hand_updates.at_step()
            report["weights"].update(loose)
        return report
