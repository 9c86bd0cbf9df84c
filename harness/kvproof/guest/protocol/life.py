"""What kvproof asks of a long run, in which a script gets to its saves and evaluations, and what the run reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.decisions import Provocation
from kvproof.guest.protocol.events import Routine, Sketches


@dataclass(frozen=True)
class Life(Message):
    lengths: list[int] = field(default_factory=list)  # a loader of such a length says that it has `epoch_batches`
    began: float = 0.0  # the time of the check's start: no older file is one that the script wrote
    snapshots: list[int] = field(default_factory=list)  # the numbers of steps after which `Held` is logged
    # "keep": store the weights of each evaluation. "take": evaluate with those. "scramble": with them spoilt.
    # "scramble others": spoilt on all ranks but 0.
    weights: str = ""
    folder: str = ""  # in which they are stored. A judge gives the name of the run that kept them
    unsettled: bool = False  # it trains from other weights than it would
    traced_from: int | None = None  # the script's lines are reported after so many steps
    provocation: Provocation = field(default_factory=Provocation)


@dataclass
class Chance(Routine):
    """Digests of the global random generators, just before a step's update: torch's, a card's, Python's, numpy's."""

    states: list[int]


@dataclass
class Trained(Routine):
    """The weights of the optimizer that is about to step, but for sharded ones."""

    size: float  # the sum of their norms


@dataclass
class Held(Message):
    """All the state of the training, as a step begins."""

    weights: Sketches = field(default_factory=dict)  # that are trained
    optimizer: Sketches = field(default_factory=dict)
    used: Sketches = field(default_factory=dict)  # the other tensors of the models that training calls
    copies: Sketches = field(default_factory=dict)  # all others, such as an EMA's
    scalers: dict[str, float] = field(default_factory=dict)
    schedulers: dict[str, float] = field(default_factory=dict)


@dataclass
class FileUse(Routine):
    how: str  # "write", "append", "read" or "rename"
    path: str  # a full one
    site: str = ""
    source: str = ""  # of a rename


@dataclass
class Figure(Message):
    """A number that the script printed, logged, saved or handed to a scheduler."""

    name: str  # its key, or the text around it with `#` for each number
    value: float
    site: str = ""
    position: int = 0  # among the numbers of its text
    unit: float = 0.0  # of its last digit, if it was text
    is_whole: bool = False


@dataclass
class EvaluationBegins(Routine):
    site: str


@dataclass
class Evaluation(Message):
    """All the calls of models between two training steps that were no part of them. Only the first few are logged."""

    site: str = ""
    name: str = ""  # alike in all runs: "1.2" is the third of those that the second line to evaluate has begun
    samples: list[int] = field(default_factory=list)  # digests of what loaders served for it
    keys: list[int] = field(default_factory=list)  # as in `LoaderBatch`
    rows: list[int] = field(default_factory=list)  # digests of the inputs of the model that was called first
    outputs: list[float] = field(default_factory=list)  # for each, the summed size of that model's output, or 0
    batches: list[int] = field(default_factory=list)  # the rows of each of its calls
    widths: list[int] = field(default_factory=list)  # the elements of a row
    narrow: bool = False  # it computed in 16 bits
    drew: bool = False  # from a global random generator
    cut: bool = False  # kvproof ended it early, or it had too many samples to list
    buffers: int = 0  # a digest
    lacking: list[str] = field(default_factory=list)  # the tensors for which it was to take the ranks', and found none
    figures: list[Figure] = field(default_factory=list)
