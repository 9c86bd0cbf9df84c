"""Scenarios as their files hold them: operations are tagged, defaults are left out, and unknown fields are refused.

A guest shares the scenario's classes, so they are dataclasses. msgspec does all three only for a `Struct`, so a file is
read through Structs that are derived from them.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from types import UnionType
from typing import ClassVar, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import msgspec

from kvproof.guest.protocol.operations import Data, Within
from kvproof.model.storage import to_json

T = TypeVar("T")


class _Parsed(msgspec.Struct):
    origin: ClassVar[type]


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _stored_type(hint: object) -> object:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, Within):
        return msgspec.Meta(ge=hint.low, le=hint.high)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return schema_of(hint)
    if origin is Sequence:
        origin, arguments = tuple, (*arguments, ...)
    if origin is UnionType:
        origin = Union
    return hint if origin is None else operator.getitem(origin, tuple(map(_stored_type, arguments)))


@functools.cache
def schema_of(kind: type) -> type[msgspec.Struct]:
    """Return the Struct that parses a dataclass. `rebuilt` turns it into one."""
    hints = get_type_hints(kind, include_extras=True)
    fields: list[tuple[str, object] | tuple[str, object, object]] = []
    tag_field = None
    for field in dataclasses.fields(kind):
        if not field.init:
            tag_field = field.name
        elif (default := _default(field)) is dataclasses.MISSING:
            fields.append((field.name, _stored_type(hints[field.name])))
        else:
            fields.append((field.name, _stored_type(hints[field.name]), default))
    # Running a class's own checks while parsing makes their errors name the place in the file.
    checks = {"__post_init__": _rebuilt} if hasattr(kind, "__post_init__") else {}
    return msgspec.defstruct(
        kind.__name__,
        fields,
        bases=(_Parsed,),
        namespace={"origin": kind, **checks},
        kw_only=True,
        tag_field=tag_field,
        tag=getattr(kind, tag_field) if tag_field else None,
        forbid_unknown_fields=issubclass(kind, Data),
    )


def _rebuilt(value: object) -> object:
    if isinstance(value, _Parsed):
        return value.origin(**{name: _rebuilt(getattr(value, name)) for name in value.__struct_fields__})
    return tuple(map(_rebuilt, value)) if isinstance(value, tuple) else value


def rebuilt(parsed: msgspec.Struct, kind: type[T]) -> T:
    value = _rebuilt(parsed)
    assert isinstance(value, kind)
    return value


def parse_scenarios(text: str | bytes, kind: type[T]) -> T:
    """Read a `ScenarioFile` or a part of one. Raises `msgspec.DecodeError`."""
    return rebuilt(msgspec.json.decode(text, type=schema_of(cast(type, kind))), kind)


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, type) or not dataclasses.is_dataclass(value):
        return value
    items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: _plain(item) for field, item in items if not isinstance(value, Data) or item != _default(field)}


def scenarios_to_json(value: object, *, indent: int | None = None) -> str:
    """Write a `ScenarioFile` or a part of one."""
    return to_json(_plain(value), indent=indent)
