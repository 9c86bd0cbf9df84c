"""Every message that crosses between kvproof and a guest, each defined once, as a dataclass that both sides import.

In JSON a message is an object whose `$` names its class. One with an unknown name or field is refused.
"""

from __future__ import annotations

import base64
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, ClassVar

TAG = "$"
_BYTES, _DICT = "bytes", "dict"
_SCALARS = frozenset([str, int, float, bool, type(None)])


class Message:
    """Derive a dataclass from this. Its fields hold JSON's values, bytes, and other messages."""

    namespace: ClassVar[str] = ""  # goes before the class's name in JSON, where names must be unique

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if _KINDS.setdefault(cls.namespace + cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"two messages are named {cls.namespace}{cls.__name__}")


_KINDS: dict[str, type[Message]] = {}


def _escaped(value: object) -> object:
    """Wrap each dict that has the key `$`, so that it is not taken for a message."""
    if isinstance(value, (list, tuple)):
        return value if _SCALARS.issuperset(map(type, value)) else [_escaped(item) for item in value]
    if isinstance(value, dict):
        if isinstance(value, Message):  # an encoder would write it as the dict that it also is
            return lower(value)
        items = {key: _escaped(item) for key, item in value.items()}
        return {TAG: _DICT, "items": list(items.items())} if TAG in items else items
    return value


@lru_cache(maxsize=None)
def _form(kind: type) -> tuple[str, list[str]]:
    """Return a message's name in JSON, and the fields that its constructor takes."""
    assert issubclass(kind, Message) and is_dataclass(kind)
    return kind.namespace + kind.__name__, [each.name for each in fields(kind) if each.init]


def lower(value: object) -> dict[str, object]:
    """The `default` of a JSON encoder."""
    if isinstance(value, Message):
        kind: type = type(value)
        tag, names = _form(kind)
        items: dict[str, object] = {TAG: tag}
        for name in names:
            item = getattr(value, name)
            items[name] = item if type(item) in _SCALARS else _escaped(item)
        return items
    if isinstance(value, bytes):
        return {TAG: _BYTES, "base64": base64.b64encode(value).decode()}
    raise TypeError(f"cannot send a {type(value).__name__}")


def lift(items: dict[str, Any]) -> object:
    """The `object_hook` of a JSON decoder. Raises `ValueError` for a message that is not as it was defined."""
    if TAG not in items:
        return items
    name = items.pop(TAG)
    try:
        if name == _BYTES:
            return base64.b64decode(items["base64"])
        return dict(items["items"]) if name == _DICT else _KINDS[name](**items)
    except (KeyError, TypeError) as error:
        raise ValueError(f"a malformed message {name!r}: {error}") from error
