"""Scripts that start their own ranks. Each process is a rank already, so it runs its own share in place."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import multiprocessing.process
import multiprocessing.spawn
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.multiprocessing

from . import sites
from .observer import Observer
from .patching import after_import, by_name, wrap
from .tensors import pickled, seed

_WORLD_NAME = re.compile(r"world(_?size)?|size|(n|num)_?(procs?|processes|gpus?|devices|ranks)(_per_node)?|gpus", re.I)
_RANK_NAME = re.compile(r"(\w+_)?rank(_?id)?", re.I)


class Launchers:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._plan = observer, observer.plan
        self._inside = False
        wrap(torch.multiprocessing, "spawn", self._spawn)
        wrap(torch.multiprocessing, "start_processes", self._spawn)
        wrap(multiprocessing.process.BaseProcess, "start", self._start)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.trainer.trainer", lambda module: wrap(module.Trainer, "__init__", self._lightning))
        after_import("lightning.fabric.fabric", lambda module: wrap(module.Fabric, "__init__", self._lightning))
        for package in ("lightning.fabric", "lightning_fabric"):
            after_import(f"{package}.utilities.rank_zero", self._set_lightning_rank)

    def _set_lightning_rank(self, module: Any) -> None:
        module.rank_zero_only.rank = self._plan.rank

    def _lightning(self, original: Callable[..., None], owner: Any, **options: Any) -> None:
        """Lightning takes the device count from the script and not from the launcher."""
        options.update(devices=self._plan.world, num_nodes=1)
        if self._plan.cpu or not torch.cuda.is_available():
            options["accelerator"] = "cpu"
        if isinstance(options.get("strategy"), str):
            options["strategy"] = re.sub("_(spawn|fork|notebook)", "", options["strategy"])
        original(owner, **options)

    def _resize(self, names: dict[str, Any], asked: int | None) -> None:
        """Set each variable that holds the script's own world size to the real one."""
        for name, value in names.items():
            if _WORLD_NAME.fullmatch(name) and type(value) is int and asked in (value, None):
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

    def _run_child(self, function: Any, call: dict[str, Any], asked: int | None, *, fresh: bool) -> None:
        self._inside = True
        if fresh and getattr(function, "__module__", "") == "__main__" and not self._plan.module:
            # A spawned child has new generators, and runs the top of the script again.
            seed(self._plan.seed * 1009 + 500 + self._plan.rank)
            multiprocessing.spawn.import_main_path(self._plan.script)
            function = getattr(sys.modules["__main__"], getattr(function, "__name__", ""), function)
        for value in call.values():
            if isinstance(value, argparse.Namespace) or sites.is_users(_file_of(value)):
                self._resize(getattr(value, "__dict__", {}), asked)
            elif type(value) is dict:
                self._resize(value, asked)
        self._resize(call, asked)
        if asked is not None:
            self._resize(getattr(function, "__globals__", {}), asked)
        os.environ["WORLD_SIZE"] = str(self._plan.world)
        function(*call.values())
        raise SystemExit(0)

    def _spawn(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        call = by_name(original, args, kwargs)
        arguments = (self._plan.rank, *self._parents_arguments(tuple(call.get("args", ()))))
        fresh = call.get("start_method", "spawn") != "fork"
        self._run_child(call["fn"], _named(call["fn"], arguments), call.get("nprocs", 1), fresh=fresh)

    def _start(self, original: Callable[..., None], process: Any) -> None:
        """The first process that the script starts with a `rank` argument stands for all of them."""
        target = getattr(process, "_target", None)
        if not self._inside and target and sites.called_by_user() and not torch.distributed.is_initialized():
            call = {**_named(target, process._args), **process._kwargs}
            ranks = {name: self._plan.rank for name in call if _RANK_NAME.fullmatch(name)}
            if ranks:
                asked = next((value for name, value in call.items() if _WORLD_NAME.fullmatch(name)), None)
                method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
                in_order = {name: call[name] for name in [*inspect.signature(target).parameters, *call] if name in call}
                self._run_child(target, {**in_order, **ranks}, asked, fresh=method != "fork")
        original(process)


def _file_of(value: Any) -> str:
    return getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<built in>"


def _named(function: Any, arguments: Any) -> dict[str, Any]:
    names = [*inspect.signature(function).parameters, *(f"argument {number}" for number in range(len(arguments)))]
    return dict(zip(names, arguments))
