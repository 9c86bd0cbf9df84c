import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

from kvproof.guest.channel import Channel
from kvproof.guest.protocol.play import Go, Observed, Progress


def observed(value):
    return Observed(0, 0, "value", value)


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
        near.queue(observed([first, {1}]))
    near.queue(observed([first, empty, np.ones(1)]))
    first += 1
    near.send(observed([first]))
    seen = [array for _ in range(2) for array in far.receive().value]
    assert [array.tolist() for array in seen] == [[[0, 1, 2], [3, 4, 5]], [], [1], [[1, 2, 3], [4, 5, 6]]]
    assert (seen[0].dtype, seen[1].shape) == (np.float16, (0, 4))


@pytest.mark.parametrize("fate", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(600)])
def test_a_posted_message_arrives_though_its_sender_dies_or_hangs(ends, fate):
    near, far = ends
    sender = multiprocessing.get_context("fork").Process(target=lambda: (near.post(Progress(7)), fate()))
    sender.start()
    near.connection.close()
    try:
        assert far.receive().operation == 7
    finally:
        sender.kill()
        sender.join()


@pytest.mark.parametrize("name", ["play.Go", "array", "bytes", "dict", "unknown"])
def test_a_users_dict_is_never_taken_for_a_message(ends, name):
    near, far = ends
    sent = observed([{"$": name}, {"inner": [[{"$": {"$": name}, "items": b"raw"}]]}, f'{{"$": "{name}"}}'])
    near.send(sent)
    assert far.receive() == sent


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        (b'{"$": "play.Progress", "operation": 1, "opertaion": 1}', "unexpected keyword argument 'opertaion'"),
        (b'{"$": "play.Progress"}', "missing 1 required"),
        (b'{"$": "play.Regress"}', "malformed message 'play.Regress'"),
        (b'{"operation": 1}', "in place of a message"),
        (b'{"$": "play.Played"}', "expected the message Go"),
    ],
)
def test_a_message_that_is_not_as_defined_is_refused(ends, header, complaint):
    near, far = ends
    near.connection.sendall(struct.pack("<IQ", len(header), 0) + header)
    with pytest.raises(ValueError, match=complaint):
        far.expect(Go)


def test_the_channel_and_every_message_work_without_numpy(ends):
    near, far = ends
    program = """
import importlib, pkgutil, socket, sys
sys.modules["numpy"] = None
from kvproof.guest import channel, protocol
for module in pkgutil.iter_modules(protocol.__path__, "kvproof.guest.protocol."):
    importlib.import_module(module.name)
end = channel.Channel(socket.socket(fileno=int(sys.argv[1])))
end.send(end.receive())
"""
    sent, descriptor = observed({"raw": b"\xff"}), near.connection.fileno()
    far.send(sent)
    subprocess.run([sys.executable, "-c", program, str(descriptor)], pass_fds=[descriptor], check=True, timeout=60)
    assert far.receive() == sent
