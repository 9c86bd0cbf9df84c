"""Accepts the connections of one target's processes, and sorts their messages by world."""

import hmac
import secrets
import selectors
import socket
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from kvproof.guest.channel import Channel
from kvproof.guest.protocol import Message
from kvproof.guest.protocol.control import FORK_SERVER, AboutWorld, Broken, Closed, Contact, Hello
from kvproof.model.errors import CannotTell

_SEND_TIMEOUT_S = 60


@dataclass
class _Line:
    channel: Channel
    token: bytes = b""
    number: int | None = None
    rank: int = 0


class Delivery(NamedTuple):
    """A message, with the rank and the connection that sent it."""

    message: Message
    rank: int = 0
    channel: Channel | None = None


class MessageRouter:
    """Has an inbox for each world, and one for the fork server. A connection that closes gives `Closed`."""

    def __init__(self, address: str) -> None:
        try:
            self._listener = socket.create_server((address, 0), backlog=512)
        except OSError as error:
            raise CannotTell(f"cannot listen on {address}: {error}") from error
        self._token = secrets.token_hex(16)
        self.contact = Contact(address, self._listener.getsockname()[1], self._token)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._inboxes: dict[int, deque[Delivery]] = {FORK_SERVER: deque()}
        self._last_number = FORK_SERVER

    def open_inbox(self) -> int:
        self._last_number += 1
        self._inboxes[self._last_number] = deque()
        return self._last_number

    def close_inbox(self, number: int) -> None:
        """Drop a world's messages and connections."""
        self._inboxes.pop(number, None)
        for key in list(self._selector.get_map().values()):
            if key.data is not None and key.data.number == number:
                self._hang_up(key.data)

    def take(self, number: int, timeout_s: float) -> Delivery | None:
        """Return a world's next message, or None. It may return None before the time is up."""
        inbox = self._inboxes[number]
        if not inbox:
            for key, _ in self._selector.select(timeout_s):
                if key.data is None:
                    self._accept()
                else:
                    self._read(key.data)
        return inbox.popleft() if inbox else None

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data is not None:
                self._hang_up(key.data)
        self._selector.close()
        self._listener.close()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(_SEND_TIMEOUT_S)
        self._selector.register(connection, selectors.EVENT_READ, _Line(Channel(connection)))

    def _hang_up(self, line: _Line) -> None:
        self._selector.unregister(line.channel.connection)
        line.channel.connection.close()

    def _admit(self, line: _Line) -> None:
        chunk = line.channel.connection.recv(len(self._token) - len(line.token))
        line.token += chunk
        whole = len(line.token) == len(self._token)
        if not chunk or (whole and not hmac.compare_digest(line.token, self._token.encode())):
            raise EOFError

    def _deliver(self, line: _Line, message: Message) -> None:
        if isinstance(message, Hello):
            line.number, line.rank = message.number, message.rank
        number = message.number if isinstance(message, AboutWorld) else line.number
        if number in self._inboxes:
            self._inboxes[number].append(Delivery(message, line.rank, line.channel))

    def _read(self, line: _Line) -> None:
        try:
            if len(line.token) < len(self._token):
                self._admit(line)
                return
            line.channel.fill()
            for message in iter(line.channel.take, None):
                self._deliver(line, message)
        except (EOFError, OSError):
            self._hang_up(line)
            self._deliver(line, Closed())
        except ValueError as error:
            self._hang_up(line)
            if line.number is not None:
                self._deliver(line, Broken(line.number, f"one of the target's processes sent {error}"))
