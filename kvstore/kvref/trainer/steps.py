"""The Trainer: one step is agree, sum, measure, update."""

import dataclasses
import math
import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from kvref import arguments, arrays, factory
from kvref import settings as all_settings
from kvref.checkpoint import snapshots
from kvref.compression import Compressor
from kvref.errors import ArgumentError, StateError
from kvref.keys import Layout
from kvref.optimizer import Optimizer, State
from kvref.parameter import Parameter
from kvref.placement import HOST, Device
from kvref.settings import Settings
from kvref.store import KVStore
from kvref.trainer import agreement, clipping, plan, setup, sites
from kvref.updates import Rule

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class StepReport:
    """What a step did; the same on every worker."""

    grad_norm: float | None
    """The norm of the whole batch's rescaled gradient before clipping; None unless an option needs it."""
    skipped: bool


class Trainer:
    """Applies an optimizer to parameters, so that N devices on M workers do what one device would.

    When the constructor returns, every replica holds rank 0's weights. `max_grad_norm` clips the global norm of the
    summed, rescaled gradient. With `skip_nonfinite`, an infinity or NaN anywhere makes every replica skip the step.
    """

    def __init__(
        self,
        params: Sequence[Parameter] | Mapping[str, Parameter],
        optimizer: str | Optimizer,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: str | KVStore | None = "device",
        compression_params: Mapping[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        settings: Settings | Mapping[str, Any] | None = None,
    ) -> None:
        self._params = setup.distinct_parameters(params)
        self._optimizer = setup.chosen_optimizer(optimizer, optimizer_params)
        self._max_grad_norm = None if max_grad_norm is None else arguments.positive("max_grad_norm", max_grad_norm)
        self._skip_nonfinite = arguments.flag("skip_nonfinite", skip_nonfinite)
        self._measures_norm = skip_nonfinite or max_grad_norm is not None
        given = kvstore if isinstance(kvstore, KVStore) else None
        if given is not None and settings is not None:
            raise ArgumentError("A store object has its settings already; pass them to kvref.create instead.")
        self.settings = all_settings.resolve(settings) if given is None else given.settings
        if compression_params is not None:
            Compressor(compression_params)
        requested = None if update_on_kvstore is None else arguments.flag("update_on_kvstore", update_on_kvstore)

        offer = setup.offer_of(kvstore)
        compressed = compression_params is not None or (given is not None and given._compressor is not None)
        needs = setup.needs_of(self._params, compression=compressed)
        setup.refuse_conflicts(offer, needs, measures_norm=self._measures_norm)
        self._offer, self._needs_if_compressed = offer, dataclasses.replace(needs, compression=True)
        self._plan = plan.resolve(offer, needs, requested, default=self.settings.update_on_kvstore)

        self._owns_store = isinstance(kvstore, str) and self._plan.uses_store
        self._store = factory.create(str(kvstore), settings=settings) if self._owns_store else given
        if self._store is not None:
            self.settings = self._store.settings
        self._peers = self._store if offer is not None and offer.synchronous else None
        try:
            self._site = self._start(compression_params)
        except BaseException:
            self._close_own_store()
            raise
        self._num_update = self._optimizer.begin_num_update
        self._steps_missed = dict.fromkeys(self._params, 0)
        self._reduced: agreement.Census | None = None
        for param in self._params:
            param._site = self._site

    def _start(self, compression_params: Mapping[str, Any] | None) -> sites.Site:
        options = {
            "update_on_kvstore": self._plan.update_on_kvstore,
            "max_grad_norm": self._max_grad_norm,
            "skip_nonfinite": self._skip_nonfinite,
            "the parameters' names (checksum)": _checksum([param.name for param in self._params]),
        }
        agreement.require_same(agreement.gather(self._store, "Trainer", options))
        if self._store is None:
            return sites.OnDevices(self._params, None)
        if compression_params is not None:
            self._store._require_can_compress()
        site = (
            sites.OnStore(self._params, self._store, needs_totals=self._measures_norm)
            if self._plan.update_on_kvstore
            else sites.OnDevices(self._params, self._store)
        )
        if compression_params is not None:  # Last, so that a refusal above leaves the caller's store as it was.
            self._store.set_gradient_compression(compression_params)
        return site

    @property
    def kvstore(self) -> KVStore | None:
        """The store in use; None where one device needs none."""
        return self._store

    @property
    def update_on_kvstore(self) -> bool:
        return self._plan.update_on_kvstore

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def num_update(self) -> int:
        """The steps that this worker has taken and not skipped, counted from `begin_num_update`."""
        return self._num_update

    @property
    def learning_rate(self) -> float:
        """The rate at `num_update`: under a schedule, that of the latest step."""
        return self._optimizer.rate(self._num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Use this rate from the next step on, wherever updates run."""
        if self._optimizer.lr_scheduler is not None:
            raise StateError("The learning rate follows the optimizer's lr_scheduler, so it cannot be set.")
        self._optimizer = self._optimizer.replace(learning_rate=arguments.real("lr", lr, least=0))

    def optimizer_state(self, param: Parameter, device: Device | None = None) -> State:
        """Give a host copy of the state, count included, that updates one replica; by default the first."""
        self._require_open()
        if param not in self._params:
            raise ArgumentError(f"{param!r:.80} is not one of this Trainer's parameters.")
        state = self._site.state(param, param.devices[0] if device is None else param._one_of_ours(device))
        return state or self._optimizer.create_state(arrays.moved(self._site.weight(param), HOST))

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> StepReport:
        """Sum the gradients of all replicas, divide by `batch_size`, and update once. Blocks for the other workers.

        `batch_size` counts the samples of all replicas together. A replica without a fresh gradient makes every
        worker refuse, unless `ignore_stale_grad`: then it adds zero, and a parameter with none at all is left alone.
        """
        self._require_open()
        options = self._step_options("step", batch_size, ignore_stale_grad)
        self._require_can_sum()
        census = agreement.take_census(self._peers, self._params, options)
        if not ignore_stale_grad:
            census.require_complete()
        if isinstance(self._site, sites.OnDevices):
            self._site.allreduce(census.active)
        return self._update(census.active, float(batch_size))

    def allreduce_grads(self) -> None:
        """The first half of `step`: leave the sum of all replicas' gradients on every device."""
        site = self._on_devices("allreduce_grads")
        self._require_can_sum()
        census = agreement.take_census(self._peers, self._params, self._sum_options("allreduce_grads"))
        site.allreduce(census.active)
        self._reduced = census

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> StepReport:
        """The second half of `step`: update each device from its gradient, which may have been changed since."""
        self._on_devices("update")
        options = self._step_options("update", batch_size, ignore_stale_grad)
        if self._reduced is None and self._store is not None:
            raise StateError("update comes after allreduce_grads; step does both.")
        agreement.require_same(agreement.gather(self._peers, "update", options))
        census = self._reduced or agreement.take_census(None, self._params, options)
        if not ignore_stale_grad:
            census.require_complete()
        active = [param for param in census.active if param.grad_req != "null"]
        for param in active:
            param._contributions()
        return self._update(active, float(batch_size))

    def _update(self, active: Sequence[Parameter], batch_size: float) -> StepReport:
        rescale = self._rescale(batch_size)
        norm = self._grad_norm(active, rescale) if self._measures_norm else None
        skipped = norm is not None and self._should_skip(norm)
        if not skipped:
            factor = 1.0 if norm is None else clipping.clip_factor(norm, self._max_grad_norm)
            tuned = self._tuned_optimizer(rescale * factor)
            self._site.apply({param: self._rule(param, tuned) for param in active})
            self._advance(active)
        for param in self._params:
            param._use_up_grads()
        self._reduced = None
        return StepReport(norm, skipped)

    def _rescale(self, batch_size: float) -> float:
        return self._optimizer.rescale_grad / batch_size

    def _grad_norm(self, active: Sequence[Parameter], rescale: float) -> float:
        norm = clipping.global_norm(self._site.totals(active)) * abs(rescale)
        # Other hardware may round this sum differently, so all take rank 0's.
        return float(agreement.gather(self._peers, "step", norm)[0])

    def _should_skip(self, norm: float) -> bool:
        return self._skip_nonfinite and not math.isfinite(norm)

    def _tuned_optimizer(self, rescale: float) -> Optimizer:
        if self._store is None or self._store._synchronous:
            return self._optimizer.replace(rescale_grad=rescale)
        # An asynchronous server counts the pushes of all workers, and the schedule counts this worker's steps.
        rate = self._optimizer.rate(self._num_update + 1)
        return self._optimizer.replace(rescale_grad=rescale, learning_rate=rate, lr_scheduler=None)

    def _rule(self, param: Parameter, tuned: Optimizer) -> Rule:
        return Rule(tuned, param.lr_mult, param.wd_mult, self._steps_missed[param])

    def _advance(self, updated: Sequence[Parameter]) -> None:
        self._num_update += 1
        for param in self._steps_missed.keys() - set(updated):
            self._steps_missed[param] += 1

    def _step_options(self, verb: str, batch_size: float, ignore_stale_grad: bool) -> dict[str, Any]:
        """Check a step's options, and give what all workers must have alike."""
        multipliers = [
            arguments.real(f"{name} of {param.name!r}", getattr(param, name), least=0)
            for param in self._params
            for name in ("lr_mult", "wd_mult")
        ]
        batch_size = arguments.positive("batch_size", batch_size)
        arguments.real("rescale_grad / batch_size", self._rescale(batch_size))
        return self._sum_options(verb) | {
            "batch_size, which counts the samples of all workers": batch_size,
            "ignore_stale_grad": arguments.flag("ignore_stale_grad", ignore_stale_grad),
            "num_update": self._num_update,
            "the learning rate": self.learning_rate,
            "the optimizer": repr(self._optimizer),
            "lr_mult and wd_mult (checksum)": _checksum(multipliers),
        }

    def _sum_options(self, verb: str) -> dict[str, Any]:
        frozen = [param.grad_req == "null" for param in self._params]
        return {agreement.CALL: verb, "which parameters are frozen (checksum)": _checksum(frozen)}

    def _on_devices(self, verb: str) -> sites.OnDevices:
        self._require_open()
        if not isinstance(self._site, sites.OnDevices):
            raise StateError(f"{verb} needs update_on_kvstore=False; here the store sums and updates in one go.")
        return self._site

    def _require_can_sum(self) -> None:
        if self._store is not None and self._store._compressor is not None:  # It may have been set since the start.
            setup.refuse_conflicts(self._offer, self._needs_if_compressed, measures_norm=self._measures_norm)
        for param in self._params:
            if any(gradient.summed for gradient in param._grads.values()):
                raise StateError(
                    f"The gradient of {param.name!r} has been summed over the replicas already. "
                    "Call update to apply it, or zero_grad to drop it."
                )

    def _require_open(self) -> None:
        for param in self._params:
            if param._site is not self._site:
                raise StateError(f"This Trainer was closed, or a newer one has taken over {param.name!r}.")
        if self._store is not None:
            setup.require_no_optimizer(self._store)

    def save_checkpoint(self, fname: Path, *, extra: Any = None) -> None:
        """Write weights, optimizer, state, counts and the JSON value `extra`. The file appears whole or not at all.

        Any worker may call it alone. The file says nothing of devices, workers or where updates run.
        """
        self._save(fname, extra, with_weights=True)

    def load_checkpoint(self, fname: Path) -> Any:
        """Restore what `save_checkpoint` wrote, and give its `extra`. Every worker calls it; all load or none does."""
        return self._load(fname, with_weights=True)

    def save_states(self, fname: Path) -> None:
        """As `save_checkpoint`, without the weights."""
        self._save(fname, None, with_weights=False)

    def load_states(self, fname: Path) -> None:
        """As `load_checkpoint`, leaving the weights as they are."""
        self._load(fname, with_weights=False)

    def _save(self, fname: Path, extra: Any, *, with_weights: bool) -> None:
        self._require_open()
        entries = [self._entry(param, with_weight=with_weights) for param in self._params]
        snapshots.save(fname, snapshots.Snapshot(entries, self._optimizer, self._num_update, extra))

    def _entry(self, param: Parameter, *, with_weight: bool) -> snapshots.Entry:
        weight = self._site.weight(param) if with_weight else None
        state, missed = self._site.state(param, param.devices[0]), self._steps_missed[param]
        if state is not None and self._store is not None and not self._store._synchronous:
            missed = self._num_update - state.step  # The state counts all workers' pushes, and the schedule ours.
        layout = Layout(param.shape, param.dtype)
        return snapshots.Entry(key=param.name, layout=layout, weight=weight, state=state, steps_missed=missed)

    def _load(self, fname: Path, *, with_weights: bool) -> Any:
        self._require_open()
        by_name: dict[Any, Parameter] = {param.name: param for param in self._params}
        layouts = {name: Layout(param.shape, param.dtype) for name, param in by_name.items()}
        snapshot = snapshots.load(fname, layouts, self._optimizer, self._store, of_trainer=True, weights=with_weights)
        assert snapshot.num_update is not None and snapshot.optimizer is not None
        entries = {by_name[entry.key]: entry for entry in snapshot.entries}
        self._site.restore({param: entry.state for param, entry in entries.items()})
        if weights := {param: entry.weight for param, entry in entries.items() if entry.weight is not None}:
            self._site.assign(weights)
        self._optimizer, self._num_update = snapshot.optimizer, snapshot.num_update
        self._steps_missed = {param: entry.steps_missed for param, entry in entries.items()}
        self._reduced = None
        for param in self._params:
            param.zero_grad()
        if self._store is not None and self._store._compressor is not None:
            self._store._compressor.residuals.clear()
            warnings.warn("Compression residuals are not part of a checkpoint; they restart at zero.", stacklevel=3)
        return snapshot.extra

    def close(self) -> None:
        """Let go of the parameters, and close the store if this Trainer created it. Closing twice is harmless."""
        held = [param for param in self._params if param._site is self._site]
        in_store = [param for param in held if param.stype != "default"]
        for param in held:
            param._site = None
        for param in in_store:
            param._replicas.clear()  # It is the weight from before the training.
        try:
            if self._store is not None and not self._store._closed:
                for param in in_store:
                    param._replicas[HOST] = self._site.weight(param)
        finally:
            self._close_own_store()

    def _close_own_store(self) -> None:
        if self._owns_store and self._store is not None:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checksum(values: Sequence[object]) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"
