"""Groups a split model's weights as a script's own code might, to find which of them a mistake concerns."""

from collections import defaultdict

from kvproof.script.trial import Trial


def weight_kinds(trial: Trial, names: list[str]) -> list[list[str]]:
    """List sets of weights that a script may treat alike: by the ranks that hold them, by shape, by layer, singly."""
    kinds: dict[object, set[str]] = defaultdict(set)
    holders: dict[str, set[int]] = defaultdict(set)
    named = [
        (rank, trial.split.places[rank][own.known_as].name if trial.split.places else own.known_as, own)
        for rank, holdings in enumerate(trial.holdings)
        for own in holdings.tensors
        if not trial.split.places or own.known_as in trial.split.places[rank]
    ]
    for rank, name, _ in named:
        holders[name].add(rank)
    for rank, name, own in named:
        spread = len(holders[name]), len(own.sharded_over), len(own.mesh)
        words = [word for word in own.name.split(".") if not word.isdigit()]
        stage = trial.split.layout.index(rank, "pipeline")
        for kind in (spread, (spread, len(own.shape)), (spread, own.constant), stage, own.name, *words, tuple(words)):
            kinds[kind].add(name)
        kinds[own.name.rpartition(".")[0], "layer"].add(name)
    found = {tuple(name for name in names if name in kind) for kind in kinds.values()}
    return [list(kind) for kind in sorted(found) if 0 < len(kind) < len(names)]
