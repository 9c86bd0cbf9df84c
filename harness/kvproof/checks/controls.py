"""An error shows a refusal only if the same target accepts the scenario's legal twin."""

from collections.abc import Sequence
from dataclasses import replace

from kvproof.checks.check import CheckContext
from kvproof.checks.store_plan import StorePlan, some_keys
from kvproof.guest.protocol.operations import Die
from kvproof.guest.protocol.store_scenario import Call, StoreScenario, Verb
from kvproof.guest.protocol.training_scenario import Train, TrainingScenario
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play

# For a verb that a scenario only misuses, as a shrunk one may: the kind of round that makes a sound call of it.
_ROUNDS: dict[Verb, Verb] = {
    "init": "push",
    "push": "push",
    "pull": "push",
    "pushpull": "pushpull",
    "average": "average",
}


def _calls(scenario: StoreScenario) -> list[Call]:
    return [each for own in scenario.ranks for each in own if isinstance(each, Call)]


def _only_misused(scenario: StoreScenario) -> set[Verb]:
    calls = _calls(scenario)
    return {call.verb for call in calls} - {call.verb for call in calls if not call.refused}


def controlled_refusals(scenario: StoreScenario) -> int:
    """Count the refused calls whose verb is also used soundly, in the scenario or in its control."""
    untried = _only_misused(scenario) - _ROUNDS.keys()
    return sum(call.verb not in untried for call in _calls(scenario) if call.refused)


def _sound_calls(scenario: StoreScenario, context: CheckContext) -> StoreScenario:
    rounds = sorted({_ROUNDS[verb] for verb in _only_misused(scenario) if verb in _ROUNDS})
    if not rounds:
        return scenario
    plan, shapes = StorePlan(context), some_keys(context, (2,))
    plan.init(shapes)
    for verb in rounds:
        plan.round(tuple(shapes), verb)
    return plan.scenario()


def _legal_twin(scenario: TrainingScenario) -> TrainingScenario:
    if scenario.refused:  # for one of its options, so the twin has the other site and none of the rest
        flag = scenario.update_on_kvstore
        site = None if flag is None else not flag
        return TrainingScenario(
            scenario.parameters, scenario.optimizer, scenario.operations, scenario.seed, update_on_kvstore=site
        )
    if not any(isinstance(each, Die) for each in scenario.operations):
        return scenario
    alive = (each for each in scenario.operations if not isinstance(each, Die))
    return replace(scenario, operations=tuple(replace(op, refused="") if isinstance(op, Train) else op for op in alive))


def _control(play: Play, offer: Capabilities) -> Play:
    if isinstance(play.scenario, TrainingScenario):
        return replace(play, scenario=_legal_twin(play.scenario))
    if isinstance(play.scenario, StoreScenario):
        return replace(play, scenario=_sound_calls(play.scenario, CheckContext(offer, play.devices, play.workers)))
    return play


def control_of(plays: Sequence[Play], offer: Capabilities) -> list[Play]:
    """Return plays with nothing in them to refuse, or none if these need no control."""
    twins = [_control(play, offer) for play in plays]
    return [] if twins == list(plays) else twins
