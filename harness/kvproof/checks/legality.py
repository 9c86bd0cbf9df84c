"""Finds what keeps a scenario from outside, such as an edited file, from being played as it stands."""

from collections.abc import Iterator, Sequence

from kvproof.guest.protocol import store_scenario as store
from kvproof.guest.protocol import training_scenario as training
from kvproof.guest.protocol.scenarios import StockScenario
from kvproof.model.errors import CannotTell
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import Play
from kvproof.oracle.store import interpret

_MAX_REPLICAS = 256
_SHAPES = {  # of each weight: vocabulary, width, hidden and experts
    "embedding": ("vw",),
    "gain": ("w",),
    "norm": ("w",),
    "layer_norm": ("w", "w"),
    "mlp": ("hw", "h", "wh", "w"),
    "experts": ("eww",),
    "counter": ("1",),
    "head": ("vw",),
}


def _store(scenario: store.StoreScenario, offer: Capabilities, ranks: int, devices: int) -> Iterator[str]:
    if len(scenario.ranks) != ranks:
        yield f"it has operations for {len(scenario.ranks)} rank(s), and this target's world has {ranks}"
    operations = [each for own in scenario.ranks for each in own]
    for operation in operations:
        if isinstance(operation, store.Create) and (operation.device or 0) >= devices:
            yield f"buffer {operation.buffer!r} is on device {operation.device}, and a rank has {devices} device(s)"
    if not any(isinstance(each, store.Read | store.Barrier) or getattr(each, "refused", "") for each in operations):
        yield "it observes nothing"
    try:
        interpret(scenario, offer)
    except CannotTell as error:
        yield str(error)


def _network(scenario: training.TrainingScenario, network: training.Network) -> Iterator[str]:
    parameters, layers = {each.name: each for each in scenario.parameters}, network.layers
    forms = [layer.form for layer in layers]
    if forms[:1] != ["embedding"] or forms[-1:] != ["head"] or {"embedding", "head"} & set(forms[1:-1]):
        yield "a network starts with its embedding, and ends with its head"
    if sorted(name for layer in layers for name in layer.weights) != sorted(parameters):
        yield "a network's layers must name each parameter once"
    lengths: dict[str, int] = {}
    for layer in layers:
        if len(layer.weights) != len(_SHAPES[layer.form]):
            yield f"a {layer.form} layer has {len(_SHAPES[layer.form])} weight(s)"
        lengths = {axis: length for axis, length in lengths.items() if axis in "vw"} | {"1": 1}
        for name, axes in zip(layer.weights, _SHAPES[layer.form], strict=True):
            parameter = parameters[name]
            shape = tuple(parameter.start.shape)
            if len(shape) != len(axes) or shape != tuple(
                lengths.setdefault(a, n) for a, n in zip(axes, shape, strict=True)
            ):
                yield f"the shape of {name!r} does not fit its layer"
            if parameter.role not in (("buffer",) if layer.form == "counter" else ("dense", "frozen")):
                yield f"{name!r} cannot be a {parameter.role} parameter in a {layer.form} layer"
        if network.routes > lengths.get("e", network.routes):
            yield f"there are {network.routes} routes, and {lengths['e']} experts"
    if network.padding is not None and network.padding >= lengths.get("v", 0):
        yield f"the padding token {network.padding} is not in the vocabulary"
    if network.ignores and network.loss != "cross_entropy":
        yield "only cross_entropy ignores labels"
    if scenario.multi_precision or scenario.compression or scenario.refused:
        yield "a network takes no multi_precision, compression or refused"
    for operation in scenario.operations:
        if isinstance(operation, training.Fit | training.Refit | training.Evaluate | training.RunOut):
            yield "a network takes no `fit`, `refit`, `evaluate` or `run_out`"
        for window in operation.windows if isinstance(operation, training.Train) else ():
            if any(not b.samples or b != training.Batch(b.samples) for batches in window for b in batches):
                yield "a network's batch has samples, and nothing else"


def _training(scenario: training.TrainingScenario, replicas: int, saved: set[str]) -> Iterator[str]:
    names = {each.name for each in scenario.parameters}
    mentioned = {each.tied_to for each in scenario.parameters}
    observing = training.Train | training.RunOut | training.Fit | training.Refit | training.Evaluate
    if not names or not scenario.observe or not any(isinstance(each, observing) for each in scenario.operations):
        yield "it observes nothing"
    if scenario.network:
        yield from _network(scenario, scenario.network)
    for operation in scenario.operations:
        match operation:
            case training.Train(windows=windows):
                if not windows or not all(windows):
                    yield "a `train` needs a window, and a window a micro-batch"
                for batches in (batches for window in windows for batches in window):
                    mentioned.update(name for batch in batches for name in (batch.poisoned, *batch.unused))
                    if len(batches) != replicas:
                        yield f"a micro-batch has {len(batches)} batch(es), and the world has {replicas} replica(s)"
            case training.RunOut(batches=own) if len(own) != replicas:
                yield f"`run_out` has batches for {len(own)} replica(s), and the world has {replicas}"
            case training.Refit() if len(scenario.operations) > 1:
                yield "a `refit` must be the only operation"
            case training.SetWeights(name=name):
                mentioned.add(name)
            case training.Save(name=name):
                saved.add(name)
            case training.Restart(checkpoint=name) if name and name not in saved:
                yield f"nothing saves the checkpoint {name!r}"
    yield from (f"it has no parameter {name!r}" for name in sorted(mentioned - names - {""}))


def _stock(scenario: StockScenario) -> Iterator[str]:
    if scenario.model in ("classifier", "causal"):
        return
    if not scenario.architecture:
        yield f"a {scenario.model} model needs an `architecture`"
    for batches in scenario.rows:
        rows = [row for batch in batches for row in batch]
        if not all(batches) or not all(0 < row.first < row.end <= len(row.tokens) for row in rows):
            yield "each batch needs a row, and each row a prompt and an answer: 0 < first < end <= the number of tokens"
        if any(token >= scenario.vocabulary for row in rows for token in (*row.tokens, *row.rejected)):
            yield f"a token lies outside the vocabulary of {scenario.vocabulary}"
        if scenario.model == "preference" and not all(row.rejected for row in rows):
            yield "each row of a preference model needs a `rejected` answer"
        if scenario.model == "rewarded" and (len(rows) < 2 or len({row.tokens[: row.first] for row in rows}) > 1):
            yield "each micro-batch of a rewarded model needs several rows, all with one prompt"


def _problems(play: Play, offer: Capabilities, saved: set[str]) -> Iterator[str]:
    """Only the first problem is asked for, so each test may rely on those before it."""
    if play.kvstore and play.kvstore not in offer.sources:
        yield f"the kvstore loads no checkpoints of {play.kvstore!r}"
    offer = offer.of(play.kvstore)
    if reason := offer.why_not_formed(play.devices, play.workers):
        yield reason
    layout = offer.layout(play.devices, play.workers)
    replicas = layout.replicas
    if layout.devices > _MAX_REPLICAS:
        yield f"it has {layout.devices} replicas, and a world may have {_MAX_REPLICAS} at most"
    if play.workers > 1 and not offer.distributed:
        yield f"it has {play.workers} workers, and the kvstore is not a distributed one"
    match play.scenario:
        case store.StoreScenario():
            yield from _store(play.scenario, offer, *offer.processes(play.devices, play.workers))
        case training.TrainingScenario():
            yield from _training(play.scenario, replicas, saved)
        case StockScenario(rows=rows) if not rows or any(len(batches) != replicas for batches in rows):
            yield f"each micro-batch needs rows for {replicas} replica(s)"
        case StockScenario():
            yield from _stock(play.scenario)


def why_illegal(plays: Sequence[Play], offer: Capabilities) -> str:
    """Name the first problem of these plays, or return nothing."""
    saved: set[str] = set()
    found = (f"play {n}: {problem}" for n, play in enumerate(plays, 1) for problem in _problems(play, offer, saved))
    return next(found, "")
