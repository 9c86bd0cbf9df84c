"""The two places where a Trainer's updates can run: on every device, or once on the store."""

import abc
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from kvref import arrays, dtypes, sparse
from kvref.arrays import Dense
from kvref.keys import Key
from kvref.optimizer import State
from kvref.parameter import Gradient, Parameter
from kvref.placement import HOST, Device
from kvref.sparse import Rows, RowSparse, Value
from kvref.store import KVStore
from kvref.updates import Rule, Slot


class Site(abc.ABC):
    """Keeps the optimizer state. Once it is built, every replica holds rank 0's first device's weights."""

    @abc.abstractmethod
    def totals(self, params: Sequence[Parameter]) -> list[Value]:
        """Give each parameter's gradient summed over all replicas, changing no weight."""

    @abc.abstractmethod
    def apply(self, rules: Mapping[Parameter, Rule]) -> None:
        """Update each of these parameters once, on every replica."""

    @abc.abstractmethod
    def assign(self, values: Mapping[Parameter, Dense]) -> None:
        """Overwrite weights with rank 0's values, keeping their state."""

    @abc.abstractmethod
    def state(self, param: Parameter, device: Device) -> State | None:
        """Give a host copy of the state that updates this replica."""

    @abc.abstractmethod
    def restore(self, states: Mapping[Parameter, State | None]) -> None:
        """Give every replica a copy of these states."""

    def weight(self, param: Parameter) -> Dense:
        """Give the whole current weight, to read."""
        return param._first_replica()

    def rows(self, param: Parameter, rows: Rows) -> Dense:
        return sparse.take_rows(param._first_replica(), rows)


class OnDevices(Site):
    """Every device receives the summed gradient, and updates its own replica with its own state."""

    def __init__(self, params: Sequence[Parameter], store: KVStore | None) -> None:
        self._store = store
        self._slots = {param: {device: Slot(param.data(device)) for device in param.devices} for param in params}
        if store is not None:
            # These keys go on to carry gradients, whose sum must not be rounded to 16 bits.
            store.init([param.name for param in params], [_widened(param._first_replica()) for param in params])
        self._spread_rank_zeros({param: param._first_replica() for param in params})

    def _spread_rank_zeros(self, values: Mapping[Parameter, Dense]) -> None:
        """Give every replica the value that the store holds, or without a store the one given."""
        if self._store is not None:
            values = {param: arrays.empty(param.shape, dtypes.widened(param.dtype), HOST) for param in values}
            self._store._pull({param.name: [value] for param, value in values.items()})
        for param, value in values.items():
            self._spread(param, value)

    def _spread(self, param: Parameter, value: Dense) -> None:
        for slot in self._slots[param].values():
            slot.assign(value)

    def allreduce(self, params: Sequence[Parameter]) -> None:
        """Replace each device's gradient by the sum over all replicas."""
        shares = {param: param._contributions() for param in params}
        if self._store is not None:
            shares = _sum_through(self._store, shares)
        for param, totals in shares.items():
            for device, total in zip(param.devices, totals, strict=True):
                param._grads[device] = Gradient(total, summed=self._store is not None)

    def totals(self, params: Sequence[Parameter]) -> list[Value]:
        return [param.grad(param.devices[0]) for param in params]

    def apply(self, rules: Mapping[Parameter, Rule]) -> None:
        for param, rule in rules.items():
            for device, slot in self._slots[param].items():
                slot.receive(param.grad(device), rule)

    def assign(self, values: Mapping[Parameter, Dense]) -> None:
        if self._store is not None:
            self._store._require_open()
            self._store._assign({param.name: _widened(value) for param, value in values.items()})
        self._spread_rank_zeros(values)

    def state(self, param: Parameter, device: Device) -> State | None:
        state = self._slots[param][device].state
        return state and state._copy_to(HOST)

    def restore(self, states: Mapping[Parameter, State | None]) -> None:
        for param, state in states.items():
            for device, slot in self._slots[param].items():
                slot.state = state and state._copy_to(device)


class OnStore(Site):
    """The store holds the weights and the state. Devices push gradients and pull weights.

    To see a sum before the store applies it, as clipping must, gradients first go through a second key.
    """

    def __init__(self, params: Sequence[Parameter], store: KVStore, *, needs_totals: bool) -> None:
        self._store = store
        self._rules: dict[Key, Rule] = {}
        starts: list[tuple[Key, Value]] = [(param.name, _current_weight(param)) for param in params]
        taken = {*store._layouts, *(param.name for param in params)}
        free = (key for number in itertools.count() if (key := f"kvref:sum:{number}") not in taken)
        self._sum_keys = dict(zip(params if needs_totals else (), free, strict=False))
        for param, key in self._sum_keys.items():
            starts.append((key, np.zeros(param.shape, dtypes.widened(param.dtype))))
        layouts = store._layouts.admit(starts)
        store._broadcast(dict(starts), _replicas(params))
        store._layouts.update(layouts)

    def totals(self, params: Sequence[Parameter]) -> list[Value]:
        shares = {param: param._contributions() for param in params}
        return [totals[0] for totals in _sum_through(self._store, shares, self._sum_keys).values()]

    def apply(self, rules: Mapping[Parameter, Rule]) -> None:
        self._send_rules({param.name: rule for param, rule in rules.items()})
        if rules:
            self._store._pushpull({param.name: param._contributions() for param in rules}, _replicas([*rules]), False)

    def _send_rules(self, rules: Mapping[Key, Rule]) -> None:
        if changed := {key: rule for key, rule in rules.items() if self._rules.get(key) != rule}:
            self._store._retune(changed)
            self._rules.update(changed)

    def assign(self, values: Mapping[Parameter, Dense]) -> None:
        self._store._require_open()
        self._store._assign({param.name: value for param, value in values.items()})
        self._store._pull(_replicas([*values]))

    def state(self, param: Parameter, device: Device) -> State | None:
        return self._store.optimizer_state(param.name)

    def restore(self, states: Mapping[Parameter, State | None]) -> None:
        self._store._import_states({param.name: state for param, state in states.items()})

    def weight(self, param: Parameter) -> Dense:
        # Under an asynchronous store, other workers' pushes may have left the replicas behind.
        whole = arrays.empty(param.shape, param.dtype, HOST)
        self._store.pull(param.name, whole)
        return whole

    def rows(self, param: Parameter, rows: Rows) -> Dense:
        self._store._require_open()
        return self._store._pull_rows(param.name, rows)


def _current_weight(param: Parameter) -> Dense:
    """Give a parameter's current weight: for a row-sparse one, from the store of the Trainer that has it."""
    return param._site.weight(param) if param._site and param.stype != "default" else param._first_replica()


def _replicas(params: Sequence[Parameter]) -> dict[Key, list[Dense]]:
    return {param.name: param.list_data() for param in params if param.stype == "default"}


def _widened(value: Dense) -> Dense:
    return arrays.moved(value, arrays.device_of(value), dtypes.widened(value.dtype))


def _sum_through(
    store: KVStore, shares: Mapping[Parameter, list[Value]], aside: Mapping[Parameter, str] | None = None
) -> dict[Parameter, list[Value]]:
    """Sum the devices' shares over all workers. Every device gets the sum, or with keys set `aside`, the host does."""
    keys = aside or {param: param.name for param in shares}
    totals: dict[Parameter, list[Value]] = {}
    outputs: dict[Key, list[Dense]] = {}
    for param, values in shares.items():
        if param.grad_stype == "default":
            targets = [arrays.empty(param.shape, values[0].dtype, HOST)] if aside else [*map(sparse.payload, values)]
            outputs[keys[param]], totals[param] = targets, [*targets]
    if shares:
        store._pushpull({keys[param]: values for param, values in shares.items()}, outputs, False)
    for param, values in shares.items():
        if param.grad_stype == "row_sparse":
            held = np.concatenate([value.indices for value in values if isinstance(value, RowSparse)])
            rows = np.arange(param.shape[0]) if store.num_workers > 1 else np.unique(held)
            data = store._pull_rows(keys[param], rows)
            places = [HOST] if aside else param.devices
            totals[param] = [RowSparse(rows, arrays.copy_to(data, device), param.shape) for device in places]
    return {param: totals[param] for param in shares}
