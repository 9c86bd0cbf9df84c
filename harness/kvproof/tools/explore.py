"""Searches a target for failures with generated scenarios, and shrinks those that it finds."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from msgspec.structs import replace

from kvproof.checks.check import CheckContext
from kvproof.checks.generation import kinds_of, plays
from kvproof.config.known import apply_known
from kvproof.execution.scratch import scratch_folder
from kvproof.guest.recipes import mix
from kvproof.matrix.runner import Runner
from kvproof.model.cell import Cell, WorldKey
from kvproof.model.errors import UsageError
from kvproof.model.passing import Pass, conclude
from kvproof.model.record import Result
from kvproof.model.scenario import Play, ScenarioFile, scenario_file_of
from kvproof.model.scenario_json import scenarios_to_json
from kvproof.tools.single_target import SingleTarget

_SIZES = {"devices": (1, 2, 3, 4), "workers": (2,)}  # where neither the flags nor the config say
_BATCH = 25  # scenarios of one kind on one kvstore, before the next has its turn
_SETTINGS = hypothesis.settings(
    max_examples=_BATCH,
    database=None,
    deadline=None,
    derandomize=False,
    phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    suppress_health_check=list(hypothesis.HealthCheck),
    report_multiple_bugs=False,
    verbosity=hypothesis.Verbosity.quiet,
    print_blob=False,
)


@dataclass(frozen=True)
class Found:
    result: Result
    file: ScenarioFile


@dataclass
class Exploration:
    tallies: dict[Cell, Counter[str]] = field(default_factory=dict)  # of verdicts, and of "inconclusive"
    examples: dict[Cell, Result] = field(default_factory=dict)  # for each cell, a pass if it has one
    compared: dict[Cell, Counter[str]] = field(default_factory=dict)  # by all the scenarios that passed
    found: dict[tuple[str, ...], Found] = field(default_factory=dict)  # by verdict, kind, cause and axes


class _Fails(Exception):
    """Tells Hypothesis that a scenario fails in the way that is being shrunk."""


class _OutOfTime(BaseException):
    """Passes through Hypothesis, which takes any `Exception` for a failure."""


def _contexts(single: SingleTarget) -> dict[str, list[CheckContext]]:
    """Return the contexts of each chosen kvstore, the smallest first."""
    (recipe,) = single.config.targets
    axes, offers = single.request.axes.over(recipe.axes).over(single.config.axes), single.prepared.description.kvstores
    named = [single.kvstore_named(name, "--kvstore") for name in axes.kvstores]
    found = {}
    for kvstore in named or [name for name, offer in offers.items() if not offer.unavailable]:
        workers = (axes.workers or _SIZES["workers"]) if offers[kvstore].distributed else (1,)
        sizes = itertools.product(axes.devices or _SIZES["devices"], workers)
        formed = [size for size in sizes if not offers[kvstore].why_not_formed(*size)]
        if contexts := [CheckContext(offers[kvstore], *size, single.config.seed) for size in formed]:
            found[kvstore] = sorted(contexts, key=lambda context: context.layout.devices)
    return found


class _Search:
    def __init__(
        self, single: SingleTarget, runner: Runner, exploration: Exploration, tell: Callable[[Found], object]
    ) -> None:
        self._single, self._runner, self._exploration, self._tell = single, runner, exploration, tell

    def _cell(self, kvstore: str, kind: str, play: Play | CheckContext, variant: str = "") -> Cell:
        return Cell(WorldKey(self._single.prepared.target.name, kvstore, play.devices, play.workers), kind, (variant,))

    def _named(self, result: Result, kvstore: str, play: Play) -> Result:
        """Name a result by the world that played it and by its cause, and apply the known failures."""
        cell = self._cell(kvstore, result.check, play, result.cause or "")
        size = {"devices": play.devices, "workers": play.workers}
        result = replace(result, id=cell.id, variant=cell.variant, **size)
        return apply_known(result, self._single.config.known) if result.verdict == "fail" else result

    def _signature(self, result: Result) -> tuple[str, ...]:
        """Kvstores of one layout tend to share their bugs, and those of two layouts do not."""
        axes = self._single.prepared.description.kvstores[result.kvstore].axes
        return result.verdict, result.check, result.cause or "", *axes

    def _found(self, result: Result, play: Play) -> Found:
        return Found(result, scenario_file_of(result, play, fault=self._single.prepared.target.fault))

    def _note(self, result: Result, kvstore: str, play: Play) -> None:
        cell, exploration = self._cell(kvstore, result.check, play), self._exploration
        outcome = "inconclusive" if result.cause in ("inconclusive", "nothing-compared") else result.verdict
        exploration.tallies.setdefault(cell, Counter())[outcome] += 1
        if outcome == "pass":
            exploration.examples.setdefault(cell, result)
            exploration.compared.setdefault(cell, Counter()).update(result.compared)
        elif outcome in ("known", "error"):
            exploration.found.setdefault(self._signature(result), self._found(result, play))

    def batch(
        self,
        kvstore: str,
        kind: str,
        contexts: Sequence[CheckContext],
        *,
        seed: int,
        stop: float,
        stop_shrinking: float,
    ) -> None:
        """Play a batch of scenarios. At a failure of a new cause, shrink that instead."""
        host = self._cell(kvstore, kind, contexts[-1])  # under one cell, the runner keeps worlds of all sizes open
        results: dict[str, Result] = {}
        failures: list[tuple[Play, Result]] = []

        @hypothesis.seed(seed)
        @_SETTINGS
        @hypothesis.given(plays(kind, contexts))
        def holds(play: Play) -> None:
            if time.monotonic() > (stop_shrinking if failures else stop):
                raise _OutOfTime
            if (text := scenarios_to_json(play)) not in results:  # so a flaky target looks steady, and costs one play
                results[text] = self._named(self._runner.run_plays(host, [play], confirm=False), kvstore, play)
                if not failures:
                    self._note(results[text], kvstore, play)
            result = results[text]
            is_new = result.verdict == "fail" and self._signature(result) not in self._exploration.found
            if is_new and (not failures or result.cause == failures[0][1].cause):
                failures.append((play, result))
                raise _Fails

        try:
            holds()
        except _Fails:
            del failures[:-1]  # Hypothesis ends on the simplest
        except _OutOfTime:
            pass
        finally:  # Ctrl-C too keeps the best so far
            if failures:
                play, result = min(failures, key=lambda failure: len(scenarios_to_json(failure[0])))
                self._exploration.found[self._signature(result)] = self._found(result, play)
        if failures:
            self._confirm(host, play, result)

    def _confirm(self, host: Cell, play: Play, first: Result) -> None:
        again = self._runner.run_plays(host, [play], confirm=False)
        result = replace(first, plays=(*first.plays, again.cause or "pass"), flaky=again.verdict == "pass")
        self._exploration.found[self._signature(result)] = found = self._found(result, play)
        self._tell(found)


def _turns(single: SingleTarget) -> Iterator[tuple[str, str, list[CheckContext]]]:
    contexts = _contexts(single)
    turns = [(kvstore, kind, own) for kvstore, own in contexts.items() for kind in kinds_of(own[0].offer)]
    if not turns:
        raise UsageError(f"target {single.prepared.target.name} offers no store and no trainer here to explore")
    return itertools.cycle(turns)


def explore(single: SingleTarget, exploration: Exploration, *, seconds: float, tell: Callable[[Found], object]) -> None:
    """Add to `exploration` for this many seconds. Shrinking a failure may take as long again.

    The seed fixes the sequence of scenarios, and the time only how far it is followed.
    """
    turns, stop = _turns(single), time.monotonic() + seconds
    target, description = single.prepared.target, single.prepared.description
    with scratch_folder() as scratch, Runner(target, description, seed=0) as runner:
        set_hypothesis_home_dir(scratch)  # or it would keep its caches in the user's folder
        search = _Search(single, runner, exploration, tell)
        for number, (kvstore, kind, contexts) in enumerate(turns):
            if time.monotonic() > stop:
                break
            seed = mix(single.config.seed, number)
            seeded = [CheckContext(each.offer, each.devices, each.workers, seed) for each in contexts]
            search.batch(kvstore, kind, seeded, seed=seed, stop=stop, stop_shrinking=stop + seconds)


def passes(exploration: Exploration) -> list[Result]:
    """Return a result for each world and kind of scenario in which some passed, which says how many."""
    results = []
    for cell, example in exploration.examples.items():
        result, count = conclude(example, Pass(exploration.compared[cell])), exploration.tallies[cell]["pass"]
        results.append(replace(result, message=f"{count} generated scenarios passed; {result.message}"))
    return results
