"""What a checkpoint holds, and the checks that it passes before any of it is used."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvref import arguments, arrays, dtypes, keys
from kvref.arrays import Dense
from kvref.checkpoint import files
from kvref.errors import ArgumentError, CheckpointError
from kvref.keys import Key, Layout
from kvref.optimizer.base import Optimizer, State, from_spec, to_spec

if TYPE_CHECKING:
    from kvref.store import KVStore


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    key: Key
    layout: Layout
    state: State | None
    weight: Dense | None = None
    steps_missed: int = 0
    """How far the schedule is ahead of the state's count. Below zero if that count took in asynchronous pushes."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    entries: list[Entry]
    optimizer: Optimizer | None
    num_update: int | None = None
    """None in a store's snapshot."""
    extra: Any = None


def save(fname: str | os.PathLike[str], snapshot: Snapshot) -> None:
    path = files.checked_path(fname)
    tensors: dict[str, Any] = {}
    described = []
    for entry in snapshot.entries:
        held = {} if entry.state is None else entry.state.arrays
        tensors |= {f"state/{name}/{entry.key}": arrays.staged(value) for name, value in held.items()}
        if entry.weight is not None:
            tensors[f"weight/{entry.key}"] = arrays.staged(entry.weight)
        described.append(
            {
                "key": entry.key,
                "shape": entry.layout.shape,
                "dtype": entry.layout.dtype.name,
                "step": None if entry.state is None else entry.state.step,
                "state": sorted(held),
                "steps_missed": entry.steps_missed,
            }
        )
    header = {
        "entries": described,
        "optimizer": None if snapshot.optimizer is None else to_spec(snapshot.optimizer),
        "num_update": snapshot.num_update,
        "extra": snapshot.extra,
    }
    try:
        text = json.dumps(header)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"extra and the optimizer's arguments must be JSON values: {error}") from None
    files.write(path, text, tensors)


def load(
    fname: str | os.PathLike[str],
    layouts: Mapping[Key, Layout],
    current: Optimizer | None,
    store: "KVStore | None",
    *,
    of_trainer: bool = False,
    weights: bool = False,
) -> Snapshot:
    """Read a snapshot that fits these keys and this optimizer. All workers get the same one, or all raise."""
    path = files.checked_path(fname)
    problem = checksum = ""
    try:
        header, tensors, checksum = files.read(path)
        snapshot = _parse(header, tensors, layouts, current, weights=weights)
        if of_trainer and (snapshot.num_update is None or snapshot.optimizer is None):
            raise CheckpointError("it was not written by a Trainer")
    except (CheckpointError, ArgumentError) as error:
        problem = f"Cannot load the checkpoint {path}: {str(error).rstrip('.')}."
    verb = "load_checkpoint" if weights else "load_states" if of_trainer else "load_optimizer_states"
    outcomes = [(checksum, problem)] if store is None else store._gather(verb, (checksum, problem))
    for rank, (their_checksum, their_problem) in enumerate(outcomes):
        if problem or their_problem:
            raise CheckpointError(problem or f"On rank {rank}: {their_problem}")
        if their_checksum != outcomes[0][0]:
            raise CheckpointError(f"Ranks 0 and {rank} were given different checkpoints to load.")
    return snapshot


def _field(record: object, name: str, kind: Any = object) -> Any:
    if not isinstance(record, dict) or name not in record or not isinstance(record[name], kind):
        raise CheckpointError(f"its header lacks a proper {name!r}")
    return record[name]


def _parse(
    text: str, tensors: files.Tensors, layouts: Mapping[Key, Layout], current: Optimizer | None, *, weights: bool
) -> Snapshot:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        raise CheckpointError("its header is not JSON") from None
    records = _field(header, "entries", list)
    saved_keys = [keys.checked(_field(record, "key")) for record in records]
    if len(saved_keys) != len(layouts) or set(saved_keys) != set(layouts):
        absent, surplus = sorted(set(layouts) - set(saved_keys)), sorted(set(saved_keys) - set(layouts), key=str)
        raise CheckpointError(f"its keys differ: it lacks {absent!r:.200} and adds {surplus!r:.200}")
    spec, count = _field(header, "optimizer"), _field(header, "num_update")
    saved = None if spec is None else from_spec(spec)
    if saved is not None and current is not None and type(saved) is not type(current):
        raise CheckpointError(f"it holds the state of {type(saved).__name__}, not of {type(current).__name__}")
    entries = [_entry(record, layouts[record["key"]], tensors, saved or current, weights=weights) for record in records]
    num_update = None if count is None else arguments.integer("num_update", count, most=2**53)
    return Snapshot(entries, saved, num_update, _field(header, "extra"))


def _entry(record: Any, layout: Layout, tensors: files.Tensors, rule: Optimizer | None, *, weights: bool) -> Entry:
    key, shape, dtype = record["key"], tuple(_field(record, "shape", list)), _field(record, "dtype", str)
    if (shape, dtype) != (layout.shape, layout.dtype.name):
        raise CheckpointError(f"{key!r} is {dtype:.20} {shape!r:.60} there, and {layout.dtype} {layout.shape} here")

    def tensor(name: str, due: dtypes.DType) -> Dense:
        if name not in tensors or tensors[name].shape != layout.shape or tensors[name].dtype != due:
            raise CheckpointError(f"it has no tensor {name!r} of {due} {layout.shape}")
        return tensors[name]

    state = None
    if _field(record, "step") is not None:
        if rule is None:
            raise CheckpointError("it holds state but no optimizer, so set_optimizer must come first")
        names = sorted(rule.state_names(layout.dtype))
        if _field(record, "state") != names:
            raise CheckpointError(f"{key!r} has the state {record['state']!r:.100}, and the optimizer needs {names}")
        held = {name: tensor(f"state/{name}/{key}", dtypes.widened(layout.dtype)) for name in names}
        state = State(arguments.integer("step", record["step"], most=2**53), held)
    if weights and f"weight/{key}" not in tensors:
        raise CheckpointError(f"it holds no weight for {key!r}; load_states reads a file of states alone")
    return Entry(
        key=key,
        layout=layout,
        state=state,
        weight=tensor(f"weight/{key}", layout.dtype) if weights else None,
        steps_missed=arguments.integer(
            "steps_missed", _field(record, "steps_missed"), least=-state.step if state else 0, most=2**53
        ),
    )
