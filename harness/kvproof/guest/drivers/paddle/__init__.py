"""The PaddlePaddle driver, in dynamic-graph mode: one process for each device, on gloo or NCCL.

Paddle's rendezvous store listens on every address of the machine, whichever one it is given.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import runpy
from collections.abc import Mapping
from typing import Any

from kvproof.guest import Driver, KVStore, World


def _part(name: str) -> Any:
    """Import one of this package's modules, and Paddle with it."""
    return importlib.import_module(f"{__name__}.{name}")


def _is_built_for_gpus() -> bool:
    """Ask the file that records the build, without importing Paddle."""
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        return False  # the import will say what is missing
    build = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version", "__init__.py"))
    return build["cuda_version"] != "False" or bool(build.get("hip_version"))


class Paddle(Driver):
    packages = ("paddle",)  # the module: its distribution is paddlepaddle or paddlepaddle-gpu

    def preload(self) -> None:
        # A GPU build starts CUDA on import, and reads its card from the environment then. So each rank imports it.
        if not _is_built_for_gpus():
            _part("offers")

    def kvstores(self) -> Mapping[str, KVStore]:
        offers: Mapping[str, KVStore] = _part("offers").declare()
        return offers

    def lack_is_lasting(self, feature: str) -> bool:
        return feature not in _part("offers").ON_SOME_MACHINES

    def gpus(self) -> int:
        return int(_part("job").count_gpus())

    def variables(self, world: World) -> Mapping[str, str]:
        endpoints = [f"127.0.0.1:{port}" for port in world.ports[1 : world.ranks + 1]]
        return {
            "PADDLE_TRAINER_ID": str(world.rank),
            "PADDLE_TRAINERS_NUM": str(world.ranks),
            "PADDLE_CURRENT_ENDPOINT": endpoints[world.rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_MASTER": f"127.0.0.1:{world.ports[0]}",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(world.ports[0]),
            "PADDLE_DISTRI_BACKEND": "nccl" if world.gpus else "gloo",
            "FLAGS_selected_gpus": str(world.rank if world.gpus else 0),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }

    def join(self, world: World) -> int:
        self._without_fleet = _part("settings").without_fleet()
        return int(_part("job").join(world, launched=self.launched))

    def setting(self, world: World, name: str) -> tuple[object, object]:
        return self._without_fleet[name], _part("settings").with_fleet(name, self._without_fleet[name])

    def probe(self, world: World) -> float:
        return float(_part("job").probe())

    def leave(self, world: World) -> None:
        _part("job").leave()

    def communicators(self, world: World) -> int:
        return int(_part("job").count_groups())
