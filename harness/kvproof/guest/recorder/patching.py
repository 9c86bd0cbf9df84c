"""Wraps functions of torch and other libraries, before the script can take a reference to them."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any], *also: Any) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. `also` lists other owners of the same function."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    for holder in (owner, *also):
        if getattr(holder, name, None) is original:
            setattr(holder, name, wrapper)


def replace_references(wrappers: list[Any], *, in_classes_of: tuple[str, ...]) -> None:
    """Hand each wrapper to the loaded modules that took its original earlier, as by `from builtins import open`.

    In the modules named by `in_classes_of`, class attributes and the defaults of methods are replaced too.
    """
    by_original = {id(wrapper.__wrapped__): wrapper for wrapper in wrappers}
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or name in sys.builtin_module_names:
            continue
        names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
        names.update({key: by_original[id(value)] for key, value in list(names.items()) if id(value) in by_original})
        for owner in [value for value in names.values() if isinstance(value, type)] if name in in_classes_of else ():
            for key, value in list(vars(owner).items()):
                held = value.__func__ if isinstance(value, staticmethod) else value
                if id(held) in by_original:
                    setattr(owner, key, staticmethod(by_original[id(held)]))
                elif isinstance(held, FunctionType) and held.__defaults__:
                    held.__defaults__ = tuple(by_original.get(id(each), each) for each in held.__defaults__)


def by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call as keywords, for a function that has no `*args`."""
    return {**dict(zip(inspect.signature(function).parameters, args)), **kwargs}


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != self._name:
            return None
        self._name = ""
        spec = importlib.util.find_spec(fullname)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[Any], None], module: Any) -> None:
        original(module)
        self._patch(module)


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` now if the module is loaded, or else as soon as it is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, patch))
