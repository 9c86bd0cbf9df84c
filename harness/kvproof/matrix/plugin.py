"""The pytest plugin: a `kvproof*.toml` file is collected as one test for each cell.

pytest loads this module in every project where kvproof is installed, so it imports the rest only once a config turns
up. The controller plans and keeps the record (`controller.py`); the process that collects runs the cells (`worker.py`).
Without xdist, one process does both.
"""

import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from kvproof.config.flags import add_flags
from kvproof.matrix import WORKER_INPUT


def _is_config(name: str) -> bool:
    return fnmatch.fnmatchcase(name, "kvproof*.toml")


def pytest_addoption(parser: pytest.Parser) -> None:
    add_flags(parser.getgroup("kvproof", "kvproof*.toml matrices").addoption, prefix="kvproof-")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not _is_config(file_path.name):
        return None
    from kvproof.matrix.worker import MatrixFile

    return MatrixFile.from_parent(parent, path=file_path)


def _configs_to_collect(config: pytest.Config) -> Iterator[Path]:
    """Find the configs that the workers will collect. An xdist controller collects nothing itself."""

    def wanted(path: Path) -> bool:
        return not config.hook.pytest_ignore_collect(collection_path=path, config=config)

    for argument in config.args:
        start = Path(os.path.abspath(config.invocation_params.dir / str(argument).partition("::")[0]))
        if _is_config(start.name) and start.is_file():
            yield start
        for folder, folders, files in os.walk(start):
            folders[:] = sorted(name for name in folders if wanted(Path(folder, name)))
            yield from filter(wanted, (Path(folder, name) for name in sorted(files) if _is_config(name)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("kvproof-controller") and (paths := list(_configs_to_collect(config))):
        from kvproof.matrix.controller import Controller

        controller = Controller.of(config)
        for path in paths:
            controller.plan_file(path)


def pytest_configure(config: pytest.Config) -> None:
    if WORKER_INPUT in getattr(config, "workerinput", ()):
        from kvproof.matrix.worker import Worker

        Worker.of(config)
