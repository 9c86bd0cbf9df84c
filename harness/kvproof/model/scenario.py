"""Scenarios of every kind, and the file that holds those of one cell."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvproof.model.cell import MAX_DEVICES, MAX_WORKERS
from kvproof.model.operations import Count, Data, Index
from kvproof.model.record import Result
from kvproof.model.storage import read_document
from kvproof.model.store_scenario import StoreScenario
from kvproof.model.training_scenario import TrainingScenario

FORMAT = 1


class Row(Data, frozen=True):
    """One text for a stock model. The classifier is asked for `label`; the causal model, for tokens[first:end]."""

    tokens: tuple[Index, ...]
    label: Index = 0
    first: Index = 0
    end: Index = 0


class StockScenario(Data, frozen=True, tag_field="kind", tag="stock"):
    """One update of one of the framework's own models. `rows` is indexed by pass, then by replica."""

    model: Literal["classifier", "causal"]
    rows: tuple[tuple[tuple[Row, ...], ...], ...]
    seed: Index = 0
    vocabulary: Count = 32
    observe: tuple[Literal["gradients", "loss"], ...] = ("gradients",)
    architecture: str = ""  # one that the driver declares, in place of its usual model of this kind


class LifecycleScenario(Data, frozen=True, tag_field="kind", tag="lifecycle"):
    """Calls of the driver's entry points by name, or of "leave", in processes that have not joined yet."""

    calls: tuple[str, ...]


class SettingScenario(Data, frozen=True, tag_field="kind", tag="setting"):
    """The value of one setting that was left unset, on the single-device path and in this world."""

    name: str


Scenario = StoreScenario | TrainingScenario | StockScenario | LifecycleScenario | SettingScenario


class Play(Data, frozen=True):
    """A scenario and the size of the world that plays it. The plays of one cell share their checkpoints."""

    devices: Annotated[int, Meta(ge=1, le=MAX_DEVICES)]
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)]
    scenario: Scenario


class ScenarioFile(Struct, kw_only=True):
    """All that `kvproof replay` needs, apart from the target's interpreter."""

    format: int = FORMAT
    target: str
    kvstore: str
    check: str
    variant: str = ""
    note: str = ""  # for the reader, such as what was seen
    fault: str = ""  # the name, or the file's name, of a fault that was planted when it failed
    plays: Annotated[tuple[Play, ...], Meta(min_length=1)]


def load_scenario_file(path: Path) -> ScenarioFile:
    return read_document(path, ScenarioFile, what="scenario file", newest_format=FORMAT)


def scenario_file_of(result: Result, *plays: Play, fault: str = "") -> ScenarioFile:
    return ScenarioFile(
        target=result.target,
        kvstore=result.kvstore,
        check=result.check,
        variant=result.variant,
        note=result.message,
        fault=Path(fault).name,
        plays=plays,
    )
