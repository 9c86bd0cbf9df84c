"""Follows the processes of one job, which are those that form one process group, and finds which of them are ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvproof.execution.message_router import Delivery
from kvproof.execution.processes import describe_exit, tail
from kvproof.guest.channel import Channel
from kvproof.guest.protocol import Message
from kvproof.guest.protocol.control import Closed, Exited
from kvproof.guest.protocol.script import (
    Attached,
    Beat,
    Change,
    ChildCrashed,
    Ending,
    Joined,
    LaunchesItself,
    Plan,
    Remains,
    Stopped,
)
from kvproof.script.process_monitor import ProcessMonitor
from kvproof.script.protection import Protection
from kvproof.script.recording import Trace

# Beats in which nothing works towards a missing rank. One that only sleeps, or waits for a server, looks the same.
_IDLE_BEATS_WHILE_AWAITED = 30
_IDLE_BEATS_AFTER_END = 6


@dataclass(eq=False)
class _Process:
    pid: int
    is_first: bool
    monitor: ProcessMonitor
    has_joined: bool = False
    joined_for_certain: bool = False


class Job:
    def __init__(self, plans: Sequence[Plan]) -> None:
        """`plans` are those of the processes that kvproof starts: one for each rank, or one that starts them all."""
        self.plans, self.plan = plans, plans[0]
        self.ranks = [ProcessMonitor(self.plan, rank) for rank in range(self.plan.world)]
        self.launches_itself = False  # although kvproof started it as ranks
        self._processes: dict[Channel | None, _Process] = {}
        self._holders: dict[int, _Process] = {}  # by rank
        self._common: list[Message] = []  # for the log of every rank
        self._child_crash: Ending | None = None
        self._idle_beats = 0

    @property
    def steps(self) -> int:
        return min(len(rank.trace.steps) for rank in self.ranks)

    def owns(self, delivery: Delivery) -> bool:
        match delivery.message:
            case Attached(job=name) | Exited(name=name):
                return name == self.plan.name
        return delivery.channel in self._processes

    def take(self, delivery: Delivery) -> None:
        match delivery.message:
            case Attached(pid=pid, is_first=is_first):
                self._processes[delivery.channel] = _Process(pid, is_first, ProcessMonitor(self.plan, 0))
            case Exited(rank=None, status=status):
                if status:
                    self._end_all(Ending("crashed", f"the process that starts the ranks {describe_exit(status)}"))
                for rank in self.ranks:
                    rank.give_up("vanished")
            case Exited(rank=int(rank), status=status):
                self._note_death(self.ranks[rank], status)
            case message:
                self._hear(self._processes[delivery.channel], message)
        if self.plan.role == "replay":  # the ranks of a mirrored one cannot go on without each other
            for ending in [rank.trace.ending for rank in self.ranks if rank.trace.ending.how == "crashed"]:
                self._end_all(ending)

    def _hear(self, process: _Process, message: Message) -> None:
        is_rank = process.monitor in self.ranks
        match message:
            case Joined():
                self._admit(process, message)
            case LaunchesItself():
                self.launches_itself = True
            case Stopped():
                if is_rank:
                    self.ranks[0] = ProcessMonitor(self.plan, 0)
                    del self._holders[0]
            case ChildCrashed(ending=ending):
                self._child_crash = self._child_crash or ending
            case Closed():
                if is_rank and not process.is_first:  # else the fork server gives its status
                    self._note_death(process.monitor, None)
            case Ending(how="refused" | "crashed") if not is_rank:
                self._end_all(message)
            case Beat() | Ending():
                process.monitor.take(message)
                if isinstance(message, Beat) and process.is_first and self.plan.launch != "ranks":
                    self._watch_for_missing_ranks(process, message)
            case _ if isinstance(message, Change) or not process.has_joined:
                if message not in self._common:
                    self._common.append(message)
            case _:
                process.monitor.take(message)

    def _admit(self, process: _Process, joined: Joined) -> None:
        process.has_joined, process.joined_for_certain = True, joined.for_certain
        process.monitor.rank = joined.rank
        holder = self._holders.get(joined.rank, process)
        if holder is not process and (holder.joined_for_certain or holder.monitor.trace.steps):
            if joined.for_certain:
                self._end_all(Ending("refused", f"two of its processes join as rank {joined.rank}"))
        elif not self.ranks[joined.rank].ended:
            self._holders[joined.rank], self.ranks[joined.rank] = process, process.monitor

    def _note_death(self, rank: ProcessMonitor, status: int | None) -> None:
        """A launcher that loses one rank kills the others, which says nothing of them."""
        if status is None and self._child_crash and self._has_vacancy:
            self._end_all(self._child_crash)
        elif status is None and any(other.has_died for other in self.ranks):
            rank.give_up("cut")
        else:
            rank.died(status)

    @property
    def _has_vacancy(self) -> bool:
        return len(self._holders) < len(self.ranks)

    def _end_all(self, ending: Ending) -> None:
        """A launcher that fails for a child's sake knows less about it than the child did."""
        if ending.how == "crashed" and self._child_crash and self._has_vacancy:
            ending = self._child_crash
        for rank in self.ranks:
            rank.take(replace(ending, of_another=True))

    def _watch_for_missing_ranks(self, launcher: _Process, beat: Beat) -> None:
        holders = self._holders.values()
        at_work = set(beat.busy_below) - {holder.pid for holder in holders}
        if not launcher.monitor.idle and launcher not in holders:
            at_work.add(launcher.pid)
        is_over = launcher.monitor.ended or self._child_crash is not None
        is_awaited = all(holder.monitor.blocked or holder.monitor.ended for holder in holders)
        if not (self._has_vacancy and is_awaited and (holders or is_over)):
            self._idle_beats = 0
        else:  # a launcher that polls its workers is sometimes caught running
            self._idle_beats = max(0, self._idle_beats - 3) if at_work else self._idle_beats + 1
        if self._idle_beats >= (_IDLE_BEATS_AFTER_END if is_over and not holders else _IDLE_BEATS_WHILE_AWAITED):
            count = f"only {len(holders)}" if holders else "none"
            self._end_all(self._child_crash or Ending("refused", f"{count} of its processes joined a process group"))

    def finish(self, protection: Protection, changes: Iterable[Change]) -> list[Trace]:
        """Complete each rank's log, with the changes that kvproof made from outside too, and return them."""
        common = [*changes, *self._common]
        for number, rank in enumerate(self.ranks):
            output = tail(Path(self.plans[number if self.plan.launch == "ranks" else 0].log))
            suspicion = protection.suspicion(output, rank.trace.ending.error)
            for message in (*common, Remains(output, rank.last_collective, suspicion)):
                rank.trace.add(message)
        return [rank.trace for rank in self.ranks]
