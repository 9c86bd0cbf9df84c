"""An error shows a refusal only if the same target accepts the scenario's legal twin."""

from collections.abc import Sequence

from msgspec.structs import replace

from kvproof.model.operations import Die
from kvproof.model.scenario import Play
from kvproof.model.training_scenario import Train, TrainingScenario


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


def control_of(plays: Sequence[Play]) -> list[Play]:
    """Return the plays with nothing left in them for a trainer to refuse, or none if they never had anything.

    A store scenario holds its legal calls itself, and its judge looks for them.
    """
    twins = [
        replace(play, scenario=_legal_twin(play.scenario)) if isinstance(play.scenario, TrainingScenario) else play
        for play in plays
    ]
    return [] if twins == list(plays) else twins
