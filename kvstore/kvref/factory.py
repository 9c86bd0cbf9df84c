"""Stores by type name, and the way in and out of a cluster. Distributed code is imported only when it is used."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from kvref import arguments
from kvref import settings as all_settings
from kvref.local import DeviceStore, LocalStore
from kvref.nccl import NcclStore
from kvref.settings import Settings
from kvref.store import KVStore

LOCAL_TYPES: dict[str, type[LocalStore]] = {"local": LocalStore, "device": DeviceStore, "nccl": NcclStore}
DISTRIBUTED_TYPES = ("dist_sync", "dist_device_sync", "dist_async", "mpi")


def type_name(name: object) -> str:
    return arguments.choice("store type", name, (*LOCAL_TYPES, *DISTRIBUTED_TYPES))


def create(name: str = "local", *, settings: Settings | Mapping[str, Any] | None = None) -> KVStore:
    """Make a store. A distributed type joins the cluster if this process has not, and blocks until all workers have."""
    name, effective = type_name(name), all_settings.resolve(settings)
    if name in LOCAL_TYPES:
        return LOCAL_TYPES[name](name, effective)
    store: KVStore = importlib.import_module("kvref.cluster").create(name, effective, all_settings.named(settings))
    return store


def init(*, settings: Settings | Mapping[str, Any] | None = None) -> None:
    """Join the cluster that the environment describes. A later call can only change connection settings."""
    importlib.import_module("kvref.cluster").join(all_settings.resolve(settings), all_settings.named(settings))


def shutdown() -> None:
    """Leave the cluster, if this process has joined one."""
    if "kvref.cluster" in sys.modules:
        sys.modules["kvref.cluster"].leave()
