"""What kvproof asks of each process of a user's script, and what the process says of itself."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message


@dataclass(frozen=True)
class Plan(Message):
    """What kvproof asks of one process."""

    name: str
    role: str  # "baseline", "rank" or "replay"
    folder: str
    log: str
    script: str
    module: str
    arguments: list[str]
    steps: int
    seed: int
    cpu: bool
    listing_s: float  # of the CPU, for running a sampler to its end; 0 where no epoch need be listed
    rank: int = 0
    world: int = 1
    cards: tuple[str, ...] = ()  # those that the server found; none with `cpu`
    position: int = 0  # among the processes of its run
    variables: dict[str, str] = field(default_factory=dict)  # what a launcher would set
    replayed: list[int] = field(default_factory=list)  # the ranks whose samples a replay is fed
    baseline_micro_batches: int = 0  # in the first step of the script on one device
    perturb: bool = False  # move each weight by one rounding error
    detail: bool = False  # report the gradient around each backward pass
    epoch_batches: int = 0  # if not 0, each training epoch ends after so many, to see how the script goes on
    limit_s: float = 0.0  # of the CPU from the first step on, after which the run is "stopped"; 0 for none
    patient: bool = False  # the samples are read at length, since a quick look did not settle which rank has which


@dataclass
class Started(Message):
    python: str
    packages: dict[str, str]


@dataclass
class Beat(Message):
    stack: list[str] = field(default_factory=list)
    site: str = ""
    communicating: bool = False
    waiting: bool = False  # for the tape
    cpu_s: float = 0.0
    operations: int = 0


@dataclass
class Progress(Message):
    """Long work that takes no step goes on."""


@dataclass
class Died(Message):
    status: int


@dataclass
class Gap(Message):
    """A hook that found no target."""

    hook: str
    checks: list[str] | None  # those that need it, or None for all


@dataclass
class Occurrence(Message):
    """Something rare that a judge may ask about, such as "init" or "epoch-cut"."""

    what: str
    site: str = ""
    step: int = 0
    detail: str = ""


@dataclass
class Change(Message):
    """A way in which kvproof made the script run otherwise than it would by itself."""

    what: str
    may_crash: bool = False  # a correct script can crash on it


@dataclass
class Ending(Message):
    # From the process: "returned", "stopped" (by --steps), "crashed", "refused", "stalled" (it no longer steps),
    # "unwatched" (a hook is missing). From kvproof: "hung", "late", "cut", "vanished" (status 0, without a word).
    how: str
    error: str = ""
    limit: str = ""  # what a real job has and the process lacked, if it crashed on that, with the way out
    stack: list[str] = field(default_factory=list)
    site: str = ""  # the script's own innermost line
    communicating: bool = False
