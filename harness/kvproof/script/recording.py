"""One process's event log, gathered into the steps that the judges read."""

from msgspec import Struct, field

from kvproof.guest.protocol import Message
from kvproof.guest.protocol.epochs import Epoch
from kvproof.guest.protocol.events import Update
from kvproof.guest.protocol.script import Ending, Gap, Occurrence, Remains, Started
from kvproof.guest.protocol.updates import Stepped
from kvproof.script.step import M, gather
from kvproof.script.step import Step as Step


class Trace(Struct, kw_only=True):
    """All that one process reported."""

    log: list[Message] = []  # as it came; the other fields follow from it, or are kvproof's own
    steps: list[Step] = []
    gathered: int = 0  # how many events the steps hold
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

    @property
    def is_stepping(self) -> bool:
        """Whether the optimizer's last step has begun and not ended."""
        return isinstance(
            next((each for each in reversed(self.log) if isinstance(each, Update | Stepped)), None), Update
        )

    def happened(self, what: str) -> list[Occurrence]:
        return [event for event in self.events if event.what == what]

    def of(self, kind: type[M]) -> list[M]:
        return [event for event in self.log if isinstance(event, kind)]

    def add(self, event: Message) -> None:
        self.log.append(event)
        if isinstance(event, Update):
            self.steps.append(gather(self.log[self.gathered :], event, self.steps[-1] if self.steps else None))
            self.gathered = len(self.log)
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
