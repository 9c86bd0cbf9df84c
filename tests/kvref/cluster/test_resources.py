"""What is held stays bounded."""

import mmap
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import kvref
from kvref.cluster import layout, membership, shared_memory, wire
from kvref.cluster.client import Call, Client
from kvref.cluster.sequence import WINDOW
from kvref.cluster.server import Server
from kvref.keys import Layout

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and memfd_create")
FLOAT32 = np.dtype("float32")


def holdings(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * mmap.PAGESIZE, len(os.listdir(f"/proc/{pid}/fd"))


@linux
@pytest.mark.nightly
def test_ten_thousand_rounds_take_no_more_memory_or_descriptors(job):
    def rounds(count):
        value = np.zeros(2**15, "float32")
        for _ in range(count // 100):
            with kvref.create("dist_sync") as store:
                store.init(0, value)
                for _ in range(100):
                    store.pushpull(0, value)
            kvref.shutdown()
        with kvref.create("dist_sync") as store:
            return [holdings(pid) for pid in (os.getpid(), running.servers[0].pid)]

    running = job(workers=1)
    ((before, after),) = running.run(lambda rank: (rounds(1000), rounds(10_000)))
    for (bytes_before, descriptors_before), (bytes_after, descriptors_after) in zip(before, after, strict=True):
        assert bytes_after - bytes_before < 100 * 10_000  # a leaked message has more than 100 bytes
        assert descriptors_after <= descriptors_before + 2  # the last connection may be closing


def test_a_worker_sends_no_more_than_the_window_and_a_server_takes_no_more():
    sent = []
    client = Client(0, 1, send=lambda server, message, arrays: sent.append(message), stage=lambda *_: False)
    client.start(0, [Call(0, wire.Close())] * 100)
    assert len(sent) == WINDOW
    with pytest.raises(wire.Malformed, match="may be in flight"):
        Server(workers=1, servers=1).receive(wire.Request(0, WINDOW, 0, 0, wire.Close(), []))


def test_parts_cover_a_key_once_and_stay_under_the_limit():
    draw = random.Random(0)
    for _ in range(300):
        shape = tuple(draw.choice([0, 1, 2, 3, 7, 513, 2**18, 2**18 + 1]) for _ in range(draw.randrange(3)))
        whole, servers, bound = Layout(shape, FLOAT32), draw.randint(1, 3), draw.choice([1, 10**6])
        if whole.size > 2**28:
            continue
        parts = layout.cut("w", whole, servers=servers, big_array_bound=bound)
        assert [part.span.start for part in parts] == [0, *(part.span.stop for part in parts[:-1])]
        assert parts[-1].span.stop == whole.size
        assert max(part.nbytes for part in parts) <= wire.PART_MAX_BYTES
        assert len({part.server for part in parts}) == (min(servers, whole.size) if whole.size >= bound else 1)


@pytest.fixture
def shelf():
    made, offer = shared_memory.create_shelf()
    yield made, lambda: os.fstat(offer.descriptor).st_blocks * 512
    os.close(offer.descriptor)


@linux
def test_a_place_on_the_shelf_is_reused_only_after_its_last_view_has_gone(shelf):
    shelf, _ = shelf
    view = shelf.empty((2**16, 1), FLOAT32).reshape(-1)
    place, other = shelf.offsets([view]), shelf.empty((2**16, 1), FLOAT32)
    assert place and not np.shares_memory(view, other)
    assert shelf.offsets([view[1:], view.copy()]) == {}
    del view
    assert shelf.offsets([shelf.empty((2**16, 1), FLOAT32).reshape(-1)]) == place


@linux
def test_the_shelf_gives_dropped_memory_back_and_keeps_the_rest(shelf):
    shelf, used_bytes = shelf
    arrays = [shelf.empty((2**18,), FLOAT32) for _ in range(40)]
    for number in range(40):
        arrays[number][:] = number
    assert used_bytes() >= 40 * 2**20
    arrays = arrays[::10]
    shelf.tidy()
    assert used_bytes() < 20 * 2**20
    assert [set(np.unique(array)) for array in arrays] == [{0}, {10}, {20}, {30}]


@linux
def test_a_worker_that_cannot_map_the_servers_memory_falls_back_to_tcp(job):
    def work(rank):
        if rank:
            attach = shared_memory.attach
            shared_memory.attach = lambda slots, shelf: attach(wire.Offer(slots.process, slots.descriptor, b""), shelf)
        total = np.full(2**20, rank + 1, "float32")
        with kvref.create("dist_sync") as store:
            store.init(0, total)
            store.pushpull(0, total)
        return membership.current().link.slots[0] is not None, total.min(), total.max()

    assert job().run(work) == [(True, 3, 3), (False, 3, 3)]
