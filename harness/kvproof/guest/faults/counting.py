"""Faults in counts, schedules and skipped steps: invariants D1 to D3."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kvproof.guest.faults.fault import LOOP, TRAINER, around, fault, fired
from kvproof.guest.faults.patch_tools import gradients, holds, replica_count


@fault("D1", "horovod/horovod/pull/3631")
def count_stands_under_accumulation() -> None:
    """With accumulation, the optimizer's count is never advanced."""

    @around("kvref.trainer.sites:OnDevices.apply")
    def _(apply: Any, site: Any, rules: Any) -> None:
        apply(site, rules)
        for param in rules:
            if fired(param.grad_req == "add"):
                for slot in site._slots[param].values():
                    slot.state = replace(slot.state, step=0)


@fault("D1 B1", "apache/mxnet/pull/14377", on="local")
def count_shared_by_keys() -> None:
    """A store keeps one count for all its keys, so a key that sat out a round is counted as if it had not."""

    @around("kvref.local:LocalStore._pushpull")
    def _(pushpull: Any, store: Any, pushes: Any, *arguments: Any) -> None:
        updated = [slot for slot in store._slots.values() if slot.state]
        count = max((slot.state.step for slot in updated), default=0)
        for slot in updated:
            fired(slot.state.step != count)
            slot.state = replace(slot.state, step=count)
        pushpull(store, pushes, *arguments)


@fault("D1 D2", "apache/mxnet/pull/14377", on="dist_sync")
def server_counts_each_worker() -> None:
    """A server counts every worker's push as an update, although it applies their sum once."""

    @around("kvref.cluster.rounds:HeldPart.apply")
    def _(apply: Any, part: Any, contributions: Any) -> None:
        apply(part, contributions)
        if fired(contributions[0].rule and len(contributions) > 1):
            part.slot.state = replace(part.slot.state, step=part.slot.state.step + len(contributions) - 1)


@fault("D2", "huggingface/transformers/pull/24088")
def schedule_per_replica() -> None:
    """A schedule that is written in steps is advanced once for each replica."""

    @around(f"{TRAINER}._rule")
    def _(make: Any, trainer: Any, param: Any, tuned: Any) -> Any:
        rule, ahead = make(trainer, param, tuned), trainer.num_update * (replica_count(trainer) - 1)
        fired(ahead and tuned.lr_scheduler)
        return replace(rule, steps_missed=rule.steps_missed + ahead)


@fault("D2", "horovod/horovod/issues/2715")
def schedule_one_step_behind() -> None:
    """The schedule is read before the count has been advanced."""

    @around("kvref.optimizer.base:Optimizer.rate")
    def _(rate: Any, optimizer: Any, number: int) -> Any:
        stale = rate(optimizer, max(1, number - 1))
        fired(stale != rate(optimizer, number))
        return stale


@fault("D2 B3", "horovod/horovod/pull/3783")
def schedule_per_pass() -> None:
    """The schedule advances with every backward pass, and not with every update."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        step(loop, window)
        fired(len(window.passes) > 1 and loop.trainer.optimizer.lr_scheduler)
        for param in loop.trainer._steps_missed:
            loop.trainer._steps_missed[param] += len(window.passes) - 1


@fault("D3 D2", "huggingface/transformers/pull/11144")
def schedule_advances_on_skip() -> None:
    """The schedule moves on even when the step was skipped for a gradient that is not finite."""

    @around(f"{TRAINER}._update")
    def _(update: Any, trainer: Any, *arguments: Any) -> Any:
        report = update(trainer, *arguments)
        if fired(report.skipped):
            trainer._advance([])
        return report


@fault("D3", "facebookresearch/fairscale/issues/180")
def overflow_checked_on_first_device() -> None:
    """Only the first device's own gradient is checked, so an infinity elsewhere reaches the weights."""

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        if trainer._skip_nonfinite:
            overflowed = not all(np.isfinite(gradients(param)[0]).all() for param in trainer._params)

            def should_skip(norm: float) -> bool:
                fired(overflowed == math.isfinite(norm))
                return overflowed

            trainer._should_skip = should_skip
        return step(trainer, *arguments, **options)


@fault("D3 E3", "hpcaitech/ColossalAI/pull/1175", on="dist_sync")
def overflowing_rank_leaves_the_step() -> None:
    """A rank that sees an infinity skips at once, and takes no part in the exchange that the others wait in."""
    import kvref

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        own = (each for param in trainer._params if trainer._skip_nonfinite for each in gradients(param))
        if not fired(not all(np.isfinite(each).all() for each in own)):
            return step(trainer, *arguments, **options)
        for param in trainer._params:
            param.zero_grad()
        return kvref.StepReport(math.inf, True)


@fault("D3", "deepspeedai/DeepSpeed/pull/7839")
def skipped_gradient_stays() -> None:
    """A skipped step does not clear the accumulated gradient, so the infinity spoils every later step."""

    @around(f"{TRAINER}._update")
    def _(update: Any, trainer: Any, active: Any, *arguments: Any) -> Any:
        report = update(trainer, active, *arguments)
        for param in active:
            if fired(report.skipped and param.grad_req == "add"):
                for gradient in param._grads.values():
                    gradient.fresh = True
        return report


@fault("D3 F1", "deepspeedai/DeepSpeed/pull/8035", needs="bfloat16")
def bfloat16_overflow_unchecked() -> None:
    """Gradients are checked for infinities in every type but bfloat16."""

    @around(f"{TRAINER}._should_skip")
    def _(should_skip: Any, trainer: Any, norm: float) -> Any:
        return should_skip(trainer, norm) and not fired(holds(trainer, "bfloat16"))


@fault("D3", "deepspeedai/DeepSpeed/pull/8035")
def nan_passes_the_overflow_check() -> None:
    """The check before a step looks for infinities only, so a NaN reaches the optimizer."""

    @around(f"{TRAINER}._should_skip")
    def _(should_skip: Any, trainer: Any, norm: float) -> Any:
        return should_skip(trainer, norm) and not fired(math.isnan(norm))
