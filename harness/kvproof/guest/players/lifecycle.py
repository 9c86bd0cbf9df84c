"""Plays a lifecycle scenario: after each call it uses the job, and counts what the process holds."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from functools import partial
from typing import cast

from kvproof.guest.players.optional import FullDriver
from kvproof.guest.players.session import Session
from kvproof.guest.protocol.observations import COMMUNICATORS_BEFORE, PROBE, RESOURCES
from kvproof.guest.protocol.scenarios import LifecycleScenario


def _sockets() -> int:
    """Count this process's sockets, less the one that CUDA opens with its first context."""
    found = 0
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                with socket.socket(fileno=os.dup(int(descriptor))) as each:
                    found += each.type != socket.SOCK_SEQPACKET
    return found


def play(session: Session, scenario: LifecycleScenario) -> None:
    driver = cast(FullDriver, session.driver)
    with contextlib.suppress(Exception):  # a driver need not be able to count them before it has joined
        session.observe(COMMUNICATORS_BEFORE, int(driver.communicators(session.world)))
    before = _sockets()
    for session.operation, name in enumerate(scenario.calls):
        session.meet()
        if name == "leave":
            driver.leave(session.world)
            continue
        session.attempt(partial(session.kvstore.entry_points[name], session.world), sound_data=True)
        session.progress()
        session.observe(PROBE, float(driver.probe(session.world)))
        session.meet()
        held = {"sockets": _sockets() - before}
        if hasattr(driver, "communicators"):
            held["communicators"] = int(driver.communicators(session.world))
        session.observe(RESOURCES, held)
