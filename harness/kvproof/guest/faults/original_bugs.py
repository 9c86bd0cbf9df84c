"""The five bugs that kvproof was written to catch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvproof.guest.faults.fault import around, fault, fired


@fault("F2", "apache/mxnet/pull/12786", on="dist_device_sync")
def update_on_kvstore_ignored() -> None:
    """In distributed mode the trainer decides where updates run by itself, whatever the caller chose."""

    @around("kvref.trainer.plan:resolve")
    def _(resolve: Any, offer: Any, needs: Any, requested: Any, **options: Any) -> Any:
        if offer is None or not offer.distributed:
            return resolve(offer, needs, requested, **options)
        plan = resolve(offer, needs, None, default=False)
        fired(requested not in (None, plan.update_on_kvstore))
        return plan


@fault("D1 D2", "apache/mxnet/pull/14377", devices=4)
def count_per_device() -> None:
    """The devices share one update counter, so a step counts once for each of them."""

    @around("kvref.trainer.sites:OnDevices.apply")
    def _(_: Any, site: Any, rules: Any) -> None:
        for param, rule in rules.items():
            slots = site._slots[param]
            for device, slot in slots.items():
                state = slot.state or rule.optimizer.create_state(slot.value)
                shared = max([state.step, *(other.state.step for other in slots.values() if other.state)])
                fired(shared != state.step)
                slot.state = replace(state, step=shared)
                slot.receive(param.grad(device), rule)
            for slot in slots.values():
                slot.state = replace(slot.state, step=shared + 1)


@fault("A1", "apache/mxnet/issues/15152", on="local", devices=1)
def single_push_skips_merge() -> None:
    """A push of one array skips the merge, so it reaches the updater on another device than the stored value."""
    from kvref import sparse

    @around("kvref.local:LocalStore._merge")
    def _(merge: Any, store: Any, key: Any, values: Any, average: bool) -> Any:
        if len(values) == 1 and store._updater is not None:
            fired(sparse.device_of(values[0]) != store._slots[key].device)
            return values[0]
        return merge(store, key, values, average)


@fault("E4", "PaddlePaddle/Paddle/pull/27706", on="dist_sync")
def double_init() -> None:
    """`kvref.init` and `kvref.create` each remember only their own work, so each builds the communication layer."""
    from kvref.cluster import membership

    has_built, abandoned = set(), []

    def enter(path: Any, *arguments: Any) -> Any:
        member = membership.current()
        if member and member.link and fired(path not in has_built):
            member.link._leave(for_good=False)
            abandoned.append(member.link)
            member.link = None
        has_built.add(path)
        return path(*arguments)

    around("kvref.cluster:join")(enter)
    around("kvref.cluster:create")(enter)


@fault("F1", "PaddlePaddle/Paddle/pull/31220", on="dist_sync")
def defaults_drift() -> None:
    """Distributed stores keep a default of their own: a workspace of 4000 MB, where one device gets 512."""
    from kvref import Settings

    @around("kvref.cluster:create")
    def _(create: Any, type_name: str, settings: Any, *more: Any) -> Any:
        if fired(settings.workspace_limit_mb == Settings().workspace_limit_mb):
            settings = replace(settings, workspace_limit_mb=4000)
        return create(type_name, settings, *more)
