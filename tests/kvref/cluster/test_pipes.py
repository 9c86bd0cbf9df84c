"""Short messages between a worker and a server on one host."""

import contextlib
import os
import select
import sys

import numpy as np
import pytest

import kvref
from kvref.cluster import membership, pipes, sockets, wire

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def pair():
    with contextlib.closing(pipes.create()) as server, contextlib.closing(pipes.attach(server.offers())) as worker:
        yield server, worker


def test_messages_arrive_whole_and_in_order_however_the_reads_cut_them(pair, monkeypatch):
    server, worker = pair
    monkeypatch.setattr(pipes, "_READ_BYTES", 7)
    sent = [bytes([size]) * size for size in (0, 1, 5, 6, 200, 3)]
    assert all(map(worker.send, sent)) and server.send(b"back")
    assert [header for _ in range(40) for header in server.receive()] == sent
    assert worker.receive() == [b"back"]


def test_a_long_message_and_a_full_pipe_are_declined_and_lose_nothing(pair):
    server, worker = pair
    assert not worker.send(bytes(select.PIPE_BUF))
    accepted = next(count for count in range(10**6) if not worker.send(bytes(1000)))
    assert [header for _ in range(accepted) for header in server.receive()] == [bytes(1000)] * accepted


def test_a_descriptor_that_is_not_the_offered_pipe_is_left_alone(pair, tmp_path):
    reads, writes = pair[0].offers()
    with open(tmp_path / "file", "w") as file:
        assert pipes.attach((reads, wire.Offer(os.getpid(), file.fileno(), file.name.encode()))) is None
    assert pipes.attach((reads, wire.Offer(os.getpid(), reads.descriptor, writes.token))) is None


@pytest.mark.parametrize("declined", [0, 3, 1], ids=["never", "now-and-then", "always"])
def test_a_job_gives_the_same_sums_whichever_way_its_messages_go(job, declined):
    def meddle():
        send, sent = pipes.Pipes.send, []
        pipes.Pipes.send = lambda *both: (sent.append(0), not declined or len(sent) % declined)[1] and send(*both)

    def work(rank):
        meddle()
        values = [np.full(2**19, rank + 1, "float32") for _ in range(12)]
        with kvref.create("dist_sync") as store:
            store.init(list(range(12)), values)
            through_sockets, send = [], sockets.send_frames
            sockets.send_frames = lambda *both: (through_sockets.append(0), send(*both))
            for _ in range(3):
                store.pushpull(list(range(12)), values)
        return set(np.unique(values)), bool(through_sockets), all(membership.current().link._pipes)

    running = job(serve=lambda rank: (meddle(), kvref.cluster.serve())[1])
    assert running.run(work) == [({12}, bool(declined), True)] * 2
