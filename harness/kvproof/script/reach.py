"""Ends a long run once it has shown what it is for, or has used up its time."""

import math
import time

from kvproof.script.job import Job
from kvproof.script.judges.lives import LifeRun

_WALL_PER_CPU = 6  # a busy machine gets longer, so that it changes no verdict
_FIRST_STEPS_TIMES = 3  # a slow script gets this many times what its first steps took


class Reach:
    def __init__(self, run: LifeRun, seconds: float, first_steps: int) -> None:
        self._run, self._seconds, self._first_steps = run, seconds, first_steps
        self._began: tuple[float, float] | None = None  # the CPU's time and the clock's, at the first step
        self._allowed_s = math.inf

    def enforce(self, job: Job) -> None:
        if self._is_late(job) or self._run.until([rank.trace for rank in job.ranks]):
            for rank in job.ranks:
                rank.give_up("stopped")

    def _is_late(self, job: Job) -> bool:
        """Ranks that wait for each other use no CPU, so a hang is found before the time is up."""
        if not job.steps:
            return False
        now = max(rank.beat.cpu_s for rank in job.ranks), time.monotonic()
        self._began = self._began or now
        used_s = max(now[0] - self._began[0], (now[1] - self._began[1]) / _WALL_PER_CPU)
        if job.steps >= self._first_steps:
            self._allowed_s = min(self._allowed_s, max(self._seconds, _FIRST_STEPS_TIMES * used_s))
        return used_s > self._allowed_s * self._run.share
