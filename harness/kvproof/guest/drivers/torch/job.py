"""How the ranks of a torch job find each other: through a file and loopback, or as a launcher has arranged."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from kvproof.guest import World, cuda

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
# An offer holds for all of a target's worlds, so these go for ranks that share a card and use gloo too.
ON_GPUS = {
    "dead_peers": "on GPUs a job may use NCCL, which notices only when its timeout of minutes has passed",
    **dict.fromkeys(("sparse", "sparse_array"), "on GPUs a job may use NCCL, which reduces only dense tensors"),
}
_rendezvous_numbers = itertools.count()
_cards: list[bytes] = []  # each rank's, in a job that a launcher started


def variables(world: World) -> dict[str, str]:
    """Return what `torchrun` would set, with every interface on loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    per_worker = world.ranks // world.workers
    return {
        "RANK": str(world.rank),
        "WORLD_SIZE": str(world.ranks),
        "LOCAL_RANK": str(world.rank % per_worker),
        "LOCAL_WORLD_SIZE": str(per_worker),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(world.ports[0]),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def local_ranks(world: World) -> int:
    """Return the number of ranks on this machine: all, unless the launcher says otherwise."""
    said = next((os.environ[name] for name in _LOCAL_SIZES if name in os.environ), str(world.ranks))
    return int(re.split(r"[(,]", said)[0])  # Slurm lists the nodes, as in 4(x2),3


def local_rank(world: World) -> int:
    return next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), world.rank)


def device(world: World) -> Any:
    if not world.gpus:
        return torch.device("cpu")
    return torch.device("cuda", local_rank(world) % torch.cuda.device_count())


@contextlib.contextmanager
def _backend(world: World, *, launched: bool) -> Iterator[str]:
    """NCCL refuses two ranks on one card, so all ranks use gloo if any share one.

    A launcher may fill its hosts unevenly, so there the ranks tell each other their cards. Rank 0 serves the store for
    that, and must keep it until all have joined.
    """
    if not (launched and world.gpus):
        yield "nccl" if world.gpus >= local_ranks(world) else "gloo"
        return
    if not _cards:
        store, _, _ = next(dist.rendezvous("env://", world.rank, world.ranks))
        store.set(f"kvproof/card/{world.rank}", f"{platform.node()} {cuda.identity_of(device(world).index)}")
        _cards.extend(store.get(f"kvproof/card/{rank}") for rank in range(world.ranks))
    yield "nccl" if len(set(_cards)) == world.ranks else "gloo"


def join(world: World, *, launched: bool = False) -> int:
    """Create the default process group, and return its size. It blocks until every rank has called it."""
    if world.gpus:
        torch.cuda.set_device(device(world))
    else:
        torch.set_num_threads(1)
        # Where ranks share cores, gloo's reader would preempt the thread that holds its lock, and then spin on that.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # The TCP store listens on every address, whatever MASTER_ADDR says. A file serves for one rendezvous only.
    place = "env://" if launched else f"file://{world.folder}/rendezvous-{next(_rendezvous_numbers)}"
    with _backend(world, launched=launched) as backend:
        dist.init_process_group(backend, init_method=place, rank=world.rank, world_size=world.ranks)
    if dist.get_backend() == "nccl":  # it connects at its first collective, which can outlast a scenario's deadline
        dist.all_reduce(torch.zeros(1, device=device(world)))
    return int(dist.get_world_size())


def lacks_on_these_gpus(feature: str) -> bool:
    return feature in ON_GPUS and bool(torch.cuda.is_available())
