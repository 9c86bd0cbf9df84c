"""Stores that span processes: parameter servers over ZeroMQ, and MPI.

A call on a `ClusterStore` becomes parts (`layout`, `transfers`), then numbered requests (`client`, `sequence`) on a
`link`. A `service` hands them to the `server`, which completes `rounds`. Only `link` and `service` do I/O.
"""

import dataclasses
import os
from collections.abc import Collection

from kvref import settings as all_settings
from kvref.cluster import membership
from kvref.cluster.job import read_job
from kvref.cluster.mpi_store import MpiStore
from kvref.cluster.store import ClusterStore
from kvref.errors import ClusterError
from kvref.settings import Settings
from kvref.store import KVStore

__all__ = ["serve"]


def create(type_name: str, settings: Settings, named: Collection[str] = ()) -> KVStore:
    """Make a store with keys of its own. It blocks until every worker has made its next store too.

    `named` are the settings that the caller has given in code.
    """
    if type_name == "mpi" and (job := read_job(os.environ)) is not None:
        return MpiStore(type_name, settings, job)
    if (member := membership.join(settings, named)) is None:
        how = (
            "under mpirun" if type_name == "mpi" else "as `kvref launch -n 2 SCRIPT`, or under torchrun, mpirun or srun"
        )
        raise ClusterError(
            f"A {type_name!r} store needs a job of workers, and no launcher started this process. Run it {how}."
        )
    in_force = {name: getattr(member.settings, name) for name in membership.LINK_SETTINGS}
    settings = dataclasses.replace(settings, **in_force)
    return ClusterStore(type_name, settings, member.connect(settings), next(member.store_numbers))


def join(settings: Settings | None = None, named: Collection[str] = ()) -> None:
    """Connect to the job that the environment describes, if there is one and that has not been done."""
    membership.join(all_settings.resolve(settings), named)


def leave() -> None:
    """Close this worker's stores and connections. It may join again."""
    membership.leave()


def serve() -> None:
    """Be the server, or the scheduler, that the environment describes. Blocks until the workers have exited."""
    membership.serve(all_settings.resolve())
