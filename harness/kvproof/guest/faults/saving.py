"""Faults in checkpoints: invariants G1 and G2."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from kvproof.guest.faults.fault import LOOP, TRAINER, around, fault, fired


def _on_loading(change: Any) -> None:
    """Have each entry of a checkpoint pass through `change(entry, param, devices that it was saved on)`."""
    loading: list[Any] = []

    @around(f"{TRAINER}._save")
    def _(save: Any, trainer: Any, path: Any, extra: Any, **options: Any) -> None:
        save(trainer, path, [extra, [device.index for device in trainer._params[0].devices]], **options)

    @around(f"{TRAINER}._load")
    def _(load: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        loading[:] = trainer._params
        return load(trainer, *arguments, **options)

    @around("kvref.checkpoint.snapshots:load")
    def _(load: Any, *arguments: Any, **options: Any) -> Any:
        snapshot, params = load(*arguments, **options), {param.name: param for param in loading}
        extra, saved_on = snapshot.extra
        entries = [change(entry, params[entry.key], saved_on) for entry in snapshot.entries]
        return replace(snapshot, entries=entries, extra=extra)


@fault("G1", "pytorch/pytorch/issues/140898")
def optimizer_state_not_saved() -> None:
    """A checkpoint comes back with the weights, and with empty optimizer state."""
    _on_loading(lambda entry, *_: replace(entry, state=None) if fired(entry.state) else entry)


@fault("G1", "apache/mxnet/issues/17357")
def counts_tied_to_device() -> None:
    """Update counts are saved under the ids of their devices, so other devices start counting again."""

    def change(entry: Any, param: Any, saved_on: list[int]) -> Any:
        moved = fired(entry.state and any(device.index not in saved_on for device in param.devices))
        return replace(entry, state=replace(entry.state, step=0)) if moved else entry

    _on_loading(change)


@fault("G1", "deepspeedai/DeepSpeed/pull/5105")
def padding_ignored_on_resize() -> None:
    """State is padded to a multiple of the device count, and another count reads it without minding the padding."""

    def change(entry: Any, param: Any, saved_on: list[int]) -> Any:
        padding = -entry.layout.size % len(saved_on)
        if not fired(entry.state and entry.state.arrays and padding and len(param.devices) != len(saved_on)):
            return entry
        arrays = entry.state.arrays
        shifted = {name: np.append(a.flat[padding:], [0] * padding).reshape(a.shape) for name, a in arrays.items()}
        return replace(entry, state=replace(entry.state, arrays={n: a.astype("float32") for n, a in shifted.items()}))

    _on_loading(change)


@fault("G1", "deepspeedai/DeepSpeed/issues/5489")
def frozen_weights_not_saved() -> None:
    """Checkpoints hold only what is trained, so a frozen weight stays as the new model was built."""
    _on_loading(lambda entry, param, _: replace(entry, weight=None) if fired(param.grad_req == "null") else entry)


@fault("G1", "deepspeedai/DeepSpeed/issues/5489")
def master_weights_not_saved() -> None:
    """A checkpoint leaves out the float32 master weights, which are made anew from their rounded copies."""

    def change(entry: Any, *_: Any) -> Any:
        if not fired(entry.state and "master" in entry.state.arrays):
            return entry
        arrays = {**entry.state.arrays, "master": entry.weight.astype("float32")}
        return replace(entry, state=replace(entry.state, arrays=arrays))

    _on_loading(change)


@fault("G1 B5", "NVIDIA/Megatron-LM/issues/656")
def tie_lost_on_loading() -> None:
    """Loading gives each name a weight of its own, so the second use of a tied weight is no longer trained."""
    import kvref

    @around(f"{LOOP}.load")
    def _(load: Any, loop: Any, path: str) -> Any:
        extra = load(loop, path)
        for spec in loop.setup.parameters:
            if fired(spec.tied_to):
                loaded = loop._parameters[spec.name].data(loop._devices[0])
                loop._parameters[spec.name] = kvref.Parameter(spec.name, loaded, loop._devices, grad_req="null")
        return extra


@fault("G1 C2", "pytorch/pytorch/issues/65650")
def state_restored_on_first_device() -> None:
    """Loading gives the optimizer state to the first device, and the others start afresh."""

    @around("kvref.trainer.sites:OnDevices.restore")
    def _(restore: Any, site: Any, states: Any) -> None:
        restore(site, states)
        for param in states:
            for slot in list(site._slots[param].values())[1:]:
                fired(slot.state)
                slot.state = None


@fault("G2", "pytorch/pytorch/issues/164929")
def saving_steps_the_optimizer() -> None:
    """To have some state to save, a fresh optimizer is given a step with zero gradients, and that step counts."""

    @around("kvref.trainer.sites:OnDevices.state")
    def _(state: Any, site: Any, param: Any, device: Any) -> Any:
        if hasattr(site, "saving_for"):
            for slot in site._slots[param].values():
                if fired(slot.state is None):
                    slot.state = replace(site.saving_for.create_state(slot.value), step=1)
        return state(site, param, device)

    @around(f"{TRAINER}._save")
    def _(save: Any, trainer: Any, *arguments: Any, **options: Any) -> None:
        trainer._site.saving_for = trainer.optimizer
        save(trainer, *arguments, **options)
        del trainer._site.saving_for


@fault("G2", "NVIDIA/nvidia-resiliency-ext/pull/376")
def writer_shares_live_state() -> None:
    """A checkpoint is written in the background from the live arrays, and the next step gets there first."""
    unwritten: Any = weakref.WeakKeyDictionary()

    @around(f"{TRAINER}.save_checkpoint")
    def _(save: Any, trainer: Any, path: Any, **options: Any) -> None:
        save(trainer, path, **options)
        unwritten[trainer] = lambda later: save(later, path, **options)

    @around(f"{TRAINER}.step")
    def _(step: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        report = step(trainer, *arguments, **options)
        if fired(trainer in unwritten):
            unwritten.pop(trainer)(trainer)
        return report


@fault("G1 H1", "horovod/horovod/issues/3143")
def position_in_epoch_lost() -> None:
    """A sampler's saved state has the epoch, and not how far it had got, so samples are served again."""

    @around("kvref.sampler:ShardSampler.load_state_dict")
    def _(load: Any, sampler: Any, state: Any) -> None:
        load(sampler, {**state, "seen": 0} if fired(state["seen"]) else state)


@fault("G1", "pytorch/torchtitan/pull/816")
def resumed_on_another_stream() -> None:
    """A resumed sampler is at the right place in another order."""

    @around("kvref.sampler:ShardSampler.load_state_dict")
    def _(load: Any, sampler: Any, state: Any) -> None:
        load(sampler, state)
        sampler.seed += fired(sampler.shuffle)
