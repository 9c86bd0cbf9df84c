"""Faults in windows of several backward passes: invariant B3."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvproof.guest.faults.fault import LOOP, around, fault, fired


@fault("B3", "huggingface/transformers/pull/39659")
def short_window_divided_in_full() -> None:
    """A short last window is divided by the length of a whole one."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        loop.longest = max(len(window.passes), getattr(loop, "longest", 0))
        fired(len(window.passes) < loop.longest)
        step(loop, replace(window, samples=window.samples * loop.longest / len(window.passes)))


@fault("B3 D1", "huggingface/transformers/pull/37923")
def short_window_dropped() -> None:
    """The updates of an epoch are counted by rounding down, so its short last window is never applied."""

    @around(f"{LOOP}.fit")
    def _(fit: Any, loop: Any, dataset: Any, *arguments: Any) -> None:
        step = loop.step
        loop.step = lambda window: fired(len(window.passes) < dataset.accumulation) or step(window)
        fit(loop, dataset, *arguments)
        del loop.step


@fault("B3", "deepspeedai/DeepSpeed/pull/7985")
def last_pass_after_reduction() -> None:
    """The last micro-batch of a window is added to the gradient only after the replicas' gradients have been summed."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        if not fired(len(window.passes) > 1 and loop.trainer.kvstore and not loop.trainer.update_on_kvstore):
            return step(loop, window)  # type: ignore[no-any-return]
        for number, batches in enumerate(window.passes, 1):
            if number == len(window.passes):
                loop.trainer.allreduce_grads()
            for device, batch in zip(loop._devices, batches):
                loop.backward(device, batch)
        loop._samples, loop._report = window.samples, loop.trainer.update(window.samples, ignore_stale_grad=True)


@fault("B3", "deepspeedai/DeepSpeed/pull/6550")
def later_windows_lose_a_pass() -> None:
    """From the second window on the micro-batch counter is one off, so the second micro-batch overwrites the first."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        late = fired(loop.trainer.num_update > 0 and len(window.passes) > 1)
        step(loop, replace(window, passes=window.passes[1:]) if late else window)


@fault("B3", "horovod/horovod/pull/3496")
def window_ends_one_pass_early() -> None:
    """The test for the end of a window is one off, so its last micro-batch goes to the next update."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        if fired(len(window.passes) > 1):
            passes = getattr(loop, "left_over", []) + window.passes[:-1]
            window, loop.left_over = replace(window, passes=passes), window.passes[-1:]
        step(loop, window)


@fault("B3 B5", "pytorch/pytorch/issues/69031")
def only_last_pass_marks_use() -> None:
    """Only a window's last micro-batch notes which parameters were used, so the others' gradients are dropped."""

    @around(f"{LOOP}.step")
    def _(step: Any, loop: Any, window: Any) -> None:
        used = {name for batch in window.passes[-1] for name in batch.targets}

        def narrowed(batch: Any) -> Any:
            fired(set(batch.targets) - used)
            return replace(batch, targets={name: each for name, each in batch.targets.items() if name in used})

        step(loop, replace(window, passes=[[narrowed(batch) for batch in batches] for batches in window.passes]))
