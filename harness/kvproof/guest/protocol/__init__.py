"""Every message that crosses between kvproof and a guest, each defined once, as a dataclass that both sides import.

In JSON a message is an object whose `$` names its class. One with an unknown name or field is refused.
"""

from __future__ import annotations

import base64
from typing import Any

TAG = "$"
_BYTES = "bytes"


class Message:
    """Derive a dataclass from this. Its fields hold JSON's values, bytes, and other messages."""

    def __init_subclass__(cls) -> None:
        if _KINDS.setdefault(cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"two messages are named {cls.__name__}")


_KINDS: dict[str, type[Message]] = {}


def lower(value: object) -> dict[str, object]:
    """The `default` of a JSON encoder."""
    if isinstance(value, Message):
        return {TAG: type(value).__name__, **vars(value)}
    if isinstance(value, bytes):
        return {TAG: _BYTES, "base64": base64.b64encode(value).decode()}
    raise TypeError(f"cannot send a {type(value).__name__}")


def lift(items: dict[str, Any]) -> object:
    """The `object_hook` of a JSON decoder. Raises `ValueError` for a message that is not as it was defined."""
    if TAG not in items:
        return items
    name = items.pop(TAG)
    try:
        return base64.b64decode(items["base64"]) if name == _BYTES else _KINDS[name](**items)
    except (KeyError, TypeError) as error:
        raise ValueError(f"a malformed message {name!r}: {error}") from error
