"""Faults in defaults and explicit settings: invariants F1 and F2."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvproof.guest.faults.fault import TRAINER, around, fault, fired

_RESOLVE = "kvref.trainer.plan:resolve"
_RULE_TO_SPEC = "kvref.updates:Rule.to_spec"


@fault("F1", "deepspeedai/DeepSpeed/issues/5214")
def weight_decay_by_default() -> None:
    """An optimizer whose weight decay is left unset gets 0.01, where none is documented."""

    @around("kvref.optimizer:create")
    def _(create: Any, name: str, **options: Any) -> Any:
        fired("wd" not in options)
        return create(name, **{"wd": 0.01, **options})


@fault("F1 F2", "deepspeedai/DeepSpeed/issues/5214")
def default_rate_beats_schedule() -> None:
    """The optimizer's default learning rate replaces the one that was given to its schedule."""

    @around("kvref.optimizer:create")
    def _(create: Any, name: str, **options: Any) -> Any:
        if fired("learning_rate" not in options and options.get("lr_scheduler")):
            options["learning_rate"] = create(name).learning_rate
        return create(name, **options)


@fault("F2", "apache/mxnet/pull/13721", on="dist_async")
def update_on_kvstore_overruled() -> None:
    """Where `update_on_kvstore=False` cannot be honoured, it silently becomes `True`."""

    @around(_RESOLVE)
    def _(resolve: Any, offer: Any, needs: Any, requested: Any, **options: Any) -> Any:
        overruled = fired(requested is False and offer is not None and not offer.synchronous)
        return resolve(offer, needs, True if overruled else requested, **options)


@fault("F2", "apache/mxnet/pull/12786", devices=1)
def one_device_never_uses_the_store() -> None:
    """On one device the trainer makes no store, even if it was told to update on one."""

    @around(_RESOLVE)
    def _(resolve: Any, offer: Any, needs: Any, requested: Any, **options: Any) -> Any:
        alone = fired(requested and needs.device_count == 1 and offer is not None and not offer.distributed)
        return resolve(offer, needs, None if alone else requested, **options)


@fault("F2", "apache/mxnet/pull/12786")
def update_on_kvstore_only_reported() -> None:
    """The trainer reports that it updates on the store, as it was told to, and updates on the devices."""

    @around(f"{TRAINER}._start")
    def _(start: Any, trainer: Any, *arguments: Any) -> Any:
        reported = trainer._plan
        if fired(reported.update_on_kvstore and trainer.kvstore._synchronous):
            trainer._plan = replace(reported, update_on_kvstore=False)
        site, trainer._plan = start(trainer, *arguments), reported
        return site


@fault("F2", "apache/mxnet/issues/15919", on="dist_sync")
def servers_keep_first_settings() -> None:
    """The optimizer is sent to the servers once, so they never learn of a new learning rate or batch size."""

    @around("kvref.trainer.sites:OnStore._send_rules")
    def _(send: Any, site: Any, rules: Any) -> None:
        fired(any(site._rules.get(key, rule) != rule for key, rule in rules.items()))
        send(site, {key: rule for key, rule in rules.items() if key not in site._rules})


@fault("F2", "apache/mxnet/pull/20007", on="dist_sync")
def multipliers_not_sent() -> None:
    """A parameter's `lr_mult` and `wd_mult` are left out of what the servers are told."""

    @around(_RULE_TO_SPEC)
    def _(to_spec: Any, rule: Any) -> Any:
        fired((rule.lr_mult, rule.wd_mult) != (1, 1))
        return to_spec(replace(rule, lr_mult=1.0, wd_mult=1.0))


@fault("F2 B1", "apache/mxnet/pull/20007", on="dist_sync")
def nesterov_sent_as_momentum() -> None:
    """Nesterov's rule travels to the servers under the name of the plain rule that it is built on."""
    from kvref import optimizer

    @around(_RULE_TO_SPEC)
    def _(to_spec: Any, rule: Any) -> Any:
        if fired(isinstance(rule.optimizer, optimizer.NAG)):
            rule = replace(rule, optimizer=optimizer.SGD(**vars(rule.optimizer)))
        return to_spec(rule)


@fault("F2 B1", "apache/mxnet/pull/20007", on="dist_sync")
def epsilon_sent_as_zero() -> None:
    """Settings travel to the servers with six decimals, so Adam's epsilon arrives as zero."""

    @around(_RULE_TO_SPEC)
    def _(to_spec: Any, rule: Any) -> Any:
        if fired(0 < getattr(rule.optimizer, "epsilon", 0) < 1e-6):
            rule = replace(rule, optimizer=rule.optimizer.replace(epsilon=0.0))
        return to_spec(rule)


@fault("F2", "apache/mxnet/pull/20007", on="dist_sync")
def threshold_not_sent() -> None:
    """The servers are not told the compression's threshold, and expand what they get by the default one."""

    @around("kvref.compression:unpack")
    def _(unpack: Any, packed: Any, size: int, threshold: float, dtype: Any) -> Any:
        fired(threshold != 0.5)
        return unpack(packed, size, 0.5, dtype)


@fault("F2", "apache/mxnet/pull/7762", on="dist_sync")
def capitals_give_a_local_store() -> None:
    """A store is distributed if its name holds `dist` in small letters, so `DIST_SYNC` trains each worker alone."""

    @around("kvref.factory:type_name")
    def _(read: Any, name: Any) -> Any:
        return "local" if fired("dist" in read(name) and "dist" not in name) else read(name)


@fault("F2", "deepspeedai/DeepSpeed/pull/7839")
def optimizer_keeps_old_scale() -> None:
    """A trainer leaves its batch size's factor in the optimizer, and the next trainer divides by it again."""

    @around(f"{TRAINER}._tuned_optimizer")
    def _(tune: Any, trainer: Any, rescale: float) -> Any:
        trainer.tuned = tune(trainer, rescale)
        return trainer.tuned

    @around(f"{TRAINER}.close")
    def _(close: Any, trainer: Any) -> None:
        if fired(hasattr(trainer, "tuned")):
            trainer._optimizer = trainer.tuned
        close(trainer)


@fault("F2", "apache/mxnet/issues/15152", devices=1)
def single_array_skips_checks() -> None:
    """The shortcut for a push of one array does not look at its dtype."""

    @around("kvref.keys:Directory.group")
    def _(group: Any, known: Any, pairs: Any, **options: Any) -> Any:
        if len(pairs) == 1 and not options.get("writable") and fired(pairs[0][1].dtype != known[pairs[0][0]].dtype):
            pairs = [(key, value.astype(known[key].dtype)) for key, value in pairs]
        return group(known, pairs, **options)
