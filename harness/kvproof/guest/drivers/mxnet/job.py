"""A parameter-server job. A process has one distributed store in its life, so such a world plays one scenario."""

from __future__ import annotations

import sys
from typing import Any

from kvproof.guest import Unobservable, World
from kvproof.guest.contract import ContractError

_stores: list[Any] = []  # kept until the process is killed: a store's destructor waits for every other node


def serve() -> None:
    """Run what `import mxnet` runs in a process whose role is scheduler or server."""
    module = sys.modules.get("mxnet.kvstore.kvstore_server") or sys.modules["mxnet.kvstore_server"]
    module._init_kvstore_server_module()


def require_unjoined() -> None:
    if _stores:
        raise Unobservable("an MXNet job has one distributed store, whose keys belong to its first trainer")


def confirm(store: Any, world: World) -> None:
    """Hold a new store to the world's size and this process's rank."""
    if "dist" not in store.type:
        return
    _stores.append(store)
    if store.num_workers != world.ranks:
        raise RuntimeError(f"the store has {store.num_workers} workers, and {world.ranks} were started")
    if store.rank != world.rank:
        raise ContractError(f"the scheduler gave rank {store.rank} to rank {world.rank}; was its port taken?")
