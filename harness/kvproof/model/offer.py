"""What a driver declares, as the harness holds it. `guest/contract.py` says what each field means."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct, convert

from kvproof.guest.protocol.description import Described, InterpreterFacts, KVStoreFacts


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

    def layout(self, devices: int, workers: int) -> tuple[int, int]:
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
    return convert(message, Description, from_attributes=True)
