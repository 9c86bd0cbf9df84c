"""The file that holds the scenarios of one cell."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from kvproof.guest.protocol.operations import Data, Within
from kvproof.guest.protocol.scenarios import Scenario
from kvproof.model.cell import MAX_DEVICES, MAX_WORKERS
from kvproof.model.record import Result
from kvproof.model.scenario_json import rebuilt, schema_of
from kvproof.model.storage import read_document

FORMAT = 1


@dataclass(frozen=True)
class Play(Data):
    """A scenario and the size of the world that plays it. The plays of one cell share their checkpoints."""

    devices: Annotated[int, Within(1, MAX_DEVICES)]
    workers: Annotated[int, Within(1, MAX_WORKERS)]
    scenario: Scenario
    kvstore: str = ""  # in place of the cell's: one whose checkpoints that can load


@dataclass(kw_only=True)
class ScenarioFile:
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
    return rebuilt(
        read_document(path, schema_of(ScenarioFile), what="scenario file", newest_format=FORMAT), ScenarioFile
    )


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
