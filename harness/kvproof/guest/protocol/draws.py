"""What a rank draws at random. A draw is known by its generator's state, so no two are equal by chance."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvproof.guest.protocol import Message


@dataclass
class DrawUse(Message):
    """An operator that combined a draw, or a tensor computed from it, with another tensor."""

    operator: str
    site: str = ""
    operand: int = 0  # a digest of what came from the draw
    result: int = 0
    rows: int = 0  # of the operand, if it has one for each row of the result; 0 if all rows get the same
    layer_input: bool = False  # the operand is what a model's layer is applied to
    gate: bool = False  # it only switches elements off, or scales them by about 1
    learned: bool = False  # the other tensor takes a gradient
    in_model: bool = False


@dataclass
class Draws(Message):
    """The draws of one line of code, within one step or one batch."""

    site: str
    place: str = ""  # the innermost line, which may be a library's, and the kind of draw
    count: int = 0
    numbers: int = 0  # in all of them
    states: list[int] = field(default_factory=list)  # digests of the generator before each of the first ones
    seeds: list[int] = field(default_factory=list)  # for the same: equal where generators were seeded alike
    fractions: bool = False  # the numbers are floats
    normal: bool = False
    permutation: bool = False
    by_library: bool = False
    for_batch: bool = False  # in a loader: made for a whole batch, as in collate_fn
    # The rest is of a step's first draw at that line.
    dropout: bool = False  # by torch's own function
    in_model: bool = False
    blended: int = 0  # a digest of its values, if data went into them, as into those of `multinomial`
    rows: int = 0
    cut: bool = False  # some part was taken out of it
    cuts: list[list[int]] = field(default_factory=list)  # digests of a tensor computed from it, and of a part of that
    rescaled: bool = False  # something computed from it was scaled up, as after dropout
    trains: bool = False  # it reached a backward pass
    uses: list[DrawUse] = field(default_factory=list)


@dataclass
class StepDraws(Message):
    """What was drawn outside the loaders, for the step that is about to be taken."""

    seed: int  # of torch's global generator
    draws: list[Draws] = field(default_factory=list)


@dataclass
class BatchDraws(Message):
    """What a loader drew to make one batch. The first fields are those of its `LoaderBatch`."""

    site: str
    loader: int = 0
    epoch: int = 1
    worker: int = -1  # or the rank's own process
    streams: bool = False
    samples: list[int] = field(default_factory=list)  # digests, before collation
    draws: list[Draws] = field(default_factory=list)
    stale: bool = False  # the worker is persistent, and the script has changed its dataset since it started
