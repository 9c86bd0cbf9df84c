"""What a driver declares, as the harness holds it. `guest/contract.py` says what each field means."""

from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import Struct, convert

from kvproof.guest.layout import Layout, formed
from kvproof.guest.protocol.description import Described, InterpreterFacts, KVStoreFacts
from kvproof.model.errors import CannotTell


class Conventions(Struct, frozen=True, forbid_unknown_fields=True):
    """Where frameworks differ on purpose. docs/drivers.md explains each choice."""

    reduction: Literal["sum", "mean"] = "sum"
    accumulation: Literal["input", "float32"] = "input"
    averaging: Literal["anywhere", "once"] = "anywhere"
    weighting: Literal["sample", "batch"] = "sample"
    momentum: Literal["velocity", "buffer"] = "velocity"
    adam_epsilon: Literal["uncorrected", "corrected"] = "uncorrected"
    unused: Literal["skipped", "zero"] = "skipped"
    schedule_unit: Literal["update", "replica"] = "update"
    linear_start: Literal["zero", "one"] = "zero"
    schedule_on_skip: Literal["held", "advanced"] = "held"
    short_window: Literal["own-length", "full-length"] = "own-length"
    padding: Literal["none", "replicas", "batches"] = "none"
    drop_last: Literal["unpadded", "padded"] = "unpadded"
    metrics: Literal["exact", "padded"] = "exact"


@dataclass(frozen=True)
class Capabilities(KVStoreFacts):
    """One kvstore type of one target."""

    features: frozenset[str] = frozenset()
    conventions: Conventions = field(default_factory=Conventions)
    sources: dict[str, "Capabilities"] = field(default_factory=dict)  # of the kvstores that `loads` names

    def of(self, kvstore: str) -> "Capabilities":
        """Return the offer of one of its sources, or its own for no name."""
        return self.sources[kvstore] if kvstore else self

    @property
    def splits_layers(self) -> bool:
        """Whether its devices compute different parts of the model."""
        return bool(self.axes.keys() - {"data", "shard"})

    @property
    def is_composed(self) -> bool:
        """Whether it does more than deal batches out along one axis. Checks of a job's start leave such a one out."""
        return self.splits_layers or sum(length != 1 for length in self.axes.values()) > 1

    def why_not_formed(self, devices: int, workers: int) -> str:
        """Say why such a world has no layout; nothing if it has."""
        if formed(self.axes, devices * workers):
            return ""
        axes = " x ".join(f"{'N' if length < 0 else length} {axis}" for axis, length in self.axes.items())
        return f"{devices * workers} device(s) cannot form the layout {axes}"

    def layout(self, devices: int, workers: int) -> Layout:
        if layout := formed(self.axes, devices * workers):
            return layout
        raise CannotTell(self.why_not_formed(devices, workers))

    def processes(self, devices: int, workers: int) -> tuple[int, int]:
        """Return the number of ranks (processes) in such a world, and the devices of each."""
        return (workers * devices, 1) if self.process_per_device else (workers, devices)


@dataclass(frozen=True, kw_only=True)
class Description(InterpreterFacts):
    """What a target's interpreter says of itself."""

    kvstores: dict[str, Capabilities]

    def too_few_gpus(self, target: str, required: int) -> str:
        """Say why the target does not meet `require_gpus`; nothing if it does."""
        if self.gpus >= required:
            return ""
        return f"The run requires {required} GPU(s), and {target} sees {self.gpus}. {self.why_no_gpus}".strip()


def read_description(message: Described) -> Description:
    """Raises `msgspec.ValidationError` where the driver declared a value that the contract does not allow."""
    read = convert(message, Description, from_attributes=True)
    offers = read.kvstores
    linked = {name: replace(each, sources={n: offers[n] for n in each.loads}) for name, each in offers.items()}
    return replace(read, kvstores=linked)
