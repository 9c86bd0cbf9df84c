import copy
import multiprocessing
import os
import signal
import socket
import time

import numpy as np
import pytest

from kvproof.guest.channel import Channel, Record


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
    ):
        far.settimeout(60)
        yield Channel(near), Channel(far)


def test_arrays_arrive_as_they_were_when_queued_even_after_a_refused_message(ends):
    near, far = ends
    first, empty = np.arange(6, dtype="float16").reshape(2, 3), np.zeros((0, 4), "int64")
    with pytest.raises(TypeError, match="cannot send a set"):
        near.queue(arrays=[first], odd={1})
    near.queue(arrays=[first, empty, np.ones(1)])
    first += 1
    near.send(arrays=[first])
    seen = [array for _ in range(2) for array in far.receive().arrays]
    assert [array.tolist() for array in seen] == [[[0, 1, 2], [3, 4, 5]], [], [1], [[1, 2, 3], [4, 5, 6]]]
    assert (seen[0].dtype, seen[1].shape) == (np.float16, (0, 4))


@pytest.mark.parametrize("fate", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(600)])
def test_a_posted_message_arrives_though_its_sender_dies_or_hangs(ends, fate):
    near, far = ends
    sender = multiprocessing.get_context("fork").Process(target=lambda: (near.post(operation=7), fate()))
    sender.start()
    near.connection.close()
    try:
        assert far.receive().operation == 7
    finally:
        sender.kill()
        sender.join()


def test_one_records_attribute_is_not_anothers():
    one, other = Record(rate=1), Record(size=2)
    assert (one.rate, one.rate, Record(rate=3).rate, copy.deepcopy(other).size) == (1, 1, 3, 2)
    assert not hasattr(other, "rate") and other.get("rate") is None
    with pytest.raises(KeyError):
        other["rate"]
