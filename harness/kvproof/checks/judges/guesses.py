"""The mistakes that a diagnosis tries on the oracle, the most specific first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvproof.checks.judges.compare import by_size
from kvproof.guest.layout import Layout
from kvproof.guest.protocol import training_scenario as ops
from kvproof.guest.protocol.operations import Delay
from kvproof.oracle.error_bounds import Floats
from kvproof.oracle.training import Mutation

Edit = Callable[[ops.TrainingScenario], ops.TrainingScenario]

_CONVENTIONS = (
    ("weighting", "batch", "a mean of the batches' means, so samples in small batches weigh more"),
    ("short_window", "full-length", "the short window was divided by the full window's length"),
    ("schedule_on_skip", "advanced", "the schedule advanced on the skipped step"),
    ("unused", "zero", "an unused parameter was updated as if its gradient were zero"),
)
_OPTIONS = {"clip_gradient": "clip_gradient", "wd": "the weight decay", "momentum": "the momentum"}


@dataclass(frozen=True)
class Guess:
    text: str
    mutation: Mutation = field(default_factory=Mutation)
    edit: Edit = lambda scenario: scenario
    conventions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Scene:
    """Where the first wrong array was seen."""

    scenario: ops.TrainingScenario
    step: int  # in the whole run, from 1
    passes: int  # in that step's window
    growth: float  # that window's samples over those of the one before
    replica: int
    layout: Layout
    devices: int  # of each rank
    sizes: Mapping[str, int]  # numbers by which a result tends to be wrong
    shares: Mapping[str, Mapping[str, Floats]]  # the elements that each device holds, where they are not all


def without(is_dropped: Callable[[ops.TrainingOperation], bool]) -> Edit:
    """Return an edit that blanks some operations, so that the others keep their places."""
    return lambda scenario: replace(
        scenario, operations=tuple(Delay(0, 0) if is_dropped(each) else each for each in scenario.operations)
    )


def _with(**changes: Any) -> Edit:
    return lambda scenario: replace(scenario, **changes)


def _ignored(scenario: ops.TrainingScenario) -> Iterator[Guess]:
    optimizer = scenario.optimizer
    yield Guess("the new learning rate was ignored", edit=without(lambda each: isinstance(each, ops.SetLearningRate)))
    yield Guess("the assigned weights were lost", edit=without(lambda each: isinstance(each, ops.SetWeights)))
    yield Guess("the gradient was not clipped", edit=_with(clip_norm=None))
    yield Guess("the gradient was not compressed", edit=_with(compression=None))
    yield Guess("no float32 copy of the weight was kept", edit=_with(multi_precision=False))
    untied = tuple(replace(each, tied_to="") for each in scenario.parameters)
    yield Guess("the tied weights were trained apart", edit=_with(parameters=untied))
    plain = tuple(replace(each, lr_mult=1, wd_mult=1) for each in scenario.parameters)
    yield Guess("lr_mult and wd_mult were ignored", edit=_with(parameters=plain))
    for option, words in _OPTIONS.items():
        if optimizer.options.get(option):
            lacking = replace(optimizer, options=optimizer.options | {option: 0.0})
            yield Guess(f"{words} was ignored", edit=_with(optimizer=lacking))
    if optimizer.name == "nag":
        yield Guess("plain momentum was used, not Nesterov's", edit=_with(optimizer=replace(optimizer, name="sgd")))


def _counting(scene: Scene) -> Iterator[Guess]:
    def shared(size: int, names: str, ahead: int) -> Guess:
        """Replicas that share a counter each see it at another point between two steps."""
        mutation = Mutation(count_stride=size, count_shift=ahead + 1 - size, schedule_stride=size, schedule_shift=ahead)
        return Guess(f"each step counts as {size}, {names}", mutation)

    sizes = by_size(scene.sizes).items()
    yield from (shared(size, names, scene.replica % size) for size, names in sizes if scene.replica % size)
    if scene.scenario.optimizer.schedule:
        yield Guess("one step behind the schedule", Mutation(schedule_shift=-1))
        yield Guess("one step ahead of the schedule", Mutation(schedule_shift=1))
        yield Guess("the schedule stands still", Mutation(schedule_stride=0))
        for size, names in sizes:
            yield Guess(f"the schedule advances by {size} at each step, {names}", Mutation(schedule_stride=size))
    yield from (shared(size, names, ahead) for size, names in sizes for ahead in (0, size - 1))
    yield Guess("the update count is one too high", Mutation(count_shift=1))


def _scales(scene: Scene) -> Iterator[Guess]:
    if scene.growth != 1:
        yield Guess("it was divided by the last step's batch size", Mutation(factor=scene.growth, since=scene.step))
    for size, names in ({2: ""} | by_size(scene.sizes)).items():
        named = names and f", which equals {names}"
        yield Guess(f"the gradient is {size} x expected{named}", Mutation(factor=size, since=scene.step))
        yield Guess(f"the gradient is 1/{size} of expected{named}", Mutation(factor=1 / size, since=scene.step))


def _contributions(scene: Scene) -> Iterator[Guess]:
    replicas, since = scene.layout.replicas, scene.step
    if replicas > 1:
        for weight in (1, replicas):
            shares = tuple(weight if each == scene.replica else 0 for each in range(replicas))
            yield Guess("the gradient was not reduced: this replica used only its own", Mutation(shares, since=since))
    ranks = range(replicas // scene.devices if replicas == scene.layout.devices else 0)
    groups = {f"rank {rank}": range(rank * scene.devices, (rank + 1) * scene.devices) for rank in ranks}
    groups |= {f"replica {each}": range(each, each + 1) for each in range(replicas) if len(ranks) < replicas}
    for weight, text in ((0, "is missing"), (2, "was counted twice")):
        for name, group in groups.items():
            if len(group) < replicas:
                shares = tuple(weight if each in group else 1 for each in range(replicas))
                yield Guess(f"{name}'s contribution {text}", Mutation(shares, since=since))
        if scene.passes > 1:
            for odd in range(scene.passes):
                passes = tuple(weight if each == odd else 1 for each in range(scene.passes))
                yield Guess(f"micro-batch {odd + 1} of {scene.passes} {text}", Mutation(passes=passes, since=since))
    if scene.passes > 2:
        last = (*[0] * (scene.passes - 1), 1)
        yield Guess("only the last micro-batch of the window counts", Mutation(passes=last, since=since))


def guesses(scene: Scene) -> Iterator[Guess]:
    scenario = scene.scenario
    yield from (guess for guess in _ignored(scenario) if guess.edit(scenario) != scenario)
    if any(isinstance(each, ops.Restart | ops.SetWeights) for each in scenario.operations):
        yield Guess("the update count started again", Mutation(forgets="count"))
        yield Guess("the optimizer state was lost", Mutation(forgets="state"))
        if scenario.optimizer.schedule:
            yield Guess("after the load, the learning rate is that of update 1 again", Mutation(forgets="schedule"))
    for name, value, text in _CONVENTIONS:
        yield Guess(text, conventions={name: value})
    for holder, held in scene.shares.items():
        yield Guess(f"the clipped norm counted only what {holder} holds", Mutation(normed=held))
    yield from _counting(scene)
    yield from _scales(scene)
    yield from _contributions(scene)
