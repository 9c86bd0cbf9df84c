"""From a target as it is written to an interpreter that exists and has described itself."""

import os
import shutil
import sys
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from kvproof.execution import environments
from kvproof.model.cell import Target
from kvproof.model.errors import CannotTell
from kvproof.model.offer import Description


class Axes(Struct, frozen=True, kw_only=True):
    """What a matrix spans. An empty axis is left to the next level: flag, then target, then config, then default."""

    devices: tuple[int, ...] = ()
    workers: tuple[int, ...] = ()
    kvstores: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()

    def over(self, lower: "Axes") -> "Axes":
        return Axes(**{name: getattr(self, name) or getattr(lower, name) for name in self.__struct_fields__})


class Recipe(Struct, frozen=True, kw_only=True):
    """A target as it is written. Its paths may be relative to the config, and its `python` may be empty."""

    target: Target
    python_version: str = ""
    requirements: tuple[str, ...] = ()
    base_requirements: tuple[str, ...] = ()
    axes: Axes = field(default_factory=Axes)

    @property
    def is_built(self) -> bool:
        return bool(self.python_version or self.requirements or self.base_requirements)


class Prepared(Struct, frozen=True):
    target: Target
    description: Description


def is_file_name(name: str) -> bool:
    """Tell the path of a driver or fault from the name of a built-in one."""
    return name.lower().endswith(".py") or "/" in name


def locate(path: str, folder: Path) -> str:
    """Return an absolute path. Links stay, since a virtual environment's Python is one."""
    return os.path.abspath(folder / os.path.expanduser(path))


def is_python_path(python: str, folder: Path) -> bool:
    """Tell the path of an interpreter or a virtual environment from a command on PATH."""
    return "/" in python or (bool(python) and os.path.isfile(folder / python / "bin" / "python"))


def _interpreter(recipe: Recipe, folder: Path) -> str:
    written = recipe.target.python
    if is_python_path(written, folder):
        path = locate(written, folder)
        return os.path.join(path, "bin", "python") if os.path.isdir(path) else path
    if written:
        if found := shutil.which(written):
            return os.path.abspath(found)
        raise CannotTell(f"there is no interpreter {written!r} on PATH")
    if not recipe.is_built:
        return sys.executable

    def located(requirements: tuple[str, ...]) -> list[str]:
        return [locate(item, folder) if item.startswith(".") else item for item in requirements]

    return str(
        environments.build(
            located(recipe.requirements),
            python_version=recipe.python_version or None,
            base_requirements=located(recipe.base_requirements),
        )
    )


def prepare(recipe: Recipe, folder: Path) -> Prepared:
    """Build the target's environment if it has one, and ask it what it offers. Raises `CannotTell` if that fails."""
    from kvproof.execution.host import Host

    driver = recipe.target.driver
    target = replace(
        recipe.target,
        python=_interpreter(recipe, folder),
        driver=locate(driver, folder) if is_file_name(driver) else driver,
    )
    with Host(target) as host:
        return Prepared(target, host.describe())
