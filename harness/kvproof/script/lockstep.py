"""Keeps the ranks and their replays in step, and decides when a wait is a hang."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from kvproof.execution.message_router import Delivery
from kvproof.script.job import Job
from kvproof.script.process_monitor import ProcessMonitor

_AFTER_CUT_S = 60.0  # for what a script does between two epochs
_AFTER_CRASH_S = 1.0  # for the other ranks to say where they are


class Lockstep:
    """Frees the tape as the replays pass it, and ends the processes that will never finish."""

    def __init__(self, tape: Path, ranks: Job, replays: Sequence[Job], deadline_s: float) -> None:
        self._tape, self._jobs, self._deadline_s = tape, [ranks, *replays], deadline_s

    @property
    def _ranks(self) -> list[ProcessMonitor]:
        return self._jobs[0].ranks

    @property
    def _replays(self) -> list[ProcessMonitor]:
        return [rank for job in self._jobs[1:] for rank in job.ranks]

    def deliver(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            for job in self._jobs:
                if job.owns(delivery):
                    job.take(delivery)

    def advance(self) -> bool:
        """Act on what has been delivered. Return whether any process is still worth waiting for."""
        everyone = self._ranks + self._replays
        if [monitor for monitor in everyone if monitor.has_progressed()]:
            for monitor in everyone:
                monitor.unblock()
        self._end_replays_that_starve()
        self._free_tape()
        self._end_ranks_that_are_stuck(time.monotonic() - max(monitor.progress_at for monitor in everyone))
        return not all(monitor.ended for monitor in everyone)

    def _end_replays_that_starve(self) -> None:
        """A replay can go no further than a rank that has ended, or that waits for one that is far behind."""
        last = min((len(rank.trace.steps) for rank in self._ranks if rank.ended), default=None)
        stuck = all(monitor.ended or monitor.blocked for monitor in self._ranks + self._replays)
        running = [rank for rank in self._ranks if not rank.ended]
        deadlock = stuck and (not running or any(rank.beat.waiting for rank in running))
        for replay in self._replays:
            if deadlock or (last is not None and len(replay.trace.steps) >= last + replay.trace.is_stepping):
                replay.give_up("cut")

    def _free_tape(self) -> None:
        passed = min((len(replay.trace.steps) for replay in self._replays if not replay.ended), default=None)
        if passed is None and not (self._tape / "closed").exists():
            (self._tape / "closed").touch()
        for file in self._tape.iterdir():
            window = file.name.partition(".")[0]
            if window.isdigit() and (passed is None or int(window) < passed):
                file.unlink()

    def _hang(self, running: list[ProcessMonitor]) -> bool:
        """Ranks that are all in one collective are most likely in a slow one, so they get far longer."""
        if not all(rank.blocked and not rank.beat.waiting for rank in running):
            return False
        together = running == self._ranks and len({(rank.last_collective, rank.beat.site) for rank in running}) == 1
        return not together or all(rank.long_blocked for rank in running)

    def _end_ranks_that_are_stuck(self, quiet_s: float) -> None:
        running = [rank for rank in self._ranks if not rank.ended]
        failed = [rank for rank in self._ranks if rank.trace.ending.how in ("crashed", "refused")]
        if any(rank.ended and rank.trace.happened("held-back") for rank in self._ranks):
            how = "stopped"
        elif failed and time.monotonic() - failed[0].progress_at > _AFTER_CRASH_S:
            how = "cut"
        elif running and self._hang(running):
            how = "hung"
        elif quiet_s > _AFTER_CUT_S and all(rank.trace.happened("epoch-cut") for rank in self._ranks):
            how = "cut"
        elif quiet_s > self._deadline_s:
            how = "late"
            if busy := [replay for replay in self._replays if not replay.ended and not replay.beat.waiting]:
                running = busy
                for rank in self._ranks:
                    rank.progress_at = time.monotonic()
        else:
            return
        for monitor in running:
            monitor.give_up(how)
