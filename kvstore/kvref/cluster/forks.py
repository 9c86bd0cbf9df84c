"""A forked child lets go of its parent's connections, so that they end the moment the parent does.

Otherwise a data loader's process would hold a dead worker's connections open, and peers would have to wait for the
liveness deadline. libzmq opens and closes descriptors on a thread of its own, so they are found by their addresses.
"""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Collection

import zmq

Address = tuple[str, int]
_ANY_HOST = "0.0.0.0"

# The addresses at which each ZeroMQ socket of this process listens, and those to which each connects.
listening: weakref.WeakKeyDictionary[zmq.Socket[bytes], set[Address]] = weakref.WeakKeyDictionary()
connecting: weakref.WeakKeyDictionary[zmq.Socket[bytes], Address] = weakref.WeakKeyDictionary()


def _is_among(ask: Callable[[], Address], addresses: Collection[Address]) -> bool:
    try:
        host, port = ask()
    except OSError:
        return False
    return (host, port) in addresses or (_ANY_HOST, port) in addresses


def _is_ours(descriptor: int, local: Collection[Address], remote: Collection[Address]) -> bool:
    found = socket.socket(fileno=descriptor)
    try:
        if (found.family, found.type) != (socket.AF_INET, socket.SOCK_STREAM):
            return False
        return _is_among(found.getsockname, local) or _is_among(found.getpeername, remote)
    finally:
        found.detach()


def _let_go() -> None:
    local = {address for owner, addresses in listening.items() if not owner.closed for address in addresses}
    remote = {address for owner, address in connecting.items() if not owner.closed}
    listening.clear()
    connecting.clear()
    if not (local or remote):
        return
    default_timeout_s = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # with one, looking at a socket would make it non-blocking, in the parent too
    try:
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if _is_ours(descriptor, local, remote):
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)  # libzmq still owns the number
    finally:
        socket.setdefaulttimeout(default_timeout_s)


os.register_at_fork(after_in_child=_let_go)
