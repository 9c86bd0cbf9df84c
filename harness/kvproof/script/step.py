"""The events that lead up to one optimizer step, gathered into what the judges ask about."""

import math
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.events import Backward, Clip, Collective, Forward, LossTerm, OtherTargets, Sketches, Update
from kvproof.guest.protocol.script import Occurrence

M = TypeVar("M", bound=Message)


class MicroBatch(Struct, kw_only=True):
    """One backward pass."""

    loss: float | None = None
    terms: dict[int, LossTerm] = {}  # by position
    gradient: Sketches = {}  # what it added, before any reduction


class Step(Struct, kw_only=True):
    """One optimizer step, just before its update. The last fields are those of its `Update`."""

    events: list[Message] = []  # all since the step before
    micro: int = 1  # backward passes
    micro_batches: list[MicroBatch] = []
    samples: int = 0  # the rows of the first model call of each micro-batch
    rows: list[int] = []  # their digests
    library: str = ""  # through which the script called backward
    before_clip: Sketches = {}
    before_scaling: Sketches = {}  # where the script may be clipping by hand; only for a split model
    clip_is_finite: bool = False
    clip_micro: int = 0  # backward passes before the first clipping
    sites: dict[str, str] = {}  # the script's line for "backward", "clip", "loss", "step" and so on
    forward_gap: float = 0.0  # in a replay, the distance of its activations from the ranks'
    substituted: bool = False  # in a replay, the model's inputs had to be replaced
    other_targets: bool = False  # in a replay whose inputs were the ranks', other data was not
    computes_on_shards: bool = False  # a layer was called while it held only a part of its weight
    exchanges_activations: bool = False  # with other ranks, within a model's call or from stage to stage
    mixes_ranks: bool = False  # it got a matrix from other ranks before a backward pass, as with shared negatives

    optimizer: int = 0
    rates: list[float | None] = []
    gradient: Sketches = {}
    weights: Sketches = {}
    unused_weights: Sketches = {}
    state: Sketches = {}
    buffers: Sketches = {}
    updated_by_hand: list[str] = []
    elements: int = 0
    optimized_elements: int = 0
    differentiated: bool = False
    undefined: bool = False
    loss_scale: float = 1.0
    scaler_skips: bool = False
    precision: list[str] = []
    dtypes: list[str] = []
    narrow_weights: bool = False
    cards: list[str] = []
    micro_expected: int = 0
    overflowed: bool = False
    drops_out: bool = False

    def of(self, kind: type[M]) -> list[M]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def clips(self) -> list[Clip]:
        return [each for each in self.of(Clip) if each.is_certain]


class _Gatherer:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.terms: dict[int, LossTerm] = {}  # of the micro-batch in progress
        self._entered = self._mixed = False

    def take(self, event: Message) -> None:
        match event:
            case Forward():
                self._forward(event)
            case OtherTargets():
                self.step.other_targets = True
            case Collective():
                self._collective(event)
            case LossTerm():
                self.terms[event.position] = event
                if event.site:
                    self.step.sites.setdefault("loss", event.site)
            case Backward():
                self._backward(event)
            case Clip(is_certain=False):
                self.step.before_scaling, self.step.sites["scaling"] = event.gradient, event.site
            case Clip():
                self._clip(event)
            case Occurrence(what="scaler-skip"):  # what was clipped is thrown away
                self.step.before_clip = {}

    def _forward(self, event: Forward) -> None:
        step = self.step
        step.computes_on_shards |= event.on_shards
        step.substituted |= event.substituted
        step.forward_gap = max(step.forward_gap, event.gap or 0.0)
        if event.training and event.samples and not self._entered:
            self._entered = True
            step.samples += event.samples
            step.rows += event.rows

    def _collective(self, event: Collective) -> None:
        step = self.step
        if "float" not in event.dtype or math.prod(event.shape) < 2:
            return
        if "reduce" in event.name and (event.inside == "backward" or event.of_gradients):
            step.sites["reduction" if event.inside == "backward" else "manual reduction"] = event.site
        elif event.inside != "backward" and event.name != "broadcast":
            if len(event.shape) > 1:  # FSDP's weights and batch statistics travel flat
                self._mixed = True
                step.exchanges_activations |= bool(event.inside) or (event.name in ("send", "recv") and not step.micro)
            if "gather" in event.name and not event.inside:
                step.sites["gather"] = event.site

    def _backward(self, event: Backward) -> None:
        step = self.step
        step.micro_batches.append(MicroBatch(loss=event.loss, terms=self.terms, gradient=event.gradient))
        step.micro, step.library, step.sites["backward"] = step.micro + 1, event.library, event.site
        step.mixes_ranks |= self._mixed
        self.terms, self._entered = {}, False

    def _clip(self, event: Clip) -> None:
        step = self.step
        if not step.before_clip:
            step.clip_micro = step.micro
        step.before_clip = event.gradient | step.before_clip
        step.clip_is_finite |= event.has_limit
        step.sites.setdefault("clip", event.site)


def _with_passes_of(earlier: Step, step: Step) -> Step:
    """Describe a step that makes no backward pass of its own, as when a second optimizer uses the first one's."""
    return replace(
        step,
        micro_batches=earlier.micro_batches,
        samples=earlier.samples,
        library=earlier.library,
        before_clip=step.before_clip | earlier.before_clip,
        clip_is_finite=earlier.clip_is_finite or step.clip_is_finite,
        sites=earlier.sites | step.sites,
        forward_gap=earlier.forward_gap,
        substituted=earlier.substituted,
        other_targets=earlier.other_targets,
        mixes_ranks=earlier.mixes_ranks,
        undefined=earlier.undefined,
        precision=sorted({*earlier.precision, *step.precision}),
    )


def gather(events: list[Message], update: Update, earlier: Step | None) -> Step:
    """`earlier` is the step before."""
    fields = {name: value for name, value in vars(update).items() if name != "site"}
    gatherer = _Gatherer(step := Step(events=events, micro=0, sites={"step": update.site}, **fields))
    for event in events:
        gatherer.take(event)
    if gatherer.terms and not step.micro:  # of `torch.autograd.grad`
        step.micro_batches.append(MicroBatch(terms=gatherer.terms))
    return _with_passes_of(earlier, step) if earlier and not (step.micro or step.differentiated) else step
