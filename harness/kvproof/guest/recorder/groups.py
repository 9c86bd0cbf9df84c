"""Keeps process groups on this machine (gloo over loopback, met through files), and notes how they are set up."""

from __future__ import annotations

import os
import urllib.parse
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from torch.distributed import algorithms, device_mesh, distributed_c10d

from kvproof.guest.protocol.script import Occurrence

from . import collectives, memory, source_lines
from .changes import note_change
from .membership import Membership, is_helper
from .observer import Observer
from .patching import by_name, wrap
from .stores import PATIENCE, Stores

_LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"


def _use_gloo(*, instead_of: str | None) -> None:
    """A script that runs on the CPU and asks for gloo gets it as it is, since its defects are then the script's too."""
    os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK
    if instead_of and "gloo" not in instead_of.lower():
        note_change(f"the backend was gloo, and not {instead_of}")
        collectives.install()


def _asked(call: dict[str, Any], name: str) -> int | None:
    """Return the rank or the world size, from wherever torch would take it. Without one, torch raises."""
    if call.get(name) not in (None, -1):
        return int(call[name])
    query = urllib.parse.parse_qs(urllib.parse.urlparse(call.get("init_method") or "").query)
    given = query[name][0] if name in query else os.environ.get(name.upper())
    return int(given) if given else None


def _or_unset(number: int | None) -> int:
    return -1 if number is None else number


def _wait_for_collective(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wait in compiled code has no frame. This one shows it on the stack."""
    return original(*args, **kwargs)


class Groups:
    def __init__(self, observer: Observer, membership: Membership) -> None:
        self._observer, self._plan = observer, observer.plan
        self._membership, self._stores = membership, Stores(observer.plan)
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        wrap(distributed_c10d, "init_process_group", self._init, distributed, device_mesh)
        wrap(distributed_c10d, "new_group", self._new_group, distributed, device_mesh)
        wrap(distributed_c10d, "barrier", self._barrier, distributed)
        wrap(distributed_c10d, "destroy_process_group", self._destroy, distributed)
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrap_model)
        wrap(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._noting("comm-hook"))
        wrap(algorithms, "Join.__enter__", self._noting("join"))
        wrap(algorithms, "Join.__exit__", self._noting("join-end"))
        wrap(distributed, "Work.wait", _wait_for_collective)
        wrap(torch._C, "Future.wait", _wait_for_collective)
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

    def _init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = by_name(original, args, kwargs)
        if distributed.is_initialized():
            self._event("init-again")
            return original(backend="gloo", store=distributed.HashStore(), rank=0, world_size=1)  # torch refuses it
        rank, world = _asked(call, "rank"), _asked(call, "world_size")
        if rank is None or world is None:
            return original(backend="gloo", init_method="env://", rank=_or_unset(rank), world_size=_or_unset(world))
        if not is_helper():
            self._membership.join_group(rank, world)
        self._event("init")
        _use_gloo(instead_of=call.get("backend"))
        note_change("its process group met through a file, talked over loopback, and had no timeout")
        store = self._stores.open(f"helpers{os.getppid()}" if is_helper() else "group")
        original(backend="gloo", store=store, timeout=PATIENCE, rank=rank, world_size=world)

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = by_name(original, args, kwargs)
        self._event("group", detail=str(call.get("ranks")))
        _use_gloo(instead_of=call.get("backend"))
        kept = {name: value for name, value in call.items() if name not in ("pg_options", "device_id")}
        return original(**{**kept, "backend": "gloo", "timeout": PATIENCE})

    def _barrier(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = by_name(original, args, kwargs)
        if call.pop("device_ids", None):
            note_change("a barrier's `device_ids` were dropped")
        return original(**call)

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
        if call.get("device_ids") and any(weight.is_cuda for weight in module.parameters()):
            call.update(device_ids=[0], output_device=None)  # DDP also moves the inputs to that card
        elif self._plan.cpu and (call.get("device_ids") or call.get("output_device") is not None):
            note_change("DDP's `device_ids` were dropped")
            call.update(device_ids=None, output_device=None)
        if self._plan.role == "replay" and self._plan.world == 1 and memory.is_large(module.parameters()):
            call["gradient_as_bucket_view"] = True  # saves a copy of the gradient
        original(**call)
