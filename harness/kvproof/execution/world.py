"""A world as the harness sees it: it plays scenarios, under a deadline, and gives histories."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvproof.execution.host import Host
from kvproof.execution.processes import describe_exit
from kvproof.guest.channel import Channel
from kvproof.guest.contract import Unobservable
from kvproof.guest.cuda import CPU
from kvproof.model.errors import CannotTell
from kvproof.model.history import History, Mishap, Place
from kvproof.model.offer import Capabilities
from kvproof.model.scenario import LifecycleScenario, Scenario
from kvproof.model.store_scenario import StoreScenario

_GRACE_S = 0.3  # after one rank fails, for the rest to say what happened to them
_EXIT_GRACE_S = 5.0  # between a rank's connection closing and its exit status
_MAX_SILENCES = 20  # a scenario that keeps making progress still ends, after this many deadlines
_PLAIN = frozenset([str, int, float, bool, type(None)])


def _in_full(value: Any) -> Any:
    """Return plain data with every field, defaults included, so that a guest needs no schema."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | {name: _in_full(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, tuple) and value and isinstance(value[0], tuple | msgspec.Struct):
        return [_in_full(item) for item in value]
    return value


class _Exchange:
    """Follows the ranks from one request until each has answered it, or one cannot."""

    def __init__(self, ranks: int, channels: dict[int, Channel]) -> None:
        self.history = History()
        self.answers: dict[int, Any] = {}
        self.pending = set(range(ranks))
        self.grace_s: float | None = None
        self._channels = channels
        self._positions: dict[int, int | None] = {}
        self._meeting: set[int] = set()
        self._victims: set[int] = set()
        self._clock = itertools.count()

    def _tell(self, rank: int, **message: object) -> None:
        with contextlib.suppress(OSError):  # its exit is reported anyway
            self._channels[rank].send(**message)

    def _leave(self, rank: int | None) -> None:
        self.pending -= {rank}
        self._meeting -= {rank}
        self._release()

    def _release(self) -> None:
        if self._meeting >= self.pending and not self.history.mishaps:
            meeting, self._meeting = self._meeting, set()
            for rank in meeting:
                self._tell(rank, do="go")

    def _fail(self, mishap: Mishap) -> None:
        self.history.mishaps.append(mishap)
        self.grace_s = _GRACE_S
        self._leave(mishap.rank)

    def on_hello(self, message: Any) -> None:
        if message.rank < 0:  # a lifeline
            return
        if message.rank not in self.pending:
            raise CannotTell(f"the launcher started a rank {message.rank} that was not due, or started it twice")
        self._channels[message.rank] = message.channel
        self._leave(message.rank)

    def on_at(self, message: Any) -> None:
        self._positions[message.rank] = message.operation

    def on_saw(self, message: Any) -> None:
        place = Place(message.operation, message.step, message.rank, message.quantity)
        self.history.observations[place] = message.value

    def on_held(self, message: Any) -> None:
        cards, device = self.history.cards, (message.rank, message.device)
        cards[device] = CPU if cards.get(device) == CPU else message.card

    def on_tick(self, message: Any) -> None:
        self._tell(message.rank, time=next(self._clock))

    def on_meet(self, message: Any) -> None:
        self.on_at(message)
        self._meeting.add(message.rank)
        self._release()

    def on_dying(self, message: Any) -> None:
        self._victims.add(message.rank)
        self._tell(message.rank, do="go")

    def on_done(self, message: Any) -> None:
        self.answers[message.rank] = message
        self._leave(message.rank)

    def on_raised(self, message: Any) -> None:
        self._fail(Mishap("raised", message.rank, message.operation, message.message))

    def on_closed(self, message: Any) -> None:
        if message.rank in self._victims:
            self._leave(message.rank)
        elif message.rank in self.pending:
            self.grace_s = _EXIT_GRACE_S

    def on_exited(self, message: Any) -> None:
        rank = int(message.name[5:]) if message.name.startswith("rank ") else None
        if self._victims and (rank is None or rank in self._victims or not message.status):
            return  # once a rank has died, helpers may give up, and each survivor ends after its answer
        if rank is not None or message.status or message.name == "the launcher":
            position = None if rank is None else self._positions.get(rank)
            self._fail(Mishap("crashed", rank, position, f"{message.name} {describe_exit(message.status)}"))

    def on_unobservable(self, message: Any) -> None:
        raise Unobservable(message.message)

    def on_broken(self, message: Any) -> None:
        raise CannotTell(message.message)

    def give_up(self, waited_s: float) -> None:
        """Record that the ranks still pending will not answer."""
        if not self.history.mishaps:
            stuck = sorted(self.pending - self._meeting) or sorted(self.pending)
            names = ("rank " if len(stuck) == 1 else "ranks ") + ", ".join(map(str, stuck))
            position = self._positions.get(stuck[0])
            if self.grace_s is None:
                self._fail(Mishap("hung", stuck[0], position, f"{names} made no progress in {waited_s:g} s"))
            else:
                self._fail(Mishap("crashed", None, position, f"the connection to one of {names} closed"))


class World:
    """The processes for one kvstore, device count and worker count. Discard it after a mishap."""

    def __init__(self, host: Host, kvstore: str, offer: Capabilities, *, devices: int, workers: int, gpus: int) -> None:
        self._host, self._gpus = host, gpus
        self._ranks, own = offer.layout(devices, workers)
        self._channels: dict[int, Channel] = {}
        self._number = host.start_world(kvstore=kvstore, ranks=self._ranks, devices=own, workers=workers, gpus=gpus)
        try:
            if mishaps := self._exchange([], host.target.start_deadline_s).history.mishaps:
                raise CannotTell(f"the world did not start: {mishaps[0].message}\n{host.output(self._number)}".strip())
        except BaseException:
            self.close()
            raise

    def join(self) -> History:
        """Have every rank join the job, and confirm the job's size."""
        exchange = self._exchange([{"do": "join"}] * self._ranks, self._host.target.start_deadline_s)
        for rank, answer in exchange.answers.items():
            if answer.ranks != self._ranks:
                raise CannotTell(f"rank {rank} is in a world of {answer.ranks}, and {self._ranks} were asked for")
        return exchange.history

    def play(self, scenario: Scenario, folder: Path) -> History:
        """Play a scenario. Raises `Unobservable` or `CannotTell` where the driver says so."""
        plain = _in_full(scenario)
        shares = [plain] * self._ranks
        if isinstance(scenario, StoreScenario):  # a rank need not read the operations of the others
            shares = [{"kind": plain["kind"], "operations": own} for own in plain["ranks"]]
        requests = [{"do": "play", "scenario": share, "folder": str(folder)} for share in shares]
        target, starts_cuda = self._host.target, self._gpus and isinstance(scenario, LifecycleScenario)
        return self._exchange(requests, target.start_deadline_s if starts_cuda else target.deadline_s).history

    def close(self) -> None:
        self._host.end_world(self._number)

    def _exchange(self, requests: Sequence[dict[str, Any]], deadline_s: float) -> _Exchange:
        exchange = _Exchange(self._ranks, self._channels)
        for rank, request in enumerate(requests):
            with contextlib.suppress(OSError):  # its exit is reported anyway
                self._channels[rank].send(**request)
        end = time.monotonic() + _MAX_SILENCES * deadline_s
        while exchange.pending:
            message = self._host.next_message(self._number, exchange.grace_s or deadline_s)
            if message is None or time.monotonic() > end:
                exchange.give_up(deadline_s)
                break
            getattr(exchange, f"on_{message.event}")(message)
            if message.get("name") == "the launcher":
                break
        if exchange.history.mishaps:
            exchange.history.mishaps.sort(key=lambda mishap: mishap.cause != "crashed")  # a crash makes its peers raise
            exchange.history.output = self._host.output(self._number)
        return exchange
