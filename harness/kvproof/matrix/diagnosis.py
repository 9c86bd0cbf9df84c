"""What `kvproof doctor` finds out about this machine and a config's targets."""

import importlib.util
import sys
import textwrap
from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple

from kvproof.archive.folder import require_writable
from kvproof.execution.environments import cache_folder
from kvproof.execution.machine import describe_machine
from kvproof.matrix import gpus
from kvproof.matrix.config import Config
from kvproof.matrix.plan import lay_out, refuse_absurd_sizes
from kvproof.matrix.request import Request, settle
from kvproof.matrix.targets import Prepared, Recipe, is_file_name, prepare
from kvproof.model.cell import WorldKey
from kvproof.model.errors import CannotTell, UsageError

_EXTRAS = {
    "notebooks": (("nbval", "ipykernel"), "notebooks"),
    "explore": (("hypothesis",), "kvproof explore"),
    "bfloat16": (("ml_dtypes",), "bfloat16 in kvref"),
    "gpu": (("cupy",), "GPUs in kvref"),
    "mpi": (("mpi4py",), "kvref's mpi store"),
}


class Finding(NamedTuple):
    """A `problem` would make a run end in errors; a `limit` narrows what it can show. A heading has no mark."""

    mark: Literal["", "ok", "limit", "problem"]
    text: str


def _machine(config: Config) -> Iterator[Finding]:
    machine = describe_machine()
    yield Finding("", f"This machine: {machine.platform}, {machine.cpus} cores")
    yield Finding("ok", f"kvproof {machine.kvproof} on Python {machine.python}")
    if machine.gpus:
        yield Finding("ok", f"GPUs: {', '.join(machine.gpus)} (driver {machine.gpu_driver})")
    else:
        yield Finding("limit", "nvidia-smi shows no GPU, so devices are simulated on the CPU")
    for extra, (modules, purpose) in _EXTRAS.items():
        if all(map(importlib.util.find_spec, modules)):
            yield Finding("ok", f"{purpose}: {', '.join(modules)}")
        elif extra != "gpu" or machine.gpus:
            needed = extra == "notebooks" and config.notebooks
            yield Finding("problem" if needed else "limit", f"for {purpose}: pip install 'kvproof[{extra}]'")
    if config.notebooks and (seen := len(gpus.visible(len(machine.gpus)))) < config.require_gpus:
        yield Finding("problem", f"the notebooks would see {seen} GPUs, and the run requires {config.require_gpus}")
    if machine.gpus or any(recipe.is_built for recipe in config.targets):
        try:
            require_writable(cache_folder(), "the cache")
            yield Finding("ok", f"the cache is {cache_folder()}")
        except UsageError as error:
            yield Finding("problem", f"{error}. Name another folder in KVPROOF_CACHE.")


def _remedy(recipe: Recipe) -> str:
    if recipe.is_built:
        return "Check the target's `python_version` and `requirements`, and that pip reaches its index."
    if is_file_name(recipe.target.driver):
        return "Mend the driver, or name an interpreter that has numpy and all that it imports, with --python."
    interpreter = recipe.target.python or sys.executable
    return (
        f"{interpreter} must have numpy and the framework. Name another with --python, or give the target "
        "`requirements` in a config, from which kvproof builds an environment."
    )


def _kvstores(prepared: Prepared) -> Iterator[Finding]:
    """Start a small world of each type, and have it play one cell: to be declared is not yet to work here."""
    from kvproof.checks.catalogue import cells_of
    from kvproof.matrix.runner import Runner

    description = prepared.description
    with Runner(prepared.target, description, seed=0) as runner:
        for kvstore, offer in description.kvstores.items():
            if offer.unavailable:
                yield Finding("limit", f"{kvstore}: {offer.unavailable}")
                continue
            world = WorldKey(prepared.target.name, kvstore, 2, 2 if offer.distributed else 1)
            results = (runner.run(cell)[0] for cell in cells_of(world, offer))
            skipped = "no check applies"
            for result in results:
                if result.verdict != "skip":
                    break
                skipped = result.message
            else:
                yield Finding("limit", f"{kvstore}: {skipped}")
                continue
            if result.verdict == "error":
                yield Finding("problem", f"{kvstore}: {result.message}\n{result.output}".strip())
            else:
                outcome = "passes" if result.verdict == "pass" else f"fails ({result.message})"
                yield Finding(
                    "ok", f"{kvstore}: runs on 2 devices ({result.device_mode}), where {result.check} {outcome}"
                )
            runner.close_worlds()


def _target(recipe: Recipe, config: Config) -> Generator[Finding, None, Prepared | CannotTell]:
    yield Finding("", f"Target {recipe.target.name}" + " (its environment is built on first use)" * recipe.is_built)
    try:
        prepared = prepare(recipe, config.folder)
    except CannotTell as error:
        yield Finding("problem", f"{error}\n{textwrap.fill(_remedy(recipe), 100)}")
        return error
    description = prepared.description
    packages = ", ".join(f"{name} {release}" for name, release in description.packages.items())
    yield Finding("ok", f"{prepared.target.python}: Python {description.python}, {packages}")
    if description.gpus < config.require_gpus:
        yield Finding(
            "problem",
            f"it sees {description.gpus} GPUs, and the run requires {config.require_gpus}. "
            "Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that the framework is a GPU build.",
        )
    yield from _kvstores(prepared)
    return prepared


def diagnose(written: Config, request: Request) -> Iterator[Finding]:
    """Raises `UsageError` for a config that `kvproof run` would refuse."""
    config, prepared, broken = settle(written, request), {}, {}
    refuse_absurd_sizes(config, request)
    yield from _machine(config)
    for recipe in config.targets:
        found = yield from _target(recipe, config)
        if isinstance(found, Prepared):
            prepared[recipe.target.name] = found
        else:
            broken[recipe.target.name] = str(found)
    lay_out(config, request, prepared, broken)
