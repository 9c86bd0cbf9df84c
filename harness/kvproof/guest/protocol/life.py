"""What kvproof asks of a long run, in which a script gets to its saves and evaluations, and what the run reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message


@dataclass(frozen=True)
class Life(Message):
    lengths: list[int] = field(default_factory=list)  # a loader of such a length says that it has `epoch_batches`
