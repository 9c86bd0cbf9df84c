"""Optimizers and schedules as plain data: a registered name plus arguments. Nothing is ever pickled."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from kvref import arguments
from kvref.errors import ArgumentError

T = TypeVar("T")
Spec = dict[str, Any]


class Registry(Generic[T]):
    """The dataclasses of one kind that may be built by name, in any letter case."""

    def __init__(self, kind: str, base: type[Any]) -> None:
        self._kind = kind
        self._base = base
        self._classes: dict[str, type[T]] = {}

    def register(self, cls: type[T]) -> None:
        if not (isinstance(cls, type) and issubclass(cls, self._base)):
            raise ArgumentError(f"Only a subclass of {self._base.__name__} can be registered, not {cls!r:.60}.")
        name = cls.__name__.lower()
        # A server or a later run that lacks this registration would use the built-in one, and never know.
        if (held := self._classes.get(name, cls)) is not cls and held.__module__.startswith("kvref."):
            raise ArgumentError(f"{name!r} is a built-in {self._kind}; give the class {cls.__name__} another name.")
        self._classes[name] = cls

    def create(self, name: object, options: Mapping[str, Any]) -> T:
        cls: Any = self._classes[arguments.choice(self._kind, name, self._classes)]
        fields = _arguments_of(cls)
        chosen = arguments.options(f"{name} argument", options, [field.name for field in fields])
        for field in fields:
            if field.name not in chosen and field.default is field.default_factory is dataclasses.MISSING:
                raise ArgumentError(f"{name} needs the argument {field.name}.")
        made: T = cls(**chosen)
        return made

    def to_spec(self, instance: Any) -> Spec:
        cls: Any = type(instance)
        name, fields = cls.__name__.lower(), _arguments_of(cls)
        if self._classes.get(name) is not cls:
            raise ArgumentError(f"The {self._kind} {cls.__name__} cannot be sent or saved: register it.")
        options = {field.name: getattr(instance, field.name) for field in fields}
        return {"name": name, "arguments": options}

    def parts(self, spec: object) -> tuple[object, dict[str, Any]]:
        """Give a spec's name and a copy of its arguments."""
        if not isinstance(spec, Mapping) or not isinstance(spec.get("arguments"), Mapping):
            raise ArgumentError(f"A spec of a {self._kind} holds a name and arguments, and {spec!r:.60} does not.")
        return spec.get("name"), dict(spec["arguments"])


def _arguments_of(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init]


def refuse_own_init(cls: type) -> None:
    """Copies are built from the fields alone, so they would lose whatever else a constructor was given."""
    if "__init__" in vars(cls) and "__dataclass_fields__" not in vars(cls):  # `slots=True` makes the class anew
        raise ArgumentError(
            f"{cls.__name__} cannot have an __init__ of its own. "
            "Make it a dataclasses.dataclass(frozen=True), with a field for each argument."
        )


def settle(instance: object, name: str, check: Callable[..., object], **limits: float) -> None:
    """Check a field of a frozen dataclass, and leave a plain Python value in it."""
    object.__setattr__(instance, name, check(name, getattr(instance, name), **limits))
