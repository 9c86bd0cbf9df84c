"""Scripts that start their own ranks. Each process is a rank already, so it runs its own share in place."""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import multiprocessing.spawn
import multiprocessing.synchronize
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.multiprocessing
from torch.distributed import device_mesh, distributed_c10d

from kvproof.guest.protocol.script import Occurrence

from . import source_lines
from .observer import Observer
from .patching import after_import, by_name, wrap
from .tensors import pickled, seed

_WORLD_NAME = re.compile(r"world(_?size)?|(n|num)_?(procs?|processes|gpus?|devices|ranks)(_per_node)?|gpus", re.I)
_RANK_NAME = re.compile(r"(\w+_)?rank(_?id)?", re.I)
_WAITS = (
    "process.BaseProcess.join",
    "process.BaseProcess.is_alive",
    "queues.Queue.get",
    "queues.SimpleQueue.get",
    "synchronize.Condition.wait",
)


class Launchers:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._plan = observer, observer.plan
        self._inside = False
        self._held: list[tuple[Any, Callable[..., None]]] = []  # processes that may be ranks, and how to start each
        wrap(torch.multiprocessing, "spawn", self._spawn)
        wrap(torch.multiprocessing, "start_processes", self._spawn)
        wrap(multiprocessing, "process.BaseProcess.start", self._start)
        for name in _WAITS:
            wrap(multiprocessing, name, self._release_first)
        for name in ("recv", "recv_bytes", "poll"):
            wrap(multiprocessing, f"connection._ConnectionBase.{name}", self._release_if_users)
        for name in ("exitcode", "sentinel"):
            getter = getattr(multiprocessing.process.BaseProcess, name).fget
            setattr(
                multiprocessing.process.BaseProcess, name, property(functools.partial(self._release_if_users, getter))
            )
        wrap(distributed_c10d, "init_process_group", self._parent_joins, torch.distributed, device_mesh)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.trainer.trainer", lambda module: wrap(module, "Trainer.__init__", self._lightning))
        after_import("lightning.fabric.fabric", lambda module: wrap(module, "Fabric.__init__", self._lightning))
        for package in ("lightning.fabric", "lightning_fabric"):
            after_import(f"{package}.utilities.rank_zero", self._set_lightning_rank)

    def _set_lightning_rank(self, module: Any) -> None:
        module.rank_zero_only.rank = self._plan.rank

    def _lightning(self, original: Callable[..., None], owner: Any, **options: Any) -> None:
        """Lightning takes the device count from the script and not from the launcher."""
        for name, value in (("devices", self._plan.world), ("num_nodes", 1)):
            if options.get(name, "auto") not in (value, "auto"):
                self._note_change(f"Lightning's `{name}`", options[name], value)
            options[name] = value
        if not self._plan.cards:
            options["accelerator"] = "cpu"
        if isinstance(options.get("strategy"), str):
            options["strategy"] = re.sub("_(spawn|fork|notebook)", "", options["strategy"])
        original(owner, **options)

    def _note_change(self, name: str, old: Any, new: int) -> None:
        self._observer.channel.send(Occurrence("changed", detail=f"{name} from {old} to {new}"))

    def _resize(self, names: dict[str, Any], started: int) -> bool:
        """Set each variable that is named like a world size, and holds the script's own, to the real one."""
        found = [name for name, value in names.items() if _WORLD_NAME.fullmatch(str(name)) and _is(value, started)]
        for name in found:
            self._set_world_size(names, name)
        return bool(found)

    def _set_world_size(self, names: dict[str, Any], name: str) -> None:
        if names[name] != self._plan.world:
            self._note_change(f"`{name}`", names[name], self._plan.world)
            names[name] = self._plan.world

    def _parents_arguments(self, arguments: Any) -> Any:
        """Real children get one parent's arguments, whatever random numbers went into them."""
        path = Path(self._plan.folder, "spawned")
        if self._plan.role != "rank":
            return arguments
        if self._plan.rank == 0:
            path.with_suffix(".draft").write_bytes(pickled(arguments) or b"")
            path.with_suffix(".draft").rename(path)
            return arguments
        self._observer.channel.wait_until(path.exists)
        with contextlib.suppress(Exception):  # a queue or a lock: this process's own will do
            return pickle.loads(path.read_bytes())
        return arguments

    def _run_child(self, function: Any, call: dict[str, Any], positional: int, started: int, *, fresh: bool) -> None:
        """`call` holds the positional arguments first. `started` is the number of ranks that the script asked for."""
        self._inside = True
        if fresh and getattr(function, "__module__", "") == "__main__" and not self._plan.module:
            # A spawned child has new generators, and runs the top of the script again.
            seed(self._plan.seed * 1009 + 500 + self._plan.rank)
            multiprocessing.spawn.import_main_path(self._plan.script)
            function = getattr(sys.modules["__main__"], getattr(function, "__name__", ""), function)
        scopes = [call, getattr(function, "__globals__", {})]
        for value in call.values():
            if isinstance(value, argparse.Namespace) or source_lines.is_users(_file_of(value)):
                scopes.append(getattr(value, "__dict__", {}))
            elif type(value) is dict:
                scopes.append(value)
        resized = [self._resize(scope, started) for scope in scopes]
        for scope in scopes:
            if not any(resized) and _is(scope.get("size"), started):  # as torch's tutorial calls it
                self._set_world_size(scope, "size")
        os.environ["WORLD_SIZE"] = str(self._plan.world)
        items = list(call.items())
        function(*(value for _, value in items[:positional]), **dict(items[positional:]))
        raise SystemExit(0)

    def _spawn(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside or self._observer.channel.in_child or torch.distributed.is_initialized():
            return original(*args, **kwargs)  # helpers of a rank
        call = by_name(original, args, kwargs)
        arguments = (self._plan.rank, *self._parents_arguments(tuple(call.get("args", ()))))
        fresh = call.get("start_method", "spawn") != "fork"
        return self._run_child(
            call["fn"], _named(call["fn"], arguments), len(arguments), call.get("nprocs", 1), fresh=fresh
        )

    def _start(self, original: Callable[..., None], process: Any) -> None:
        """Hold back a process with an argument named like a rank. Only all of them together show which one is."""
        is_parent = not (self._inside or self._observer.channel.in_child or torch.distributed.is_initialized())
        if is_parent and getattr(process, "_target", None) and source_lines.called_by_user():
            named = [value for name, value in _arguments(process).items() if _RANK_NAME.fullmatch(name)]
            if any(type(value) is int for value in named):
                self._held.append((process, original))
                return
        original(process)

    def _release_first(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.release()
        return original(*args, **kwargs)

    def _release_if_users(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._held and source_lines.called_by_user():
            self.release()
        return original(*args, **kwargs)

    def _parent_joins(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.release(parent_is_rank=True)
        return original(*args, **kwargs)

    def release(self, *, parent_is_rank: bool = False) -> None:
        """The script has started all its processes. If they are ranks, become one; if not, really start them."""
        if self._observer.channel.in_child or threading.current_thread() is not threading.main_thread():
            return
        held, self._held = self._held, []
        for target in [process._target for process, _ in held]:
            processes = [process for process, _ in held if process._target == target]
            calls = [_arguments(process) for process in processes]
            names = _rank_arguments(calls, first=int(parent_is_rank))
            if names:
                own = (self._plan.rank - parent_is_rank) % len(calls)
                process, call = processes[own], {**calls[own], **dict.fromkeys(names, self._plan.rank)}
                method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
                self._run_child(target, call, len(process._args), len(calls) + parent_is_rank, fresh=method != "fork")
        for process, start in held:
            start(process)


def _is(value: Any, number: int) -> bool:
    return type(value) is int and value == number


def _rank_arguments(calls: list[dict[str, Any]], *, first: int) -> list[str]:
    """Name the arguments that count the processes. One process cannot show that, so there the plainest name does."""
    names = [name for name in calls[0] if all(_is(call.get(name), rank) for rank, call in enumerate(calls, first))]
    named = [name for name in names if _RANK_NAME.fullmatch(name)]
    if len(calls) > 1 and named:
        return names
    return [name for name in named if name.lower() in ("rank", "local_rank", "global_rank")] or named[:1]


def _file_of(value: Any) -> str:
    return getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<built in>"


def _arguments(process: Any) -> dict[str, Any]:
    return {**_named(process._target, process._args), **process._kwargs}


def _named(function: Any, arguments: Any) -> dict[str, Any]:
    names = []
    with contextlib.suppress(TypeError, ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return dict(zip([*names, *(f"argument {number}" for number in range(len(arguments)))], arguments))
