"""What a long run reports of a script's decisions: the values that it reads, and the lines that it runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Routine

LARGE, UNDEFINED, LATE = "large", "undefined", "late"


@dataclass(frozen=True)
class Provocation(Message):
    """What one rank is told in place of values that are its own anyway."""

    kinds: list[str] = field(default_factory=list)  # a LARGE number, an UNDEFINED one, or a clock that is LATE
    readers: list[str] = field(default_factory=list)  # as in `ValueRead`
    after: int = 0  # steps
    rank: int = 0


@dataclass
class ValueRead(Routine):
    """The script's own code takes a number out of a tensor, tests one, or looks at the clock. Only the first few."""

    reader: str  # the function, and the script's lines that led to its call
    form: str  # "number", "test" (of finiteness) or "clock"
    step: int
    value: str = ""  # in hexadecimal; of a tensor with more elements, their sum


@dataclass
class LinesRun(Routine):
    """The lines of its own code that the script has run since the last such event. A return repeats the call's."""

    sites: list[str]
    depths: list[int]  # how many of the script's own calls were under way
