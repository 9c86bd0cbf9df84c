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


class Gaps:
    """The hooks that found no target, each with the checks that need it, or None if all do."""

    def __init__(self) -> None:
        self.found: list[tuple[str, tuple[str, ...] | None]] = []
        self._report: Callable[[str, tuple[str, ...] | None], None] = lambda *_: None

    def add(self, hook: str, checks: tuple[str, ...] | None) -> None:
        self.found.append((hook, checks))
        self._report(hook, checks)

    def report_to(self, report: Callable[[str, tuple[str, ...] | None], None]) -> None:
        """Pass on those found so far, and each that a later import shows."""
        self._report = report
        for gap in self.found:
            report(*gap)


gaps = Gaps()


def wrap(
    owner: Any, path: str, around: Callable[..., Any], *also: Any, needed_by: tuple[str, ...] | None = None
) -> None:
    """Make `owner.path(...)` call `around(original, ...)`. `also` lists other owners of the same function.

    The hook is required, unless `needed_by` lists the only checks that cannot do without it. That is none of them
    for a public function that a release may lack, since no script can call it then.
    """
    hook = f"{getattr(owner, '__name__', type(owner).__name__)}.{path}"
    *outer, name = path.split(".")
    for part in outer:
        owner = getattr(owner, part, None)
    original = getattr(owner, name, None)
    if original is None:
        if needed_by != ():
            gaps.add(hook, needed_by)
        return

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    takes_no_instance = isinstance(inspect.getattr_static(owner, name, None), (classmethod, staticmethod))
    setattr(owner, name, staticmethod(wrapper) if takes_no_instance and isinstance(owner, type) else wrapper)
    for holder in also:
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


class _PatchingLoader:
    """Stands in for one module's loader, which other modules may share, until that module has run."""

    def __init__(self, loader: Any, done: Callable[[Any], None]) -> None:
        self._loader, self._done = loader, done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        for owner, name in ((module, "__loader__"), (module.__spec__, "loader")):
            if getattr(owner, name, None) is self:
                setattr(owner, name, self._loader)
        self._loader.exec_module(module)
        self._done(module)


class _ImportWatch(importlib.abc.MetaPathFinder):
    """Stays until the module has run: libraries look for a module without importing it, and an import can fail."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch
        self._searching = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: Any) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._patch(sys.modules.get(self._name, module))  # a lazy module puts another in its place


def _after_loading(spec: Any, patch: Callable[[Any], None]) -> None:
    """The loader is running already, so the only sign of its end is that Python clears a flag of the module's spec."""

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and spec.name in sys.modules:
                patch(sys.modules[spec.name])

    spec.__class__ = Watched


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` now if the module is loaded, or else as soon as it is."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _ImportWatch(name, patch))
    elif getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):  # it is what imports torch
        _after_loading(sys.modules[name].__spec__, patch)
    else:
        patch(sys.modules[name])
