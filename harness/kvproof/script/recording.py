"""One process's event log, gathered into the steps that the judges read."""

from typing import TypeVar

from msgspec import Struct, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.epochs import Epoch
from kvproof.guest.protocol.events import Increment, Sketches, Update
from kvproof.guest.protocol.script import Ending, Gap, Occurrence, Remains, Started

M = TypeVar("M", bound=Message)


class Step(Struct, kw_only=True):
    """One optimizer step, just before its update."""

    events: list[Message] = []  # all since the step before
    optimizer: int = 0
    rates: list[float | None] = []
    elements: int = 0  # first step only: the trainable numbers that the process holds
    micro: int = 1  # backward passes
    micro_due: int = 0  # in a replay, how many it takes to use up the ranks' samples
    overflowed: bool = False  # the tape had no room for all that the step consumed
    samples: int = 0
    rows: list[int] = []  # digests of the rows that reached the model
    losses: list[float | None] = []
    undefined: bool = False  # a loss or a gradient was not finite, and no loss scaler's factor explains it
    scaler_skips: bool = False  # a loss scaler has told this fused optimizer to make no update
    counted: list[int] = []  # the targets of each mean cross-entropy
    class_weights: bool = False
    divisor: float = 1.0  # the constants by which the loss was last divided
    divisors: list[list[float]] = []  # by backward pass: each constant by which a term of the loss is divided
    curved: bool = False  # a sum over the batch enters the loss through a root, a logarithm, a quotient or the like
    loss_unread: bool = False  # `divisors` and `curved` are not known
    shared_a_count: bool = False  # the ranks summed a count before the backward pass, or a replay was given that sum
    library: str = ""  # through which the script called backward
    gradient: Sketches = {}
    before_clip: Sketches = {}
    clip_is_finite: bool = False
    clip_micro: int = 0
    increments: list[Increment] = []
    weights: Sketches = {}
    updated_by_hand: list[str] = []  # weights that get a gradient and have moved, though no optimizer holds them
    state: Sketches = {}
    buffers: Sketches = {}
    sites: dict[str, str] = {}  # the script's line for "backward", "clip", "loss", "step" and so on
    precision: list[str] = []
    dtypes: list[str] = []
    narrow_weights: bool = False  # some are kept in 16 bits, trained or frozen
    cards: list[str] = []  # each that held a weight or a result of the backward pass, by its UUID
    forward_gap: float | None = None  # in a replay, the distance of its activations from the ranks'
    forced: bool = False  # in a replay, the model's inputs had to be replaced
    computes_on_shards: bool = False  # a layer was called while it held only a part of its weight
    exchanges_activations: bool = False  # with other ranks, in the forward pass

    def of(self, kind: type[M]) -> list[M]:
        return [event for event in self.events if isinstance(event, kind)]


class Trace(Struct, kw_only=True):
    """All that one process reported."""

    log: list[Message] = []  # as it came; the other fields follow from it, or are kvproof's own
    steps: list[Step] = []
    epochs: list[Epoch] = []
    events: list[Occurrence] = []
    gaps: list[Gap] = []
    ending: Ending = field(default_factory=lambda: Ending(how="returned"))
    last_collective: str = ""
    refused_write: str = ""  # how the protection of the user's files may explain a crash
    output: str = ""
    python: str = ""
    packages: dict[str, str] = {}

    @property
    def cards(self) -> set[str]:
        return {card for step in self.steps for card in step.cards}

    def happened(self, what: str) -> list[Occurrence]:
        return [event for event in self.events if event.what == what]

    def of(self, kind: type[M]) -> list[M]:
        return [event for event in self.log if isinstance(event, kind)]

    def add(self, event: Message) -> None:
        self.log.append(event)
        if isinstance(event, Update):
            first = sum(len(step.events) for step in self.steps)
            self.steps.append(Step(events=self.log[first:], **vars(event)))
        elif isinstance(event, Epoch):
            self.epochs.append(event)
        elif isinstance(event, Occurrence):
            self.events.append(event)
        elif isinstance(event, Gap):
            self.gaps.append(event)
        elif isinstance(event, Started):
            self.python, self.packages = event.python, event.packages
        elif isinstance(event, Remains):
            self.output, self.last_collective = event.output, event.last_collective
            self.refused_write = event.refused_write
        elif isinstance(event, Ending):
            self.ending = event
