"""The driver for MXNet 1.x: its kvstores, and Gluon's Trainer on top of them.

MXNet is imported once, as a worker, and every process of a world is forked from that import.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Any

from kvproof.guest import Driver, KVStore, World

_SERVERS = 2  # more than one, so that keys are spread and big arrays are split


def _part(name: str) -> Any:
    """Import one of this package's modules. They all import MXNet, which must wait for `preload`."""
    return importlib.import_module(f"{__name__}.{name}")


def _node(world: World, role: str, port: int) -> dict[str, str]:
    """Return the variables of one process of a parameter-server job, all of it on loopback."""
    return {
        "DMLC_ROLE": role,
        "DMLC_NUM_WORKER": str(world.ranks),
        "DMLC_NUM_SERVER": str(_SERVERS),
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(world.ports[0]),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "lo",
        "PORT": str(port),
    }


class MXNetDriver(Driver):
    packages = ("mxnet",)

    def preload(self) -> None:
        os.environ.pop("DMLC_ROLE", None)  # with any role but a worker's, the import would serve and never return
        _part("offers")

    def kvstores(self) -> Mapping[str, KVStore]:
        offers: Mapping[str, KVStore] = _part("offers").declare(launched=self.launched)
        return offers

    def lack_is_lasting(self, feature: str) -> bool:
        return feature not in _part("offers").LATER_VERBS

    def gpus(self) -> int:
        return int(_part("arrays").count_gpus())

    def variables(self, world: World) -> Mapping[str, str]:
        if not self.kvstores()[world.kvstore].distributed:
            return {}
        # The scheduler numbers the workers of one host in the order of their ports.
        return _node(world, "worker", sorted(world.ports[1 + _SERVERS :])[world.rank])

    def helpers(self, world: World) -> Mapping[str, Mapping[str, str]]:
        if not self.kvstores()[world.kvstore].distributed:
            return {}
        ports = sorted(world.ports[1 : 1 + _SERVERS])  # servers are numbered by port too
        servers = {f"server {number}": _node(world, "server", port) for number, port in enumerate(ports)}
        return {"scheduler": _node(world, "scheduler", world.ports[0]), **servers}

    def serve(self, world: World, name: str) -> None:
        _part("job").serve()
