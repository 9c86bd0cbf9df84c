"""Puts the recorder around the script: in a process that kvproof forks, and in each new interpreter below that."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import runpy
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from kvproof.guest.protocol.script import Ending, Gap, Imported, Occurrence, Plan, note_file

from . import (
    cards,
    changes,
    descendants,
    flex_attention,
    inheritance,
    libraries,
    life,
    lightning_setup,
    no_cards,
    old_checkpoints,
    preload,
    sharding_plugins,
    source_lines,
)
from .channel import Channel, exit_now
from .children import Children
from .deepspeed_engines import DeepSpeedEngines
from .endings import Endings
from .forward import Forward
from .fsdp_units import FsdpUnits
from .groups import Groups
from .heartbeat import Heartbeat
from .inventory import Inventory
from .kept_state import KeptState
from .loaders import Loaders
from .membership import Membership, is_helper
from .nudges import Nudges
from .observer import Observer
from .operators import Operators
from .outbound import Outbound
from .patching import gaps
from .schedules import Schedules
from .steps import Steps
from .tensors import seed, signs

_FIRST_UNRANKED = 100  # the number of a new interpreter whose launcher gives it no rank

signs(1)  # made before the fork, and so shared


class _Recorder:
    """Lasts as long as its process."""

    def __init__(self, plan: Plan, number: int) -> None:
        """`number` tells this process from the others of its job, until it has a rank."""
        self._number = number
        # Forked processes share their generators' state. Unseeded ranks differ in real life, and so they must here.
        seed(plan.seed * 1009 + (plan.replayed[0] if plan.replayed else number))
        self._observer = observer = Observer(plan)
        changes.report_to(observer.channel.tell)
        self._loaders = loaders = Loaders(observer)
        Steps(observer, loaders)
        Schedules(observer, loaders)
        KeptState(observer)
        Inventory(observer)
        Nudges(observer)
        FsdpUnits(observer)
        DeepSpeedEngines(observer)
        self.membership = Membership(observer, self._on_joining)
        Groups(observer, self.membership)
        self._children = Children(observer)
        self.endings = Endings(observer, self._wind_up)
        Outbound(observer, self.endings)
        self.heartbeat = Heartbeat(observer.channel, lambda: observer.operations)
        if plan.role == "baseline":
            old_checkpoints.watch(observer)
            if plan.launch == "ranks":
                observer.before_update.append(functools.partial(self._report_imports, preload.watch_imports()))
        libraries.adapt(plan)
        lightning_setup.adapt(plan)
        if not plan.cards:
            sharding_plugins.allow_on_the_cpu()
        flex_attention.unfuse(observer.tape, any_device=plan.cpu)
        self._modes = contextlib.ExitStack()
        shown = max(plan.world, plan.shown_cards)
        if plan.cards:
            self._modes.enter_context(cards.on_a_card(plan, self._rank, shown))
        elif plan.cpu:
            self._modes.enter_context(no_cards.on_the_cpu(self._rank, shown, and_libraries=plan.cards_for_libraries))
        forward, operators = Forward(observer), Operators(observer)
        # These would slow a launcher or a helper down, so only a rank enters them.
        self._idle_modes: list[contextlib.AbstractContextManager[object]] = [forward, operators]
        if plan.role == "life":
            self._idle_modes = []
            self.endings.before_any_end = life.follow(observer, operators, loaders).wind_up

    def _rank(self) -> int:
        return self._number if self._observer.channel.in_child else self._observer.plan.rank

    def _on_joining(self) -> None:
        plan, channel = self._observer.plan, self._observer.channel
        while self._idle_modes:
            self._modes.enter_context(self._idle_modes.pop(0))
        cards.choose_again()
        self.heartbeat.start()
        channel.send(libraries.releases())
        if plan.cards_problem:
            channel.send(Occurrence("cards-unusable", detail=plan.cards_problem))
        gaps.report_to(self._report_gap)

    def _report_gap(self, hook: str, checks: tuple[str, ...] | None) -> None:
        self._observer.channel.send(Gap(hook, None if checks is None else list(checks)))
        if checks is None:
            self._observer.channel.end(Ending("unwatched"), status=1)

    def _report_imports(self, imported: Callable[[], list[str]], _: object) -> None:
        if not self._observer.tape.window:
            self._observer.channel.send(Imported(imported()))

    def _wind_up(self) -> None:
        self._children.wait()
        self._loaders.list_epochs()


_recorders: list[_Recorder] = []  # keeps that of a new interpreter alive


def _set_up(plan: Plan, number: int) -> _Recorder:
    try:
        return _Recorder(plan, number)
    except Exception as error:
        traceback.print_exc()
        Channel(plan).halt(Ending("crashed", f"it could not be set up: {error!r}", own_fault=True))


def _write_by_lines() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _find_own_code(plan: Plan) -> None:
    if plan.module:
        top = importlib.util.find_spec(plan.module.partition(".")[0])
        source_lines.own_folders.extend([*(top.submodule_search_locations or [top.origin or ""])] if top else [])
    elif plan.script:
        source_lines.own_folders.append(plan.script)


def _execute(plan: Plan) -> None:
    sys.argv = [plan.script, *plan.arguments]
    sys.path.insert(0, os.getcwd() if plan.module else os.path.dirname(os.path.realpath(plan.script)))
    _find_own_code(plan)
    if plan.module:
        runpy.run_module(plan.module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(plan.script, run_name="__main__")


def _run_command(plan: Plan) -> NoReturn:
    channel = Channel(plan)
    descendants.adopt_orphans()
    Heartbeat(channel, lambda: 0).start(watch_descendants=True)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    status = subprocess.call(plan.command, shell=True)
    channel.halt(Ending("crashed", f"the command exited with status {status}") if status else Ending("returned"))


def run(plan: Plan) -> None:
    """Be the first process of a job, or one of its ranks. kvproof ends the process once it has heard all."""
    libraries.set_variables(plan)
    inheritance.hand_down(plan)
    _write_by_lines()
    if plan.launch == "command":
        _run_command(plan)
    recorder = _set_up(plan, plan.rank)
    if plan.launch == "ranks":
        recorder.membership.become(plan.rank)
    else:
        recorder.heartbeat.start(watch_descendants=True)
    try:
        recorder.endings.run(functools.partial(_execute, plan))
    except SystemExit as stop:  # in a child that the script forked, whose parent may wait for this status
        if isinstance(stop.code, int):
            exit_now(stop.code)
        raise


def _draw_number(plan: Plan) -> int:
    given = os.environ.get("RANK", "")
    for number in itertools.count(int(given) if given.isdigit() and not is_helper() else _FIRST_UNRANKED):
        with contextlib.suppress(FileExistsError):
            os.mkdir(note_file(plan, number, "drawn"))
            break
    return number


def attach(plan: Plan) -> None:
    """Call this in a new interpreter, as soon as it has imported torch."""
    preload.import_dynamo()
    _find_own_code(plan)
    if not is_helper():
        _write_by_lines()
    _recorders.append(_set_up(plan, _draw_number(plan)))
    _recorders[0].endings.watch_interpreter()
