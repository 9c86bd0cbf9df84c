"""The one definition of every setting, shared by single-device and distributed use."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kvref import arguments
from kvref.errors import ArgumentError

MEGABYTE = 2**20
_MXNET_VARIABLES = {
    "update_on_kvstore": "MXNET_UPDATE_ON_KVSTORE",
    "big_array_bound": "MXNET_KVSTORE_BIGARRAY_BOUND",
    "reduction_threads": "MXNET_KVSTORE_REDUCTION_NTHREADS",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Numbers are above zero. The variable `KVREF_<NAME>` sets a field that the caller leaves unset."""

    workspace_limit_mb: float = 512
    """The most scratch memory that one store holds at a time."""
    fuse_size_mb: float = 4
    """Small keys travel together, in groups of up to this size."""
    reduction_threads: int = 4
    """The most threads that share a large sum on the CPU."""
    big_array_bound: int = 1_000_000
    """A key of at least this many elements is split among the servers."""
    update_on_kvstore: bool = True
    """Where a Trainer updates when the caller has not chosen and both places would work."""
    transport: str = "auto"
    """`auto` passes arrays through shared memory where a worker and a server share a host; `tcp` never does."""
    liveness_timeout_s: float = 10
    """A peer whose process has been silent this long is lost. A busy peer is not silent."""
    progress_timeout_s: float = 1800
    """The longest that a call waits for peers that are alive."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                arguments.flag(field.name, value)
            elif field.type is int:
                arguments.integer(field.name, value, least=1)
            elif field.type is float:
                arguments.positive(field.name, value, below=1e12)
        object.__setattr__(self, "transport", arguments.choice("transport", self.transport, ("auto", "tcp")))


_NAMES = [field.name for field in dataclasses.fields(Settings)]


def resolve(given: Settings | Mapping[str, Any] | None = None) -> Settings:
    """Settle the effective settings: a `Settings` as it is; else the given fields, the environment, the defaults."""
    if isinstance(given, Settings):
        return given
    if not isinstance(given, Mapping | None):
        raise ArgumentError(f"settings must be a kvref.Settings or a dict, not {type(given).__name__}.")
    return Settings(**_from_environment() | arguments.options("setting", given or {}, _NAMES))


def named(given: Settings | Mapping[str, Any] | None) -> set[str]:
    """Give the settings that a caller has set in code. Of a `Settings`, those are the ones not at their defaults."""
    if isinstance(given, Settings):
        return {name for name in _NAMES if getattr(given, name) != getattr(Settings, name)}
    return set(arguments.options("setting", given or {}, _NAMES))


def chosen_timeout_s(settings: Settings, name: str, named: Collection[str] = ()) -> float | None:
    """Give a deadline that this process has set, in code or by its variable, and None for one left at its default."""
    value: float = getattr(settings, name)
    is_default = value == getattr(Settings, name) and not os.environ.get(f"KVREF_{name.upper()}", "").strip()
    return None if is_default and name not in named else float(value)


def _parse_flag(text: str) -> bool:
    return {"0": False, "false": False, "1": True, "true": True}[text.lower()]


def _from_environment() -> dict[str, Any]:
    parsers: dict[object, Callable[[str], object]] = {bool: _parse_flag, int: int, float: float}
    found: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        for variable in (_MXNET_VARIABLES.get(field.name), f"KVREF_{field.name.upper()}"):
            if variable and (text := os.environ.get(variable, "").strip()):
                try:
                    found[field.name] = parsers.get(field.type, str)(text)
                    Settings(**{field.name: found[field.name]})
                except (KeyError, ValueError):
                    raise ArgumentError(f"{variable}={text!r} is not a value such as {field.default!r}.") from None
    return found
