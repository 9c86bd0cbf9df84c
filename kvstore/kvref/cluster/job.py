"""What a launcher's environment variables say about this process and its job."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvref.cluster.sockets import LOOPBACK, SECRET_MIN_CHARACTERS
from kvref.cluster.wire import PEERS_MAX
from kvref.errors import ClusterError

Variables = Mapping[str, str]

PLACEMENT_VARIABLES = ("KVREF_ROLE", "KVREF_RANK", "KVREF_NUM_WORKERS", "KVREF_NUM_SERVERS", "KVREF_RENDEZVOUS")
_PORT_MAX = 65535
_DERIVED_PORTS = range(20000, 29000)  # below torchrun's defaults, and the ports that Linux hands out by itself
_MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))


@dataclass(frozen=True)
class Job:
    """This process's place in a job. With neither `folder` nor `root`, processes find each other through MPI."""

    role: str
    rank: int | None  # None: the rendezvous hands one out
    workers: int
    servers: int
    servers_in_workers: bool  # server i is then a thread of worker i
    folder: str | None = None
    root: tuple[str, int] | None = None
    keeps_root: bool = False  # this process listens at `root`
    host: str | None = None
    secret: str | None = field(default=None, repr=False)


def _text(variables: Variables, name: str) -> str:
    if not variables.get(name):
        raise ClusterError(f"the variable {name} is not set, but others of the same launcher are")
    return variables[name]


def _number(variables: Variables, name: str, lowest: int, highest: int, *, default: int | None = None) -> int:
    if default is not None and not variables.get(name):
        return default
    text = _text(variables, name)
    if not (re.fullmatch("[0-9]{1,9}", text) and lowest <= int(text) <= highest):
        raise ClusterError(f"{name} is {text!r}; a whole number from {lowest} to {highest} is due")
    return int(text)


def _role(variables: Variables, name: str) -> str:
    role = variables.get(name) or "worker"
    if role not in ("worker", "server", "scheduler"):
        raise ClusterError(f"{name} is {role!r}; 'worker', 'server' or 'scheduler' is due")
    return role


def _place(variables: Variables, root: tuple[str, int] | None) -> tuple[str | None, tuple[str, int] | None]:
    """Return the folder or else the address to meet at: `KVREF_RENDEZVOUS`, or the launcher's `root`."""
    text = variables.get("KVREF_RENDEZVOUS")
    if not text:
        return None, root
    if match := re.fullmatch("([^/:]+):([0-9]+)", text):
        return None, (match[1], _number({"KVREF_RENDEZVOUS's port": match[2]}, "KVREF_RENDEZVOUS's port", 1, _PORT_MAX))
    return text, None


def _common(variables: Variables) -> tuple[str | None, str | None]:
    secret = variables.get("KVREF_SECRET") or None
    if secret is not None and len(secret) < SECRET_MIN_CHARACTERS:
        raise ClusterError(
            f"KVREF_SECRET has {len(secret)} characters; {SECRET_MIN_CHARACTERS} or more random ones are due. "
            "Make one with `kvref secret`."
        )
    return variables.get("KVREF_HOST") or None, secret


def _from_kvref(variables: Variables) -> Job:
    role = _role(variables, "KVREF_ROLE")
    if role == "scheduler":
        raise ClusterError("KVREF_ROLE is 'scheduler', but only a job described by DMLC_* variables has one")
    workers = _number(variables, "KVREF_NUM_WORKERS", 1, PEERS_MAX)
    servers = _number(variables, "KVREF_NUM_SERVERS", 1, PEERS_MAX, default=1)
    rank = _number(variables, "KVREF_RANK", 0, (workers if role == "worker" else servers) - 1)
    _text(variables, "KVREF_RENDEZVOUS")
    keeps_root = (role, rank) == ("server", 0)
    return Job(role, rank, workers, servers, False, *_place(variables, None), keeps_root, *_common(variables))


def _from_dmlc(variables: Variables) -> Job:
    role = _role(variables, "DMLC_ROLE")
    workers = _number(variables, "DMLC_NUM_WORKER", 1, PEERS_MAX)
    servers = _number(variables, "DMLC_NUM_SERVER", 1, PEERS_MAX)
    named = role == "worker" and variables.get("DMLC_WORKER_ID")
    rank = _number(variables, "DMLC_WORKER_ID", 0, workers - 1) if named else None
    root = _text(variables, "DMLC_PS_ROOT_URI"), _number(variables, "DMLC_PS_ROOT_PORT", 1, _PORT_MAX)
    host, secret = _common(variables)
    host = host or variables.get("DMLC_NODE_HOST") or None
    return Job(role, rank, workers, servers, False, None, root, role == "scheduler", host, secret)


def _of_workers_only(variables: Variables, rank_name: str, size_name: str, root: tuple[str, int] | None) -> Job:
    workers = _number(variables, size_name, 1, PEERS_MAX)
    rank = _number(variables, rank_name, 0, workers - 1)
    servers = _number(variables, "KVREF_NUM_SERVERS", 1, workers, default=1)
    return Job("worker", rank, workers, servers, True, *_place(variables, root), rank == 0, *_common(variables))


def _port_for(job_name: str) -> int:
    """Return a port that all processes of a job work out alike, and that another job is unlikely to."""
    return _DERIVED_PORTS[zlib.crc32(job_name.encode(errors="replace")) % len(_DERIVED_PORTS)]


def _from_torchrun(variables: Variables) -> Job:
    one_host = variables.get("LOCAL_WORLD_SIZE") == variables["WORLD_SIZE"]
    host = LOOPBACK if one_host else _text(variables, "MASTER_ADDR")
    # torchrun itself listens on MASTER_PORT, and a second job is often given the port after it.
    port = _port_for(str(_number(variables, "MASTER_PORT", 1, _PORT_MAX)))
    return _of_workers_only(variables, "RANK", "WORLD_SIZE", (host, port))


def first_slurm_host(hosts: str) -> str:
    """Return the first name of a list such as `node[08-11,15],login`."""
    return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", hosts).split(",")[0]


def _from_slurm(variables: Variables) -> Job:
    one_host = variables.get("SLURM_STEP_NUM_NODES") == "1"
    host = LOOPBACK if one_host else first_slurm_host(_text(variables, "SLURM_STEP_NODELIST"))
    port = _port_for(f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}")
    return _of_workers_only(variables, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", (host, port))


def read_job(variables: Variables) -> Job | None:
    """Return the job of the innermost launcher that started this process, or None if none did."""
    if "KVREF_NUM_WORKERS" in variables:
        return _from_kvref(variables)
    if "DMLC_NUM_WORKER" in variables:
        return _from_dmlc(variables)
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return _from_torchrun(variables)
    slurm = variables.get("SLURM_PROCID"), variables.get("SLURM_STEP_NUM_TASKS")
    for rank_name, size_name in _MPI_VARIABLES:
        # srun sets MPI's variables too, and an mpirun inside an allocation inherits Slurm's for its daemons.
        if rank_name in variables and (variables[rank_name], variables.get(size_name)) != slurm:
            return _of_workers_only(variables, rank_name, size_name, None)
    return _from_slurm(variables) if all(slurm) else None
