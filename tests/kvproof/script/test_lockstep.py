"""Which processes are ranks, when a wait is a hang, and when the tape is freed, from messages as the recorder sends."""

from dataclasses import replace
from pathlib import Path

import pytest

from kvproof.execution.message_router import Delivery
from kvproof.guest.protocol.control import Closed
from kvproof.guest.protocol.events import Update
from kvproof.guest.protocol.script import Attached, Beat, ChildCrashed, Ending, Joined, Plan, note_file
from kvproof.script.job import Job
from kvproof.script.lockstep import Lockstep

LAUNCHER = 100  # its pid. Any other process's is its rank


class Run:
    """Two ranks, and a replay of `replay_world` processes, each job started by a launcher."""

    def __init__(self, folder, *, replay_world=1):
        self.tape = folder / "tape"
        self.tape.mkdir()
        self.plan = Plan("ranks", "rank", str(folder), "", "t.py", "", [], 5, 0, False, 0, world=2, launch="command")
        self.job = Job([self.plan])
        self.replay = Job([replace(self.plan, name="replay", role="replay", world=replay_world)])
        self.lockstep = Lockstep(self.tape, self.job, [self.replay], deadline_s=3600)
        self.send("ranks", LAUNCHER, Attached("ranks", LAUNCHER, is_first=True))
        for rank in range(replay_world):
            self.join("replay", rank)

    def send(self, job, pid, *messages):
        self.lockstep.deliver(Delivery(message, channel=(job, pid)) for message in messages)
        self.lockstep.advance()

    def join(self, job, *ranks):
        for rank in ranks:
            self.send(job, rank, Attached(job, rank, is_first=False), Joined(rank))

    def endings_after(self, beats, collectives, *, cpu_s=0.0, busy=()):
        for beat in range(beats):
            for rank, collective in enumerate(collectives):
                Path(note_file(self.plan, rank, "collective")).write_text(collective)
                self.send("ranks", rank, Beat(communicating=True, cpu_s=beat * cpu_s))
            self.send("ranks", LAUNCHER, Beat(busy_below=list(busy)))
        return [rank.trace.ending.how for rank in self.job.ranks if rank.ended]


@pytest.fixture
def starting(tmp_path):
    return Run(tmp_path)


@pytest.fixture
def run(starting):
    starting.join("ranks", 0, 1)
    return starting


def test_idle_ranks_in_different_collectives_hang(run):
    assert run.endings_after(8, ["barrier number 5", "allreduce number 5"]) == ["hung", "hung"]


def test_a_rank_that_waits_for_one_that_has_finished_hangs(run):
    run.send("ranks", 1, Ending("returned"))
    assert run.endings_after(8, ["barrier number 5"]) == ["hung", "returned"]


def test_ranks_that_move_data_do_not_hang(run):
    assert run.endings_after(150, ["allreduce number 6", "allreduce number 5"], cpu_s=0.03) == []


def test_ranks_in_one_collective_get_far_longer(run):
    assert run.endings_after(60, ["allreduce number 5"] * 2) == []
    assert run.endings_after(70, ["allreduce number 5"] * 2) == ["hung", "hung"]


def test_a_rank_is_awaited_while_some_process_is_at_work(starting):
    starting.join("ranks", 0)
    assert starting.endings_after(100, [""], busy=[77]) == []
    assert starting.endings_after(40, [""], busy=[0]) == ["refused", "refused"]
    assert starting.job.ranks[1].trace.ending.error == "only 1 of its processes joined a process group"


def test_a_child_that_crashes_before_it_joins_explains_its_launchers_crash(starting):
    starting.send("ranks", 7, Attached("ranks", 7, is_first=False), ChildCrashed(Ending("crashed", site="t.py:4")))
    starting.send("ranks", LAUNCHER, Ending("crashed", "the command exited with status 1"))
    assert [rank.trace.ending.site for rank in starting.job.ranks] == ["t.py:4", "t.py:4"]


def test_two_processes_cannot_be_one_rank(starting):
    starting.join("ranks", 0)
    starting.send("ranks", 7, Attached("ranks", 7, is_first=False), Joined(0))
    assert starting.job.ranks[0].trace.ending.error == "two of its processes join as rank 0"


def test_only_the_first_rank_to_die_has_crashed(run):
    for rank in (1, 0):
        run.send("ranks", rank, Closed())
    assert [rank.trace.ending.how for rank in run.job.ranks] == ["cut", "crashed"]


def test_a_window_is_deleted_once_all_of_a_replays_processes_have_passed_it(tmp_path):
    run = Run(tmp_path, replay_world=2)
    for name in ("0.weights", "0.rank0", "1.weights"):
        (run.tape / name).touch()
    run.send("replay", 0, Update())
    assert len(list(run.tape.iterdir())) == 3
    run.send("replay", 1, Update())
    assert [file.name for file in run.tape.iterdir()] == ["1.weights"]
    run.send("replay", 1, Ending("crashed"))
    assert [file.name for file in run.tape.iterdir()] == ["closed"]
    assert run.replay.ranks[0].trace.ending.how == "crashed"
