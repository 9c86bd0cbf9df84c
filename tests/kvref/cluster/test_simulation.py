"""Seeded schedules of real clients and servers on a network that delays, repeats, reorders and loses messages.

    python tests/kvref/cluster/test_simulation.py --schedules 100000 [--seed FIRST]

Each push is a digit of its own in base 4, so a value shows which pushes it holds, and how often.
"""

import argparse
import collections
import functools
import multiprocessing
import random
import re
import sys
from unittest import mock

import numpy as np
import pytest

import kvref
from kvref.cluster import hosted, layout, rounds, sequence, server, service, shared_memory, shelf, transfers, wire
from kvref.cluster.client import Call, Client
from kvref.cluster.link import Link
from kvref.keys import Layout

SIZE = 2
EVENTS_MAX = 20_000
SGD = kvref.optimizer.base.to_spec(kvref.optimizer.create("sgd", learning_rate=1.0))
SETTINGS = kvref.Settings()


@functools.cache
def shelf_of(server):
    return shared_memory.create_shelf()


@functools.cache
def slots_between(worker, server):
    """Give the server's view and the worker's. Schedules share these, so each starts on the leavings of the last."""
    slots, offer = shared_memory.create()
    return slots, offer and shared_memory.attach(offer, shelf_of(server)[1])


@functools.cache
def parts_of(key, servers, is_split):
    return layout.cut(key, Layout((SIZE,), np.dtype("float64")), servers=servers, big_array_bound=1 if is_split else 9)


def frames(message, arrays):
    return [wire.encode(message), *(frame.tobytes() for frame in wire.frames_of(arrays))]


class Service(service.Service):
    """A service whose socket is the schedule's network."""

    def __init__(self, schedule, number):
        self.schedule, self.number, self._settings = schedule, number, SETTINGS
        self._shelf = shelf_of(number)[0]
        self.server = server.Server(workers=schedule.workers, servers=schedule.servers, empty=(self._shelf or np).empty)
        peers = [service._Peer(rank, rank, 0, slots_between(rank, number)[0], None) for rank in range(schedule.workers)]
        self._by_rank, self._by_identity = dict(enumerate(peers)), dict(enumerate(peers))

    def _say(self, rank, message, arrays=()):
        self.schedule.post(self.schedule.players[rank].take, self.number, frames(message, arrays))

    def take(self, rank, message):
        if rank in self._by_rank:
            self._take(rank, message[0], message[1:])

    def notice_death(self, rank):
        self._lose(self._by_rank[rank])


class Worker(Link):
    """A link whose sockets are the schedule's network, and the program that uses it."""

    def __init__(self, schedule, rank):
        self.schedule, self.rank, self.random = schedule, rank, schedule.random
        self.slots = [self.random.choice([slots_between(rank, s)[1], None]) for s in range(schedule.servers)]
        self._client = Client(rank, schedule.servers, send=self.send, stage=self._stage)
        self.program, self.is_running, self.failure = self.calls(), True, None

    def send(self, number, message, arrays=()):
        self.schedule.post(self.schedule.services[number].take, self.rank, frames(message, arrays))

    def take(self, number, message):
        if self.is_running:
            self._take(number, message[0], message[1:])
            self.go_on()

    def go_on(self):
        while self.is_running and self._client.is_done():
            if self._client.failure and not self.failure:
                self.failure, self.program = self._client.failure, iter([self.to_all(wire.Close())])
            calls = next(self.program, None)
            self.is_running = calls is not None
            self._client.start(0, calls or ())

    def to_all(self, body):
        return [Call(number, body) for number in range(self.schedule.servers)]

    def transfer(self, write, read, keys, piece, seen=None):
        pieces = [transfers.Piece(part, *piece(part)) for key in keys for part in self.schedule.parts[key]]
        receiver = transfers.Filler({key: [seen[key]] for key in keys}) if read else None
        return transfers.fused(write, read, pieces, receiver, self.random.choice([1, 24, 1000]))

    def declaration(self, part):
        form = wire.Declaration((SIZE,), "float64", len(self.schedule.parts[part.key]), part.rows, part.width)
        return form, [np.zeros(part.rows)] * (self.rank == 0)

    def calls(self):
        schedule, keys = self.schedule, list(self.schedule.parts)
        seen = {key: np.full(SIZE, np.nan) for key in keys}
        yield self.to_all(wire.Open("simulated", schedule.is_synchronous))
        yield self.transfer("init", None, keys, self.declaration)
        if schedule.has_optimizer:
            yield self.to_all(wire.SetOptimizer(SGD))
        for step in range(schedule.steps):
            digit = np.full(SIZE, 4.0 ** (step * schedule.workers + self.rank))
            groups = self.random.choice([[keys], [[key] for key in keys]])
            read = self.random.choice([None, "value"])
            if schedule.is_crossed:
                groups, read = [[key] for key in (keys[::-1] if self.rank else keys)], "value"
            elif not read:
                self.random.shuffle(groups)
            for group in groups:
                yield self.transfer("push", read, group, lambda part, d=digit: (wire.Sum(1), [d[part.span]]), seen)
            if read:
                schedule.judge(self.rank, step, seen, is_final=False)
        yield [Call(0, wire.Gather(), [np.zeros(0, "uint8")])]
        yield self.transfer(None, "value", keys, lambda part: (), seen)
        schedule.judge(self.rank, schedule.steps - 1, seen, is_final=True)
        yield self.to_all(wire.Close())


class Schedule:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.workers, self.servers, self.steps = draw.choice([1, 2, 2, 3]), draw.choice([1, 2]), draw.randint(1, 3)
        self.is_synchronous = draw.random() < 0.7
        self.has_optimizer = not self.is_synchronous or draw.random() < 0.3
        keys = sorted(draw.sample(range(9), draw.choice([1, 2, 2, 5])))
        self.parts = {key: parts_of(key, self.servers, draw.random() < 0.3) for key in keys}
        self.is_crossed = self.is_synchronous and self.workers > 1 and len(keys) > 1 and draw.random() < 0.1
        may_die = self.workers > 1 and not self.is_crossed and draw.random() < 0.25
        self.victim, self.death_at = (draw.randrange(self.workers), draw.randrange(80)) if may_die else (None, None)
        self.loss, self.repetition, self.disorder = (draw.choice([0, 0.05, 0.2]) for _ in range(3))
        self.in_flight, self.happened = [], collections.Counter()
        self.players = [Worker(self, rank) for rank in range(self.workers)]
        self.services = [Service(self, number) for number in range(self.servers)]

    def post(self, deliver, *arguments):
        chance = self.random.random()
        copies = 0 if chance < self.loss else 2 if chance > 1 - self.repetition else 1
        self.happened[("lost", "sent", "repeated")[copies]] += 1
        for _ in range(copies):
            self.hold(functools.partial(deliver, *arguments))

    def hold(self, event):
        is_late = self.random.random() < self.disorder
        self.happened["delayed"] += is_late
        # A few are held back for long, to arrive when their call is long over.
        self.in_flight.append([self.now + (self.random.choice([2, 5, 40]) if is_late else 0), event])

    def next_event(self):
        waiting = [player for player in self.players if player.is_running]
        due = next((place for place, (time, _) in enumerate(self.in_flight) if time <= self.now), None)
        if waiting and self.random.random() < (0.02 if due is not None else 0.1 if self.in_flight else 1):
            self.random.choice(waiting)._client.probe()
        elif due is not None:
            self.in_flight.pop(due)[1]()

    def run(self):
        self.now = 0
        for player in self.players:
            player.go_on()
        while self.in_flight or any(player.is_running for player in self.players):
            if self.now == self.death_at and self.players[self.victim].is_running:
                self.players[self.victim].is_running = False
                self.happened["deaths"] += 1
                for one in self.services:
                    self.hold(functools.partial(one.notice_death, self.victim))
            self.next_event()
            self.now += 1
            assert self.now < EVENTS_MAX, "the job hangs"
        self.judge_ending()
        return self.happened

    def judge(self, rank, step, seen, *, is_final):
        first = 0 if self.has_optimizer else step * self.workers
        places = range(self.steps * self.workers)
        for key, value in seen.items():
            for element in -value if self.has_optimizer else value:
                assert 0 <= element < 4 ** len(places), f"worker {rank} read {element} from key {key}"
                counts = [int(element) // 4**place % 4 for place in places]
                due = [int(first <= place < (step + 1) * self.workers) for place in places]
                if not (self.is_synchronous or is_final):  # of the others' pushes, any may have come, once
                    due = [due[p] if p % self.workers == rank else min(counts[p], 1) for p in places]
                assert counts == due, f"in step {step} worker {rank} saw key {key} hold pushes {counts}, not {due}"
                self.happened["values judged"] += 1

    def judge_ending(self):
        has_died = bool(self.happened["deaths"])
        for player in self.players:
            failure = player.failure
            if self.is_crossed:
                assert failure and failure.cause == "mismatch", f"a deadlock ended in {failure}"
                self.happened["deadlocks named"] += 1
            elif failure and player.rank != self.victim:
                assert has_died and f"Worker {self.victim} is lost" in failure.text, failure.text
                self.happened["deaths named"] += 1
            else:
                assert has_died or not failure, failure.text
        assert not any(one.server.stores for one in self.services), "a server still holds the closed store"


def simulate(seeds):
    happened = collections.Counter()
    for seed in seeds:
        try:
            with mock.patch.object(
                shelf, "_LEAST_BYTES", 8 * SIZE
            ):  # so that a whole key is shelved, and a half is not
                happened += Schedule(seed).run()
        except Exception as error:
            replay = f"python tests/kvref/cluster/test_simulation.py --seed {seed} --schedules 1"
            raise AssertionError(f"seed {seed}: {error}\nReplay: {replay}") from error
    return happened


def test_no_update_is_lost_or_applied_twice():
    happened = simulate(range(500))
    for kind in "lost", "repeated", "delayed", "deaths named", "deadlocks named", "values judged":
        assert happened[kind] > 20, happened


def test_a_survivor_whose_abort_was_lost_is_not_blamed_for_closing():
    assert simulate([937287160])["deaths named"] == 2


def apply_twice(part, contributions, apply=rounds.HeldPart.apply):
    apply(part, contributions)
    apply(part, contributions)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (rounds.HeldPart, "apply", apply_twice, "pushes|read"),
        (sequence.Inbox, "is_repeat", lambda inbox, number: False, ""),
        (sequence.Outbox, "lost", lambda outbox, **_: [], "hangs|wait for each other"),
        (rounds.Contribution, "keep", lambda contribution: None, "pushes|read"),
        (hosted.HostedStore, "can_serve", lambda store, part, rank, read: part.slot is not None, "pushes"),
        (server, "is_deadlock", lambda reports: True, "wait for each other"),
    ],
)
def test_the_simulation_catches_a_planted_bug_and_its_seed_replays_it(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint or "seed") as caught:
        simulate(range(1000))
    seed = int(re.search(r"--seed (\d+)", str(caught.value))[1])
    with pytest.raises(AssertionError, match=f"seed {seed}:"):
        simulate([seed])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first; by default a new one")
    options = parser.parse_args()
    print(f"Simulating {options.schedules} schedules from seed {options.seed}", file=sys.stderr)
    seeds = range(options.seed, options.seed + options.schedules)
    with multiprocessing.Pool() as pool:
        shares = pool.imap_unordered(simulate, [seeds[first : first + 1000] for first in range(0, len(seeds), 1000)])
        print("No update was lost or applied twice:", dict(sum(shares, collections.Counter())))
