"""kvref, the reference kvstore and trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import kvref
import kvref.cluster
import kvref.gpu
import kvref.nccl
from kvproof.guest import Driver, KVStore, Unobservable, World
from kvproof.guest.drivers.reference.stock import ReferenceStock
from kvproof.guest.drivers.reference.store import ReferenceStore
from kvproof.guest.drivers.reference.trainer import ReferenceTrainer
from kvref.cluster import membership
from kvref.cluster.store import ClusterStore

_SERVERS = {"dist_sync": 2, "dist_device_sync": 1, "dist_async": 2}  # with two, keys are spread and big arrays split
_NEEDS_MPIRUN = "it needs mpi4py, and a target whose launcher is mpirun"
_MPI_RANK_VARIABLES = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}
_LENDS_MORE = "workspace_lends_beyond_limit"
_FEATURES = (
    *("float16", "float64", "long_lists", "refusals", "dtype_refusals", "dead_peers"),
    *("nag", "adam", "adamax", "ftml", "rmsprop", "adagrad", "factor_schedule", "linear_schedule", "schedule_base"),
    *("update_on_kvstore", "clip_gradient", "multipliers", "clip_norm", "skip_nonfinite", "multi_precision"),
    *("compression", "unused", "frozen", "tied", "buffer", "sparse", "capitals", "same_optimizer", "shifted", "resize"),
)
_MOMENTS = {"beta1": 0.9, "beta2": 0.999}
_DOCUMENTED_DEFAULTS: dict[str, dict[str, float]] = {
    "sgd": {"momentum": 0.0, "wd": 0.0},
    "adam": {**_MOMENTS, "epsilon": 1e-8},
    "adamax": _MOMENTS,
    "ftml": {**_MOMENTS, "beta1": 0.6, "epsilon": 1e-8},
    "rmsprop": {"gamma1": 0.9, "epsilon": 1e-8},
    "adagrad": {"eps": 1e-7},
}


def _trainer(kvstore: str, devices: int) -> kvref.Trainer:
    parameter = kvref.Parameter("w", np.zeros(1, "float32"), kvref.devices(devices))
    return kvref.Trainer([parameter], "sgd", kvstore=kvstore, update_on_kvstore=True)


_ENTRY_POINTS = {
    "init": lambda world: kvref.init(),
    "create": lambda world: kvref.create(world.kvstore).close(),
    "trainer": lambda world: _trainer(world.kvstore, world.devices).close(),
}


def _lends(store: kvref.KVStore, nbytes: int) -> bool:
    try:
        store._workspace.reserve(nbytes).release()
    except kvref.errors.WorkspaceError:
        return False
    return True


def _nccl_obstacle() -> str:
    try:
        kvref.nccl.library()
    except kvref.errors.DeviceError as error:
        return "NCCL needs GPUs" if kvref.device_mode(1) == "simulated" else str(error)
    return ""


def _offer(name: str, launched: bool, **changes: Any) -> KVStore:
    distributed, lacks = name.startswith(("dist", "mpi")), {}
    if distributed:
        lacks["set_updater"] = "code does not travel to servers"
    if name in ("local", "nccl", "mpi"):
        lacks["compress"] = lacks["compression"] = f"the {name} store does not compress"
    if name not in _SERVERS:
        lacks["duplicate_messages"] = "the store sends no messages of its own"
    if name == "mpi":
        lacks["keys_by_name"] = "all workers of an mpi store make the same calls in the same order"
    if launched:
        lacks["dead_peers"] = "a launcher ends the whole job when one rank dies"
    if importlib.util.find_spec("ml_dtypes") is None:
        lacks["bfloat16"] = "bfloat16 needs the extra kvproof[bfloat16]"
    return KVStore(
        store=ReferenceStore,
        trainer=ReferenceTrainer,
        stock=ReferenceStock,
        features=(*_FEATURES, "bfloat16"),
        lacks=lacks,
        conventions={"accumulation": "float32", "averaging": "once", "linear_start": "one", "padding": "replicas"},
        distributed=distributed,
        tunings=("unfused", "split"),
        entry_points=_ENTRY_POINTS if name in _SERVERS else {},
        settings=dict.fromkeys([*(field.name for field in dataclasses.fields(kvref.Settings)), _LENDS_MORE], ""),
        optimizer_defaults=_DOCUMENTED_DEFAULTS,
        **changes,
    )


class ReferenceDriver(Driver):
    packages = ("kvproof", "numpy", "pyzmq")
    refusal_types = (kvref.KVRefError,)

    def kvstores(self) -> Mapping[str, KVStore]:
        offer = functools.partial(_offer, launched=self.launched)
        has_mpi = self.launched and importlib.util.find_spec("mpi4py") is not None
        return {
            "local": offer("local"),
            "device": offer("device"),
            "nccl": offer("nccl", own_gpus=True, unavailable=_nccl_obstacle()),
            "dist_sync": offer("dist_sync"),
            "dist_device_sync": offer("dist_device_sync"),
            "dist_async": offer("dist_async", asynchronous=True),
            "mpi": offer("mpi", unavailable="" if has_mpi else _NEEDS_MPIRUN),
        }

    def preload(self) -> None:
        for name in ("numpy.ma", "numpy.random", "safetensors.numpy"):
            importlib.import_module(name)
        if not os.environ.get("KVREF_SIMULATED_DEVICES"):
            with contextlib.suppress(ImportError):  # it takes a second, and starts CUDA only when it is first used
                importlib.import_module("cupy.cuda.nccl")
                importlib.import_module("cupyx")

    def gpus(self) -> int:
        forced = os.environ.get("KVREF_SIMULATED_DEVICES", "").strip()
        obstacle = "KVREF_SIMULATED_DEVICES is set." if forced else kvref.gpu.obstacle()
        if obstacle:
            raise Unobservable(obstacle)
        return kvref.gpu.count()

    def _job(self, world: World, role: str, rank: int) -> dict[str, str]:
        return {
            "KVREF_RENDEZVOUS": world.folder,
            "KVREF_NUM_WORKERS": str(world.ranks),
            "KVREF_NUM_SERVERS": str(_SERVERS[world.kvstore]),
            "KVREF_ROLE": role,
            "KVREF_RANK": str(rank),
        }

    def variables(self, world: World) -> Mapping[str, str]:
        place = {"KVREF_LOCAL_RANK": str(world.rank), "KVREF_LOCAL_WORKERS": str(world.ranks)}
        return {**self._job(world, "worker", world.rank), **place} if world.kvstore in _SERVERS else {}

    def helpers(self, world: World) -> Mapping[str, Mapping[str, str]]:
        with contextlib.suppress(ImportError):  # slow, so it waits for the first world, which has not been forked yet
            importlib.import_module("ml_dtypes")
        servers = range(_SERVERS.get(world.kvstore, 0))
        return {f"server {number}": self._job(world, "server", number) for number in servers}

    def serve(self, world: World, name: str) -> None:
        kvref.cluster.serve()

    def join(self, world: World) -> int:
        if world.kvstore == "mpi" and _MPI_RANK_VARIABLES.isdisjoint(os.environ):
            raise Unobservable(f"mpi cannot run under this launcher: {_NEEDS_MPIRUN}")
        for device in kvref.devices(world.devices) if world.gpus else ():
            kvref.array(0, device)  # a card's context takes seconds to make, which no scenario's deadline allows for
        with kvref.create(world.kvstore) as store:
            return store.num_workers

    def probe(self, world: World) -> float:
        # `kvref.create` is an entry point itself, and would add what it builds to what the last call has built.
        member, total = membership.current(), np.zeros(1, "float32")
        assert member is not None and member.link is not None, "the process has not joined its job"
        with ClusterStore("dist_sync", member.settings, member.link, next(member.store_numbers)) as store:
            store.init(0, total)
            store.pushpull(0, total + (world.rank + 1), out=total)
        return float(total[0])

    def leave(self, world: World) -> None:
        kvref.shutdown()

    def setting(self, world: World, name: str) -> tuple[object, object]:
        with _trainer("local", 1) as single, _trainer(world.kvstore, world.devices) as here:
            assert single.kvstore is not None and here.kvstore is not None
            if name == _LENDS_MORE:
                nbytes = single.kvstore._workspace.limit_bytes + 1
                return _lends(single.kvstore, nbytes), _lends(here.kvstore, nbytes)
            return getattr(single.kvstore.settings, name), getattr(here.kvstore.settings, name)
