"""This process's place in a job. There is one, however many stores it creates and whichever call comes first."""

import contextlib
import dataclasses
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Collection

from kvref.cluster import rendezvous, sockets
from kvref.cluster.job import Job, read_job
from kvref.cluster.link import Link
from kvref.cluster.service import Service
from kvref.errors import ClusterError
from kvref.settings import Settings, chosen_timeout_s

LINK_SETTINGS = ("transport", "liveness_timeout_s")
"""These belong to a worker's connections, which all its stores share."""


class Membership:
    """Lasts from a worker's first join to the end of its process. In between it may leave and come back."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self.job, self.settings = job, settings
        self.process = os.getpid()
        self.link: Link | None = None
        self.store_numbers = itertools.count()
        self._hosted: tuple[Service, threading.Thread] | None = None
        host = rendezvous.own_host(job) if job.servers_in_workers else None
        hosts_server = job.rank is not None and job.rank < job.servers
        service = Service(job, host, settings) if host and hosts_server else None
        try:
            self.roster = rendezvous.meet(job, service.listener.address if service else None, settings)
        except BaseException:
            if service:
                service.close()
            raise
        if service:
            thread = threading.Thread(target=service.run, name="kvref-server", daemon=True)
            thread.start()
            self._hosted = service, thread
        sockets.at_exit(self._depart, sends_arrays=service is not None)

    def connect(self, settings: Settings, named: Collection[str] = ()) -> Link:
        """Give the link. One that is there is made anew if the caller has `named` other settings for it."""
        progress_timeout_s = chosen_timeout_s(settings, "progress_timeout_s", named)
        if (old := self.link) is not None:
            wanted = {name: getattr(settings, name) for name in LINK_SETTINGS if name in named}
            changes = {name: value for name, value in wanted.items() if value != getattr(self.settings, name)}
            if changes and old.open_stores:
                self._warn_of_refusal(changes)
            elif changes:
                self.disconnect(for_good=False)
                settings = dataclasses.replace(self.settings, **changes)
        if self.link is None:
            liveness_s = chosen_timeout_s(settings, "liveness_timeout_s", named)
            self.link, self.settings = Link(self.job, self.roster, settings, chosen_liveness_s=liveness_s), settings
        if progress_timeout_s is not None:
            self.link.away_timeout_s = max(progress_timeout_s, self.link.away_timeout_s or 0)
        return self.link

    def _warn_of_refusal(self, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            warnings.warn(
                f"{name}={value!r} is refused, and {getattr(self.settings, name)!r} stays in force: this worker has an "
                "open distributed store, and all its stores share their connections. Give the setting to the first "
                "store, or close the others before.",
                stacklevel=6,  # the caller of `kvref.create` or `kvref.init`
            )

    def disconnect(self, *, for_good: bool) -> None:
        if (link := self.link) is not None and link.is_open:
            try:
                link.close(for_good=for_good)
            finally:
                self.link = link if link.is_open else None

    def _depart(self) -> None:
        if os.getpid() != self.process:
            return
        with contextlib.suppress(ClusterError):
            self.connect(self.settings)
            self.disconnect(for_good=True)
        if self._hosted is None:
            return
        service, thread = self._hosted
        try:
            if not hasattr(sys, "last_value"):  # after an uncaught exception the job is over, so do not linger
                thread.join()
        finally:
            service.stop()
            thread.join(self.settings.liveness_timeout_s)
            rendezvous.withdraw(self.job)


_lock = threading.RLock()  # a signal handler may call `leave` while `join` waits
_membership: Membership | None = None


def current() -> Membership | None:
    return _membership if _membership is not None and _membership.process == os.getpid() else None


def join(settings: Settings, named: Collection[str] = ()) -> Membership | None:
    """Connect to the job's servers, unless that has been done. Give None if no launcher started this process.

    A process that was started as a server or a scheduler serves instead, and then exits.
    """
    global _membership
    with _lock:
        membership = current()
        if membership is None:
            if (job := read_job(os.environ)) is None:
                return None
            if job.role != "worker":
                serve(settings)
                sys.exit(0)
            membership = _membership = Membership(job, settings)
        membership.connect(settings, named)
        return membership


def leave() -> None:
    with _lock:
        if (membership := current()) is not None:
            membership.disconnect(for_good=False)


def serve(settings: Settings) -> None:
    job = read_job(os.environ)
    if job is None or job.role == "worker":
        raise ClusterError("This process was not started as a server: set KVREF_ROLE or DMLC_ROLE, and the rest.")
    if job.role == "scheduler":
        if failure := rendezvous.Registry(job, settings).run():
            raise failure.as_error()
        return
    service = Service(job, rendezvous.own_host(job), settings)
    try:
        rendezvous.meet(job, service.listener.address, settings)
    except BaseException:
        service.close()
        raise
    try:
        service.run()
    finally:
        rendezvous.withdraw(job)
