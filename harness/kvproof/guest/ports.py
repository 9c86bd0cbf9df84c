"""Finds TCP ports for a world, and keeps them from other worlds until its processes have bound them."""

from __future__ import annotations

import random
import socket

# Below the ranges from which systems hand out ports, so that no outgoing connection takes one in the meantime.
_CANDIDATES = range(10_000, 32_000)


class Claim:
    """Holds the UDP port of each number, which every other claim respects and no TCP server minds."""

    def __init__(self, count: int) -> None:
        self.ports: list[int] = []
        self._holds: list[socket.socket] = []
        for port in random.SystemRandom().sample(_CANDIDATES, count + 200):
            if len(self.ports) < count:
                self._try(port)
        if len(self.ports) < count:
            self.release()
            raise OSError(f"cannot find {count} free ports on 127.0.0.1")

    def _try(self, port: int) -> None:
        hold = socket.socket(type=socket.SOCK_DGRAM)
        try:
            hold.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            hold.close()
        else:
            self.ports.append(port)
            self._holds.append(hold)

    def release(self) -> None:
        for hold in self._holds:
            hold.close()
