"""Messages between kvproof and a guest: a JSON header, then the raw bytes of its arrays."""

from __future__ import annotations

import io
import json
import socket
import struct
from operator import itemgetter
from typing import Any

import numpy as np

_LENGTHS = struct.Struct("<IQ")  # of the header, and of all the arrays
_MAX_HEADER_BYTES = 1 << 28
_MAX_ARRAY_BYTES = 1 << 32
_ARRAY = "\0array"
_UNHURRIED = getattr(socket, "MSG_MORE", 0)


class _Absent(KeyError, AttributeError):
    pass


class Record(dict):  # type: ignore[type-arg]  # not subscriptable in Python 3.7
    """A dict whose items can be read as attributes."""

    def __missing__(self, name: str) -> Any:
        raise _Absent(name)

    def __getattr__(self, name: str) -> Any:
        value = self[name]
        setattr(Record, name, property(itemgetter(name)))  # to get here Python builds an error, at ten times the cost
        return value


class _Encoder(json.JSONEncoder):
    def __init__(self) -> None:
        super().__init__(check_circular=False, separators=(",", ":"))
        self._frames: list[bytes] = []

    def default(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot send a {type(value).__name__}")
        plain = value if value.dtype.kind in "fiub" else value.astype(np.float32)  # bfloat16
        self._frames.append(plain.tobytes())
        return {_ARRAY: [plain.dtype.str, plain.shape]}

    def pack(self, message: object) -> list[bytes]:
        """Return a message's bytes. Arrays are copied now, so that later writes to them do not show."""
        try:
            header = self.encode(message).encode()
            return [_LENGTHS.pack(len(header), sum(map(len, self._frames))), header, *self._frames]
        finally:
            self._frames = []


class _Decoder:
    def __init__(self) -> None:
        self._json = json.JSONDecoder(object_hook=self._lower)
        self._body = io.BytesIO()

    def _lower(self, items: dict[str, Any]) -> Any:
        if _ARRAY not in items:
            return Record(items)
        dtype, shape = np.dtype(items[_ARRAY][0]), items[_ARRAY][1]
        size = dtype.itemsize
        for length in shape:
            size *= length
        return np.frombuffer(self._body.read(size), dtype).reshape(shape) if size else np.zeros(shape, dtype)

    def unpack(self, header: bytes, body: bytes) -> Any:
        with io.BytesIO(body) as self._body:
            return self._json.raw_decode(header.decode())[0]


class Channel:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._encoder, self._decoder = _Encoder(), _Decoder()
        self._received = bytearray()
        self._queued: list[bytes] = []

    def queue(self, **message: object) -> None:
        """Hold a message back until the next `send` or `post`."""
        self._queued += self._encoder.pack(message)

    def send(self, **message: object) -> None:
        self._flush(self._encoder.pack(message), 0)

    def post(self, **message: object) -> None:
        """Send with no hurry, which saves waking the peer. It goes within 0.2 s, even if this process dies or hangs."""
        self._flush(self._encoder.pack(message), _UNHURRIED)

    def _flush(self, last: list[bytes], flags: int) -> None:
        queued, self._queued = self._queued, []
        self.connection.sendall(b"".join(queued + last), flags)

    def fill(self) -> None:
        """Read once from the connection. Raises `EOFError` if it is closed."""
        try:
            chunk = self.connection.recv(1 << 18)
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise EOFError
        self._received += chunk

    def take(self) -> Any:
        """Return the next message that has arrived whole, or None. Raises `ValueError` if it is malformed."""
        if len(self._received) < _LENGTHS.size:
            return None
        header_bytes, array_bytes = _LENGTHS.unpack_from(self._received)
        if header_bytes > _MAX_HEADER_BYTES or array_bytes > _MAX_ARRAY_BYTES:
            raise ValueError("an oversized message")
        middle = _LENGTHS.size + header_bytes
        if len(self._received) < middle + array_bytes:
            return None
        with memoryview(self._received) as view:
            header, body = bytes(view[_LENGTHS.size : middle]), bytes(view[middle : middle + array_bytes])
        del self._received[: middle + array_bytes]
        return self._decoder.unpack(header, body)

    def receive(self) -> Any:
        """Wait for the next message."""
        while True:
            message = self.take()
            if message is not None:
                return message
            self.fill()


def dial(address: str, port: int, token: str, **introduction: object) -> Channel:
    """Connect to kvproof. The token goes first and bare, so that nothing from a stranger is ever parsed."""
    connection = socket.create_connection((address, port), timeout=60)
    connection.settimeout(None)
    connection.sendall(token.encode())
    channel = Channel(connection)
    channel.send(event="hello", **introduction)
    return channel
