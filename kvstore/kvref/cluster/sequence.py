"""Exactly-once delivery between one worker and one server, over a network that may lose, repeat or reorder.

The worker numbers its requests and keeps each until it is answered. The server acts on them in that order, and keeps
each answer until the worker has seen it. Neither side holds more than `WINDOW` messages.
"""

from collections.abc import Collection
from typing import Generic, TypeVar

WINDOW = 4

Asked = TypeVar("Asked")
Answered = TypeVar("Answered")


class Outbox(Generic[Asked]):
    """The worker's side: the requests that have no answer yet."""

    def __init__(self) -> None:
        self.next_sequence = 0
        self.pending: dict[int, Asked] = {}

    def oldest(self) -> int:
        """Return the number below which every request has been answered."""
        return next(iter(self.pending), self.next_sequence)

    def has_room(self) -> bool:
        return self.next_sequence < self.oldest() + WINDOW

    def add(self, request: Asked) -> None:
        assert self.has_room()
        self.pending[self.next_sequence] = request
        self.next_sequence += 1

    def settle(self, sequence: int) -> Asked | None:
        """Return the request that an answer belongs to, or None if that answer has come before."""
        return self.pending.pop(sequence, None)

    def lost(self, *, asked_below: int, held: Collection[int]) -> list[Asked]:
        """Return the requests to send again: those sent before a probe that the server says it is not holding."""
        return [request for number, request in self.pending.items() if number < asked_below and number not in held]


class Inbox(Generic[Asked, Answered]):
    """The server's side: requests that came early, and answers that may have to be repeated."""

    def __init__(self) -> None:
        self.next_sequence = 0
        self.answers: dict[int, Answered] = {}
        self._early: dict[int, Asked] = {}
        self._seen_below = 0

    def is_repeat(self, sequence: int) -> bool:
        return sequence < self.next_sequence

    def is_in_window(self, sequence: int, *, seen_below: int) -> bool:
        return seen_below <= self.next_sequence and sequence < seen_below + WINDOW

    def admit(self, sequence: int, request: Asked, *, seen_below: int) -> list[Asked]:
        """Take a new request, and return those whose turn has now come. Answers below `seen_below` are forgotten."""
        while self._seen_below < seen_below:
            self.answers.pop(self._seen_below, None)
            self._seen_below += 1
        if sequence > self.next_sequence:
            self._early[sequence] = request
            return []
        due = [request]
        self.next_sequence = max(self.next_sequence, sequence + 1)
        while self.next_sequence in self._early:
            due.append(self._early.pop(self.next_sequence))
            self.next_sequence += 1
        return due

    def held(self) -> list[int]:
        """Return the numbers of the requests that were acted on and wait for other workers."""
        return [number for number in range(self._seen_below, self.next_sequence) if number not in self.answers]
