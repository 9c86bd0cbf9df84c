"""Keeps process groups on this machine (gloo over loopback, met through files), and notes how they are set up."""

from __future__ import annotations

import datetime
import itertools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed import algorithms, device_mesh, distributed_c10d

from kvproof.guest.protocol.script import Ending, Occurrence

from . import collectives, source_lines
from .observer import Observer
from .patching import by_name, wrap
from .tape import Reader

_PATIENCE = datetime.timedelta(days=1)  # kvproof decides when a wait is a hang
_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"


def _use_gloo(*, instead_of: str | None) -> None:
    """A script that runs on the CPU and asks for gloo gets it as it is, since its defects are then the script's too."""
    os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK
    if instead_of and "gloo" not in instead_of.lower():
        collectives.install()


class Groups:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._plan = observer, observer.plan
        self._meetings = itertools.count()
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        wrap(distributed_c10d, "init_process_group", self._init, distributed, device_mesh)
        wrap(distributed_c10d, "new_group", self._new_group, distributed, device_mesh)
        wrap(distributed_c10d, "barrier", self._barrier, distributed)
        wrap(distributed_c10d, "all_reduce", self._all_reduce, distributed)
        wrap(distributed_c10d, "destroy_process_group", self._destroy, distributed)
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrap_model)
        wrap(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._noting("comm-hook"))
        wrap(algorithms, "Join.__enter__", self._noting("join"))
        wrap(algorithms, "Join.__exit__", self._noting("join-end"))
        distributed.TCPStore = lambda *_, **__: self._store()
        self._kept: list[Any] = []
        if self._plan.cpu or self._plan.cards:
            collectives.install()

    def _event(self, what: str, detail: str = "") -> None:
        self._observer.channel.send(Occurrence(what, source_lines.site(), self._observer.tape.window, detail))

    def _noting(self, what: str) -> Callable[..., Any]:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._event(what)
            return original(*args, **kwargs)

        return around

    def _store(self) -> Any:
        owner = "ranks" if self._plan.role == "rank" else self._plan.name
        store = distributed.FileStore(str(Path(self._plan.folder, f"{owner}.{next(self._meetings)}.store")), -1)
        store.set_timeout(_PATIENCE)
        return store

    def _init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call, plan = by_name(original, args, kwargs), self._plan
        if distributed.is_initialized():
            self._event("init-again")
            return original(backend="gloo", store=distributed.HashStore(), rank=0, world_size=1)  # torch refuses it
        asked = {"world_size": plan.world, "rank": plan.rank}
        for name, given in asked.items():
            if call.get(name) not in (None, -1, given):
                problem = (
                    f"it passes {name}={call[name]} to init_process_group at {source_lines.site()}, and not {given}"
                )
                self._observer.channel.end(Ending("refused", problem), status=1)
        self._event("init")
        _use_gloo(instead_of=call.get("backend"))
        original(backend="gloo", store=self._store(), timeout=_PATIENCE, **asked)

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = by_name(original, args, kwargs)
        self._event("group", detail=str(call.get("ranks")))
        _use_gloo(instead_of=call.get("backend"))
        kept = {name: value for name, value in call.items() if name not in ("pg_options", "device_id")}
        return original(**{**kept, "backend": "gloo", "timeout": _PATIENCE})

    def _barrier(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(
            **{name: value for name, value in by_name(original, args, kwargs).items() if name != "device_ids"}
        )

    def _all_reduce(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With no loader, a replay gets the ranks' data only at the model, so what it counts before that is its own.

        Give it the ranks' total of any count, such as that of the tokens by which they divide the loss.
        """
        observer, tape, call = self._observer, self._observer.tape, by_name(original, args, kwargs)
        work, tensor = original(*args, **kwargs), call["tensor"]
        sums = call.get("op", distributed.ReduceOp.SUM) == distributed.ReduceOp.SUM and work is None
        if sums and observer.active and not tape.micro and tensor.numel() == 1 and not tensor.requires_grad:
            key = tape.key("count", source_lines.site())
            with tape.paused():
                if tape.recording and float(tensor).is_integer():
                    tape.put(key, tensor)
                    observer.seen.shared_a_count = True
                if isinstance(tape, Reader) and len(tape.ranks) > 1 and tape.dealt == 1 and not tape.has_batches:
                    for total in tape.get(key)[:1]:
                        tensor.copy_(total)
                        observer.seen.shared_a_count = True
        return work

    def _destroy(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._kept.append(distributed.group.WORLD)  # its sockets stay open, so a rank left waiting hangs, as on GPUs
        original(*args, **kwargs)

    def _wrap_model(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = by_name(original, args, kwargs)
        module = call["module"]
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            self._event("wrap-nested")
        elif module in self._wrapped:
            self._event("wrap-again")
        else:
            self._event("wrap")
        self._wrapped.add(module)
        # Given a card, DDP also moves the inputs to it.
        on_a_card = call.get("device_ids") and any(weight.is_cuda for weight in module.parameters())
        original(**{**call, "device_ids": [0] if on_a_card else None, "output_device": None})
