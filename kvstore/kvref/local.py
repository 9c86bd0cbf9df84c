"""The stores of one process: `local` sums on the host, and `device` on the devices."""

from collections.abc import Mapping, Sequence

from kvref import arrays, blocked, reduction, sparse
from kvref.arrays import Dense
from kvref.errors import ArgumentError
from kvref.keys import Key
from kvref.optimizer import Optimizer, State
from kvref.placement import HOST, Device
from kvref.settings import Settings
from kvref.sparse import Rows, Value
from kvref.store import KVStore, Outputs, Pushes, Updater
from kvref.updates import Rule, Slot


class LocalStore(KVStore):
    """Keeps values on the host, and sums and updates there."""

    def __init__(self, type_name: str, settings: Settings) -> None:
        super().__init__(type_name, settings)
        self._slots: dict[Key, Slot] = {}
        self._rules: dict[Key, Rule] = {}

    def set_updater(self, updater: Updater) -> None:
        self._require_open()
        if not callable(updater):
            raise ArgumentError(f"An updater is a function of (key, summed, stored), not {updater!r:.60}.")
        self._forget_updates()
        self._optimizer, self._updater = None, updater

    def _forget_updates(self) -> None:
        self._updater = None
        self._rules.clear()
        for slot in self._slots.values():
            slot.state = None

    def _init(self, values: Mapping[Key, Value]) -> None:
        self._slots.update({key: Slot(sparse.dense_copy(value, HOST)) for key, value in values.items()})

    def _push(self, pushes: Pushes, average: bool) -> None:
        self._pushpull(pushes, {}, average)

    def _pushpull(self, pushes: Pushes, outputs: Outputs, average: bool) -> None:
        jobs = {} if average else self._blocked_jobs(pushes, outputs)
        # Every sum is made before any is applied, so that running out of memory changes nothing.
        totals = {key: self._merge(key, values, average) for key, values in pushes.items() if key not in jobs}
        if jobs:
            blocked.run(list(jobs.values()), self._workspace, self.settings.reduction_threads)
            outputs = {key: targets for key, targets in outputs.items() if key not in jobs}
        for key in list(totals):
            self._update(key, totals.pop(key))
        self._pull(outputs)

    def _blocked_jobs(self, pushes: Pushes, outputs: Outputs) -> dict[Key, blocked.Job]:
        """Pick the keys for the fast path: large ones whose sum is stored and pulled as it is."""
        if self._optimizer is not None or self._updater is not None or self._compressor is not None:
            return {}
        jobs = {}
        for key, values in pushes.items():
            stored, targets = self._slots[key].value, outputs.get(key, ())
            if blocked.suits(stored, values, targets, self._workspace) and key not in self._rules:
                jobs[key] = blocked.job(values, [stored, *targets])
        return jobs if jobs and blocked.independent(list(jobs.values())) else {}

    def _home(self, key: Key, values: Sequence[Value]) -> Device:
        """Give the device on which the key is stored, summed and updated."""
        return HOST

    def _merge(self, key: Key, values: Sequence[Value], average: bool) -> Value:
        """Give a new sum or mean on the key's home device, also for a single value."""
        total = reduction.merge(values, self._home(key, values), self._workspace, average=average)
        return reduction.finish(total, len(values), self._layouts[key].dtype, average=average)

    def _rule(self, key: Key) -> Rule | None:
        return self._rules.get(key) or (None if self._optimizer is None else Rule(self._optimizer))

    def _update(self, key: Key, total: Value) -> None:
        slot = self._slots[key]
        if self._updater is None:
            slot.receive(total, self._rule(key))
        else:
            summed = arrays.moved(sparse.payload(total), sparse.device_of(total), slot.value.dtype)
            self._updater(key, sparse.with_payload(total, summed), slot.value)

    def _pull(self, outputs: Outputs) -> None:
        for key, targets in outputs.items():
            value = self._slots[key].value
            for target in targets:
                arrays.copy_into(target, value)

    def _pull_rows(self, key: Key, rows: Rows) -> Dense:
        return sparse.take_rows(self._slots[key].value, rows)

    def _assign(self, values: Mapping[Key, Dense]) -> None:
        for key, value in values.items():
            self._slots[key].assign(value)

    def _set_optimizer(self, optimizer: Optimizer) -> None:
        self._forget_updates()

    def _retune(self, rules: Mapping[Key, Rule]) -> None:
        self._rules.update(rules)

    def _export_states(self, wanted: Sequence[Key]) -> dict[Key, State | None]:
        states = {key: self._slots[key].state for key in wanted}
        return {key: state and state._copy_to(HOST) for key, state in states.items()}

    def _import_states(self, states: Mapping[Key, State | None]) -> None:
        for key, state in states.items():
            self._slots[key].state = state and state._copy_to(self._slots[key].device)

    def _close(self) -> None:
        self._slots.clear()


class DeviceStore(LocalStore):
    """Moves each key to one of the devices that first push it, and sums and updates there."""

    _compresses = True

    def __init__(self, type_name: str, settings: Settings) -> None:
        super().__init__(type_name, settings)
        self._load_bytes: dict[Device, int] = {}

    def _home(self, key: Key, values: Sequence[Value]) -> Device:
        slot = self._slots[key]
        if slot.device.index < 0 and (offered := [d for d in map(sparse.device_of, values) if d != HOST]):
            home = min(offered, key=lambda device: self._load_bytes.get(device, 0))
            slot.move_to(home)
            self._load_bytes[home] = self._load_bytes.get(home, 0) + self._layouts[key].nbytes
        return slot.device

    def _merge(self, key: Key, values: Sequence[Value], average: bool) -> Value:
        if (compressor := self._compressor) is not None:
            values = [compressor.compress((key, place), sparse.densified(value)) for place, value in enumerate(values)]
        return super()._merge(key, values, average)
