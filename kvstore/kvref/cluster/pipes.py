"""The fast path for short messages between a worker and a server on one host: a pipe in each direction.

Through ZeroMQ a message wakes three threads, and through a pipe one. The sockets stay, for heartbeats and for whatever
is too long or finds the pipe full. So messages may overtake each other, which sequence numbers repair.
"""

import os
import select
import struct

from kvref.cluster.wire import Offer

_LENGTH = struct.Struct("=H")
_HEADER_MAX_BYTES = select.PIPE_BUF - _LENGTH.size  # so much is written whole or not at all
_READ_BYTES = 2**16


def _open(process: int, descriptor: int) -> int:
    """Open both ends as one descriptor, which never sees SIGPIPE or an end of file."""
    return os.open(f"/proc/{process}/fd/{descriptor}", os.O_RDWR | os.O_NONBLOCK)


class Pipes:
    """One side's pair. Neither method blocks."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._partial = b""

    def fileno(self) -> int:
        return self._incoming

    def send(self, header: bytes) -> bool:
        """Return False if the message must go another way."""
        if len(header) > _HEADER_MAX_BYTES:
            return False
        try:
            os.write(self._outgoing, _LENGTH.pack(len(header)) + header)
        except BlockingIOError:
            return False
        return True

    def receive(self) -> list[bytes]:
        """Give the messages that have arrived."""
        try:
            data = self._partial + os.read(self._incoming, _READ_BYTES)
        except BlockingIOError:
            return []
        headers, start = [], 0
        while (body := start + _LENGTH.size) <= len(data):
            if (end := body + _LENGTH.unpack_from(data, start)[0]) > len(data):
                break
            headers.append(data[body:end])
            start = end
        self._partial = data[start:]
        return headers

    def offers(self) -> tuple[Offer, Offer]:
        """Describe the pair as the other side will use it."""
        reads, writes = (
            Offer(os.getpid(), one, os.readlink(f"/proc/self/fd/{one}").encode())
            for one in (self._outgoing, self._incoming)
        )
        return reads, writes

    def close(self) -> None:
        os.close(self._incoming)
        os.close(self._outgoing)


def _pair(places: list[tuple[int, int]]) -> Pipes:
    incoming = _open(*places[0])
    try:
        return Pipes(incoming, _open(*places[1]))
    except OSError:
        os.close(incoming)
        raise


def create() -> Pipes | None:
    """Make a worker's pipes, on the server, if this system can."""
    ends: list[int] = []
    try:
        ends += os.pipe()
        ends += os.pipe()
        return _pair([(os.getpid(), end) for end in ends[::2]])
    except OSError:
        return None
    finally:
        for end in ends:
            os.close(end)


def attach(offers: tuple[Offer, Offer]) -> Pipes | None:
    """Open a server's pipes, on a worker that has mapped its memory and so is known to be on its host."""
    try:
        for offer in offers:
            name = os.readlink(f"/proc/{offer.process}/fd/{offer.descriptor}")
            if not name.startswith("pipe:") or name.encode() != offer.token:
                return None
        return _pair([(offer.process, offer.descriptor) for offer in offers])
    except OSError:
        return None
