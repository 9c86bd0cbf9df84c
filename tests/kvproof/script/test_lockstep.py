"""When a wait is a hang, and when the tape is freed, from messages written as the recorder writes them."""

import collections
import json

import pytest

from kvproof.guest.protocol import lower
from kvproof.guest.protocol.events import Update
from kvproof.guest.protocol.script import Beat, Ending
from kvproof.script.lockstep import Lockstep
from kvproof.script.process_monitor import ProcessMonitor


class Job:
    def __init__(self, folder):
        self.folder, self.sent = folder, collections.Counter()
        for part in ("inbox", "tape"):
            (folder / part).mkdir()
        self.ranks, self.replay = (
            [ProcessMonitor(folder, "rank0"), ProcessMonitor(folder, "rank1")],
            ProcessMonitor(folder, "joint"),
        )
        self.lockstep = Lockstep(folder / "tape", self.ranks, [self.replay], deadline_s=3600)

    def send(self, name, message):
        (self.folder / "inbox" / f"{name}.process.{self.sent[name]:09}.json").write_text(
            json.dumps(message, default=lower)
        )
        self.sent[name] += 1

    def endings_after(self, beats, collectives, *, cpu_s=0.0):
        for beat in range(beats):
            for rank, collective in enumerate(collectives):
                (self.folder / f"rank{rank}.collective").write_text(collective)
                self.send(f"rank{rank}", Beat(communicating=True, cpu_s=beat * cpu_s))
            self.lockstep.advance()
        return [rank.trace.ending.how for rank in self.ranks if rank.ended]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_idle_ranks_in_different_collectives_hang(job):
    assert job.endings_after(8, ["barrier number 5", "allreduce number 5"]) == ["hung", "hung"]


def test_a_rank_that_waits_for_one_that_has_finished_hangs(job):
    job.send("rank1", Ending("returned"))
    assert job.endings_after(8, ["barrier number 5"]) == ["hung", "returned"]


def test_ranks_that_move_data_do_not_hang(job):
    assert job.endings_after(150, ["allreduce number 6", "allreduce number 5"], cpu_s=0.03) == []


def test_ranks_in_one_collective_get_far_longer(job):
    assert job.endings_after(60, ["allreduce number 5"] * 2) == []
    assert job.endings_after(70, ["allreduce number 5"] * 2) == ["hung", "hung"]


def test_a_window_is_deleted_once_the_replay_has_passed_it(job):
    tape = job.folder / "tape"
    for name in ("0.weights", "0.rank0", "1.weights"):
        (tape / name).touch()
    job.send("joint", Update())
    job.lockstep.advance()
    assert [file.name for file in tape.iterdir()] == ["1.weights"]
    job.send("joint", Ending("crashed"))
    job.lockstep.advance()
    assert [file.name for file in tape.iterdir()] == ["closed"]
