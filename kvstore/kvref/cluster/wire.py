"""The messages between workers and servers: a MessagePack header, then one frame of raw memory for each array.

Nothing is pickled. Whatever cannot be decoded within the limits below raises `Malformed`, and nothing else.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvref import dtypes
from kvref.errors import ArgumentError, ClusterError, ClusterTimeoutError, MismatchError, PeerLostError
from kvref.keys import MAX_KEY_LENGTH

PROTOCOL = 2
PEERS_MAX = 4096
ITEMS_MAX = 1024
ARRAYS_MAX = 16 * ITEMS_MAX
PART_MAX_BYTES = 2**20
HEADER_MAX_BYTES = 8 * 2**20
MESSAGE_MAX_BYTES = 64 * 2**20
TEXT_MAX_CHARACTERS = 4000

Host: TypeAlias = NDArray[Any]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
Text: TypeAlias = Annotated[str, msgspec.Meta(max_length=TEXT_MAX_CHARACTERS)]
WireKey: TypeAlias = int | Annotated[str, msgspec.Meta(max_length=MAX_KEY_LENGTH)]
ArraySpec: TypeAlias = tuple[str, Count]
"""A flat array's dtype and size."""
ArraySpecs: TypeAlias = Annotated[list[ArraySpec], msgspec.Meta(max_length=ARRAYS_MAX)]
Write: TypeAlias = Literal["init", "push", "assign", "load"]
Read: TypeAlias = Literal["value", "rows", "state"]
Cause: TypeAlias = Literal["lost", "timeout", "mismatch", "refused"]

_ERRORS = {"lost": PeerLostError, "timeout": ClusterTimeoutError, "mismatch": MismatchError, "refused": ClusterError}


class Malformed(ClusterError):
    """A message breaks the protocol."""


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """The base of all that travels."""


class Failure(Message):
    cause: Cause
    text: Text

    def __post_init__(self) -> None:
        self.text = self.text[:TEXT_MAX_CHARACTERS].encode(errors="replace").decode()

    def as_error(self) -> ClusterError:
        return _ERRORS[self.cause](self.text)


def workers_in_words(ranks: Sequence[int]) -> str:
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{', ...' * (len(ranks) > 16)}"


# What an item says of its arrays. An item without a form has one dense array, or for a read none.


class Declaration(Message):
    """A new key, and this part's share of it. Rank 0's comes with the values."""

    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    dtype: str
    parts: Count
    rows: Count
    width: Count


class Sum(Message):
    """A total of `terms` values. By rows it is indices and data; with a threshold it is packed in 2 bits."""

    terms: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    average: bool = False
    by_rows: bool = False
    threshold: float | None = None


class Moments(Message):
    """Optimizer state, as one array for each name. No step means no state."""

    step: Count | None
    names: list[str]


class Item(msgspec.Struct, array_like=True, gc=False):
    key: WireKey
    part: Count
    form: Declaration | Sum | Moments | None = None


# What a worker asks of a store.


class Transfer(Message):
    """Write to some parts, read them, or both. A read follows this worker's earlier writes."""

    write: Write | None
    read: Read | None
    items: Annotated[list[Item], msgspec.Meta(max_length=ITEMS_MAX)]


class Open(Message):
    type_name: Text
    synchronous: bool


class SetOptimizer(Message):
    spec: dict[str, Any]


class Retune(Message):
    """Rules for this worker's later pushes: each key comes with a position in `rules`."""

    rules: list[dict[str, Any]]
    keys: list[tuple[WireKey, Count]]


class Gather(Message):
    """Wait for every worker, and learn the one array that each has brought."""


class Close(Message):
    cause: Failure | None = None
    """What made the store fail on this worker. Its `Abort` may have been lost, and the others must not blame it."""


Body: TypeAlias = Transfer | Open | SetOptimizer | Retune | Gather | Close


class Request(Message):
    rank: Count
    sequence: Count
    seen_below: Count
    store: Count
    body: Body
    arrays: ArraySpecs
    in_slot: bool = False


class Answer(Message):
    sequence: Count
    arrays: ArraySpecs
    states: list[Moments]
    failure: Failure | None = None
    in_slot: bool = False
    on_shelf: dict[Count, Count] | None = None
    """Offsets, by position in `arrays`."""


# What a waiting worker says. These have no numbers: repeating one is harmless.


class Probe(Message):
    rank: Count
    number: Count


class Status(Message):
    """The answer to a probe: which requests the server holds and why, and how many it has had from each worker."""

    number: Count
    held: list[Count]
    reason: Text
    received: list[Count]


class Stuck(Message):
    """Servers hold every open request of this worker. It has sent `sent[s]` requests to server s."""

    rank: Count
    store: Count
    reason: Text
    sent: list[Count]
    received: dict[Count, list[Count]]


class Abort(Message):
    """A store has failed, or without a number the whole job. A server says it too, to a worker that is stuck."""

    rank: Count
    store: Count | None
    failure: Failure


# Coming and going.


class Register(Message):
    protocol: int
    role: Text
    rank: Count | None
    workers: Count
    servers: Count
    address: Text | None
    progress_timeout_s: Seconds | None = None
    """How long a worker has chosen to wait for the others."""


class Waiting(Message):
    """The rendezvous gives the job so much longer to assemble."""

    left_s: float


class Roster(Message):
    rank: Count
    servers: list[Text]


class Hello(Message):
    protocol: int
    rank: Count
    workers: Count
    servers: Count
    wants_shared_memory: bool
    liveness_timeout_s: Seconds | None = None
    """The deadline that the worker has chosen for both ends of the connection. None leaves the server its own."""
    was_redirected: bool = False


class Redirect(Message):
    """Greet the server again at this port, whose connections have the liveness deadline that was asked for."""

    port: Count


class Offer(Message):
    process: Count
    descriptor: Count
    token: bytes


class Welcome(Message):
    slots: Offer | None
    shelf: Offer | None
    pipes: tuple[Offer, Offer] | None


class Leave(Message):
    rank: Count
    for_good: bool
    progress_timeout_s: Seconds | None = None
    """How long the worker has chosen that servers wait for its return."""


class Farewell(Message):
    pass


FromWorker: TypeAlias = Request | Probe | Stuck | Abort | Register | Hello | Leave
FromServer: TypeAlias = Answer | Status | Abort | Waiting | Roster | Redirect | Welcome | Farewell | Failure

_FROM_WORKER: msgspec.msgpack.Decoder[FromWorker] = msgspec.msgpack.Decoder(FromWorker)
_FROM_SERVER: msgspec.msgpack.Decoder[FromServer] = msgspec.msgpack.Decoder(FromServer)
_UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError, MemoryError)
encode = msgspec.msgpack.encode


def decode_from_worker(header: bytes) -> FromWorker:
    if len(header) > HEADER_MAX_BYTES:
        raise Malformed(f"its header has {len(header)} bytes, and the limit is {HEADER_MAX_BYTES}")
    try:
        return _FROM_WORKER.decode(header)
    except _UNDECODABLE as error:
        raise Malformed(f"its header cannot be read: {error!s:.200}") from None


def decode_from_server(header: bytes) -> FromServer:
    try:
        return _FROM_SERVER.decode(header)
    except _UNDECODABLE as error:
        raise Malformed(f"a server's message cannot be read: {error!s:.200}") from None


def check_same_job(greeting: Hello | Register, *, workers: int, servers: int) -> None:
    if greeting.protocol != PROTOCOL:
        raise Malformed(f"it speaks protocol {greeting.protocol}, not {PROTOCOL}; install the same kvref everywhere")
    if (greeting.workers, greeting.servers) != (workers, servers):
        raise Malformed(
            f"it expects {greeting.workers} workers and {greeting.servers} servers, "
            f"and this job has {workers} and {servers}"
        )


@functools.cache
def dtype_named(name: str) -> dtypes.DType:
    try:
        if name in dtypes.NAMES:
            return dtypes.named(name)
    except ArgumentError as error:
        raise Malformed(str(error)) from None
    raise Malformed(f"{name!r:.60} is not a dtype")


@functools.cache
def name_of(dtype: dtypes.DType) -> str:
    return dtype.name


def describe(arrays: Sequence[Host]) -> list[ArraySpec]:
    return [(name_of(array.dtype), array.size) for array in arrays]


def frames_of(arrays: Sequence[Host]) -> list[Host]:
    """Give the memory of flat arrays as bytes, without a copy where they are contiguous."""
    return [np.ascontiguousarray(array).view(np.uint8) for array in arrays]


def arrays_of(specs: Sequence[ArraySpec], frames: Sequence[Any]) -> list[Host]:
    """Give flat arrays over the memory of received frames."""
    if len(frames) != len(specs):
        raise Malformed(f"it announces {len(specs)} arrays and has {len(frames)}")
    arrays = []
    for (name, size), frame in zip(specs, frames, strict=True):
        dtype = dtype_named(name)
        if len(frame) != size * dtype.itemsize:
            raise Malformed(f"{size} elements of {name} cannot have {len(frame)} bytes")
        arrays.append(np.frombuffer(frame, dtype) if size else np.empty(0, dtype))
    return arrays
