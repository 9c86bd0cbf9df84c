"""The PaddlePaddle driver, in dynamic-graph mode: one process for each device, on gloo or NCCL.

Paddle's rendezvous store listens on every address of the machine, whichever one it is given.
"""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import replace

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from kvproof.guest import Driver, KVStore, World
from kvproof.guest.drivers.paddle import collectives, optimizers, settings, trainers

_NO_NAMES = "collectives are matched by their order, and have no names"
_NO_SERVER = "Paddle's parameter server needs static-graph mode"
_LACKS = {
    **dict.fromkeys(("keys_by_name", "refusals", "dtype_refusals"), _NO_NAMES),
    **dict.fromkeys(("update_on_kvstore", "placement", "capitals", "set_optimizer", "set_updater"), _NO_SERVER),
    **dict.fromkeys(("compress", "compression"), "Paddle has no 2-bit compression"),
    **dict.fromkeys(("loss", "evaluate"), "Paddle leaves this to the user's loop"),
    **dict.fromkeys(("sparse", "sparse_array"), "on gloo, Paddle reduces only dense tensors"),
    "long_lists": "a collective takes one tensor from each rank",
    "ftml": "paddle.optimizer has no FTML",
    "skip_nonfinite": "Paddle's GradScaler switches itself off on the CPU",
    "norm": "Paddle clips inside the optimizer, and does not report the norm",
    "fit_from": "Paddle's sampler keeps no position; that is left to the user's loop",
    "run_out": "Paddle has no way for a rank to run out of batches",
    "same_optimizer": "a Paddle optimizer belongs to the parameters that it was built with",
    "schedule_base": "a Paddle scheduler always holds the base rate itself",
    "shifted": "a rank keeps its one device",
}
_NO_KERNELS = dict.fromkeys(("float16", "bfloat16"), "on the CPU, Paddle lacks the 16-bit kernels to train")
_CONVENTIONS = {"momentum": "buffer", "adam_epsilon": "corrected", "padding": "replicas", "drop_last": "padded"}


def _init_parallel_env(world: World) -> None:
    dist.init_parallel_env()


def _fleet_init(world: World) -> None:
    fleet.init(is_collective=True)


def _renew_rendezvous(world: World) -> None:
    """Give the next gloo group an empty store to meet in.

    Paddle's groups all publish their addresses under the same keys, so a rank may read a peer's old one and hang.
    Only `init.once` is left open to that race.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = paddle.to_tensor([probe.getsockname()[1]])
    dist.broadcast(port, src=0)
    store = paddle.base.core.TCPStore("127.0.0.1", int(port.item()), world.rank == 0, world.ranks)
    dist.collective._set_default_store(store)


class Paddle(Driver):
    packages = ("paddle",)  # the module: its distribution is paddlepaddle or paddlepaddle-gpu

    def kvstores(self) -> Mapping[str, KVStore]:
        store = KVStore(
            store=collectives.Collectives,
            features=("float16", "bfloat16", "float64", "dead_peers"),
            lacks=_LACKS,
            process_per_device=True,
            own_gpus=True,
        )
        data_parallel = replace(
            store,
            store=None,
            trainer=trainers.DataParallel,
            features=(*optimizers.FEATURES, "float64", "dead_peers", "unused", "frozen", "tied", "buffer", "resize"),
            lacks={**_LACKS, **_NO_KERNELS},
            conventions=_CONVENTIONS,
            tunings=trainers.TUNINGS,
            entry_points={"init_parallel_env": _init_parallel_env},
            optimizer_defaults=optimizers.DEFAULTS,
        )
        through_fleet = replace(
            data_parallel,
            trainer=trainers.Fleet,
            entry_points={**data_parallel.entry_points, "fleet.init": _fleet_init},
            settings=settings.declared(),
        )
        return {"collectives": store, "data_parallel": data_parallel, "fleet": through_fleet}

    def gpus(self) -> int:
        return int(paddle.device.cuda.device_count())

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
        self._without_fleet = settings.without_fleet()
        _init_parallel_env(world)
        if world.kvstore == "fleet":
            if world.ranks > 1 and not (world.gpus or self.launched):
                _renew_rendezvous(world)
            _fleet_init(world)
        return int(dist.get_world_size() if world.ranks == 1 else dist.get_group().nranks)

    def setting(self, world: World, name: str) -> tuple[object, object]:
        return self._without_fleet[name], settings.with_fleet(name, self._without_fleet[name])

    def probe(self, world: World) -> float:
        value = paddle.to_tensor([dist.get_rank() + 1.0])
        if dist.get_world_size() > 1:  # one process has no group
            dist.all_reduce(value)
        return float(value.item())

    def leave(self, world: World) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def communicators(self, world: World) -> int:
        # No public call lists the groups, and `_get_group_map()` would create one.
        return len(dist.collective._group_map)
