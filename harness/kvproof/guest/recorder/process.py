"""Runs the script in one role, with the recorder around it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import linecache
import os
import platform
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch

from kvproof.guest.protocol.script import Beat, Ending, Gap, Occurrence, Plan, Started

from . import cards, changes, flex_attention, limits, no_cards, source_lines
from .census import Census
from .children import Children
from .forward import Forward
from .groups import Groups
from .launchers import Launchers
from .loaders import Loaders
from .observer import Observer
from .operators import Operators
from .patching import gaps, wrap
from .schedules import Schedules
from .steps import Steps
from .tensors import seed, signs

_HEARTBEAT_S = 0.5
_LIBRARIES = ("torch", "accelerate", "transformers", "lightning", "pytorch_lightning")
_COMMUNICATING = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/")

signs(1)  # made before the fork, and so shared


def _position(frames: list[tuple[str, int, str]]) -> dict[str, Any]:
    """Describe a stack by the user's lines and the innermost library line, outermost first."""
    listed = [(file, line, name) for file, line, name in frames if not file.startswith((source_lines.RECORDER, "<"))]
    shown = [frame for frame in listed[:-1] if source_lines.is_users(frame[0])] + listed[-1:]
    return {
        "stack": [f"{source_lines.short(file)}:{line} in {name}" for file, line, name in shown],
        "site": next(
            (f"{source_lines.short(file)}:{line}" for file, line, _ in shown[::-1] if source_lines.is_users(file)), ""
        ),
        "communicating": _is_communicating(frames),
    }


def _is_communicating(frames: list[tuple[str, int, str]]) -> bool:
    """Say whether the innermost code is a collective, or waits for one that was started earlier."""
    for file, line, _ in reversed(frames):
        if source_lines.is_users(file):
            return any(word in linecache.getline(file, line) for word in (".wait(", ".synchronize("))
        if any(part in file for part in _COMMUNICATING):
            return True
    return False


def _beat(observer: Observer, main: int) -> None:
    while True:
        time.sleep(_HEARTBEAT_S)
        walked = traceback.walk_stack(sys._current_frames()[main])
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked][::-1]
        beat = Beat(
            **_position(frames),
            waiting=observer.channel.waiting,
            cpu_s=time.process_time() - time.thread_time(),  # gloo moves the data on threads of its own
            operations=observer.operations,
        )
        observer.channel.send(beat)


def _set_variables(plan: Plan) -> None:
    """Give the process what its launcher would, and a place of its own for MLflow's files."""
    runs = os.path.join(plan.folder, "mlruns-" + ("ranks" if plan.role == "rank" else plan.name))
    os.environ.update(plan.variables, MLFLOW_TRACKING_URI=f"file://{runs}")
    if plan.cards:  # accelerate refuses some cards without these, which its own launcher sets
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    else:
        os.environ["ACCELERATE_USE_CPU"] = "true"


def _placed(plan: Plan) -> Any:
    """Return the context in which the script must run."""
    if plan.cards:
        return cards.on_a_card(plan.cards, position=plan.position, rank=plan.rank, world=plan.world)
    return no_cards.on_the_cpu(rank=plan.rank, world=plan.world) if plan.cpu else contextlib.nullcontext()


def _execute(plan: Plan) -> None:
    sys.argv = [plan.script, *plan.arguments]
    sys.path.insert(0, os.getcwd() if plan.module else os.path.dirname(os.path.realpath(plan.script)))
    if not plan.module:
        source_lines.own_folders.append(plan.script)
        runpy.run_path(plan.script, run_name="__main__")
        return
    top = importlib.util.find_spec(plan.module.partition(".")[0])
    source_lines.own_folders.extend([*(top.submodule_search_locations or [top.origin or ""])] if top else [])
    runpy.run_module(plan.module, run_name="__main__", alter_sys=True)


def _report_gap(observer: Observer, hook: str, checks: tuple[str, ...] | None) -> None:
    observer.channel.send(Gap(hook, None if checks is None else list(checks)))
    if checks is None:
        observer.channel.end(Ending("unwatched"), status=1)


def _finish(observer: Observer, loaders: Loaders, children: Children) -> NoReturn:
    children.wait()
    loaders.list_epochs()
    observer.channel.end(Ending("returned"))


def _exit_at_once(finish: Callable[[], NoReturn], own: int, original: Callable[[int], NoReturn], status: int) -> None:
    """Stands in for `os._exit`, which would take all that is not yet reported with it."""
    if status or os.getpid() != own:
        original(status)
    finish()


def run(request: Plan, census: Census) -> None:
    """Never returns: kvproof ends the process once it has heard all."""
    plan = replace(request, cards=() if request.cpu else census.cards)
    _set_variables(plan)
    sys.dont_write_bytecode = True
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Forked processes share their generators' state. Unseeded ranks differ in real life, and so they must here.
    seed(plan.seed * 1009 + (plan.replayed[0] if plan.replayed else plan.rank))
    observer = Observer(plan)
    changes.report_to(observer.channel.send)
    loaders = Loaders(observer)
    Steps(observer, loaders)
    Schedules(observer, loaders)
    Groups(observer)
    launchers, children = Launchers(observer), Children(observer)
    finish = functools.partial(_finish, observer, loaders, children)
    wrap(os, "_exit", functools.partial(_exit_at_once, finish, os.getpid()))
    # Compiling is switched off, and choosing the default backend would still import it for seconds.
    wrap(torch, "compile", lambda original, model=None, **_: original(model, backend="eager"))
    flex_attention.unfuse(observer.tape, any_device=plan.cpu)
    threading.Thread(target=_beat, args=(observer, threading.get_ident()), daemon=True).start()
    packages = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    observer.channel.send(Started(platform.python_version(), packages))
    if census.problem and not plan.cpu:
        observer.channel.send(Occurrence("cards-unusable", detail=census.problem))
    try:
        with _placed(plan), Forward(observer), Operators(observer):
            gaps.report_to(functools.partial(_report_gap, observer))
            try:
                _execute(plan)
                launchers.release()
            except SystemExit as stop:
                if stop.code not in (None, 0):
                    raise
            finish()
    except BaseException as error:
        if observer.channel.in_child and isinstance(error, SystemExit) and isinstance(error.code, int):
            observer.channel.end(Ending("returned"), status=error.code)
        frames = [
            (frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)
        ]
        _print_without_recorder(error)
        problem = traceback.format_exception_only(type(error), error)[-1].strip()
        limit = limits.explain(error, on_a_card=bool(plan.cards))
        observer.channel.end(Ending("crashed", problem, limit, **_position(frames)), status=1)


def _print_without_recorder(error: BaseException) -> None:
    report = traceback.TracebackException.from_exception(error)
    if not os.environ.get("KVPROOF_TRACE"):
        report.stack[:] = [
            frame for frame in report.stack if not frame.filename.startswith((source_lines.RECORDER, "<frozen"))
        ]
    print("".join(report.format()), file=sys.__stderr__)
