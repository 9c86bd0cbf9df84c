"""What a target's interpreter says of itself and of its driver."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvproof.guest.protocol import Message


@dataclass
class Described(Message):
    fields: Any
