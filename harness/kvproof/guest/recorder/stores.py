"""Puts a file in the place of each of torch's TCP stores, so that nothing listens, and no two jobs share a port."""

from __future__ import annotations

import collections
import datetime
import os
import sys
from typing import Any

import torch.distributed as distributed

from kvproof.guest.protocol.script import Plan

from .changes import note_change

PATIENCE = datetime.timedelta(days=1)  # kvproof decides when a wait is a hang
_PORTS = range(1024, 65536)


class Stores:
    """The processes of a job meet where each names the same place for the same time."""

    def __init__(self, plan: Plan) -> None:
        self._start = os.path.join(plan.folder, plan.name)
        self._uses: collections.Counter[str] = collections.Counter()
        os.register_at_fork(after_in_child=self._uses.clear)
        next_file, uses = self._next_file, self._uses

        class TCPStore(distributed.FileStore):
            def __init__(self, host_name: str = "", port: int = 0, *_: Any, **__: Any) -> None:
                self.host = "127.0.0.1"
                self.port = port or _PORTS[(16 * os.getpid() + len(uses)) % len(_PORTS)]
                super().__init__(next_file(f"port{self.port}"), -1)
                self.set_timeout(PATIENCE)
                note_change("each TCPStore was a file, and opened no port")

        real = distributed.TCPStore
        for name, module in list(sys.modules.items()):
            if name.startswith("torch.distributed") and getattr(module, "__dict__", {}).get("TCPStore") is real:
                vars(module)["TCPStore"] = TCPStore

    def open(self, place: str) -> Any:
        store = distributed.FileStore(self._next_file(place), -1)
        store.set_timeout(PATIENCE)
        return store

    def _next_file(self, place: str) -> str:
        self._uses[place] += 1
        return f"{self._start}.{place}.{self._uses[place]}.store"
