"""What a server makes of messages that no worker of its job would send."""

import collections
import random
import secrets

import msgspec
import numpy as np
import pytest
import zmq

import kvref
from kvref import errors
from kvref.cluster import membership, sockets, wire
from kvref.cluster.server import Server

SECRET, OTHER_SECRET = secrets.token_hex(32), secrets.token_hex(32)
ODD_VALUES = [None, True, -1, 0, 1, 2, 2**31, 2**53, 2**63, 0.5, float("nan"), "", "w", "int8", "object", b"", [], {}]


def conversation():
    """A worker's whole life, with each kind of body and form."""
    values, rows = np.ones(6, "float32"), np.array([1], "int64")
    rule = kvref.updates.Rule(kvref.optimizer.create("adam")).to_spec()

    def transfer(write, read, form=None):
        return wire.Transfer(write, read, [wire.Item("w", 0, form)])

    bodies = [
        (wire.Open("dist_sync", True), []),
        (transfer("init", "value", wire.Declaration((2, 3), "float32", 1, 2, 3)), [values]),
        (wire.SetOptimizer(rule["optimizer"]), []),
        (wire.Retune([rule], [("w", 0)]), []),
        (transfer("push", "value", wire.Sum(1)), [values]),
        (transfer("push", "rows", wire.Sum(1, by_rows=True)), [rows, values[:3], rows]),
        (transfer("push", "state", wire.Sum(1, threshold=0.5)), [np.ones(2, "uint8")]),
        (transfer("load", None, wire.Moments(1, ["mean", "var"])), [values, values]),
        (transfer("assign", "value"), [values]),
        (wire.Gather(), [np.ones(2, "uint8")]),
    ]
    messages = [(wire.Request(0, n, n, 0, body, wire.describe(held)), held) for n, (body, held) in enumerate(bodies)]
    stuck, abort = wire.Stuck(0, 0, "", [10], {0: [10]}), wire.Abort(0, 0, wire.Failure("lost", ""))
    messages += [(wire.Probe(0, 1), []), (stuck, []), (abort, [])]
    return [[wire.encode(message), *(array.tobytes() for array in held)] for message, held in messages]


def with_odd_value(draw, data):
    if isinstance(data, list | dict) and data and draw.random() < 0.9:
        place = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
        data[place] = with_odd_value(draw, data[place])
        return data
    return draw.choice(ODD_VALUES)


def damaged(draw, frames):
    header, *rest = frames
    place = draw.randrange(len(header))
    match draw.randrange(6):
        case 0:
            return [header[:place] + draw.randbytes(1) + header[place + 1 :], *rest]
        case 1:
            return [header[:place] + draw.randbytes(draw.randrange(9)), *rest]
        case 2:
            return [header, *(draw.randbytes(draw.choice([len(frame), 5])) for frame in rest[draw.randrange(2) :])]
    return [wire.encode(with_odd_value(draw, msgspec.msgpack.decode(header))), *rest]


def deliver(server, frames):
    message = wire.decode_from_worker(frames[0])
    arrays = wire.arrays_of(message.arrays, frames[1:]) if isinstance(message, wire.Request) else ()
    replies = [reply.message for reply in server.receive(message, arrays)]
    assert all(wire.decode_from_server(wire.encode(reply)) for reply in replies)
    return any(getattr(reply, "failure", None) for reply in replies)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_message_is_refused_or_taken_and_never_brings_the_server_down():
    messages, outcomes = conversation(), collections.Counter()
    sound = Server(workers=1, servers=1)
    assert not any(deliver(sound, frames) for frames in messages[:-2])
    for seed in range(3500):
        draw, server = random.Random(seed), Server(workers=1, servers=1)
        position = draw.randrange(len(messages))
        for frames in messages[:position]:
            deliver(server, frames)
        try:
            outcomes["failed" if deliver(server, damaged(draw, messages[position])) else "taken"] += 1
        except wire.Malformed:
            outcomes["refused"] += 1
        assert not deliver(server, [wire.encode(wire.Probe(0, 1))]), seed
    assert min(outcomes[kind] for kind in ("failed", "taken", "refused")) > 100, outcomes


def test_the_decoders_raise_nothing_but_malformed():
    draw, refused = random.Random(0), 0
    answer = wire.encode(wire.Answer(1, [("float32", 3)], [wire.Moments(1, ["m"])], wire.Failure("lost", "x")))
    samples = [*(frames[0] for frames in conversation()), answer, b"\x91" * 10**5, b"\xdd\xff\xff\xff\xff"]
    for _ in range(10_000):
        header = bytearray(draw.choice(samples))
        for _ in range(draw.randint(1, 3)):
            header[draw.randrange(len(header))] = draw.randrange(256)
        for decode in wire.decode_from_worker, wire.decode_from_server:
            try:
                assert isinstance(decode(bytes(header)), wire.Message)
            except wire.Malformed:
                refused += 1
    assert 10_000 < refused < 20_000


def summing_around(pause):
    def work(rank):
        total = np.ones(3, "float32")
        with kvref.create("dist_sync") as store:
            store.init(0, total)
            pause(rank)
            store.pushpull(0, total)
            store.barrier()  # a request that `pause` slips in does not take the push's place, so that round may end
        return total.tolist()

    return work


def reply_to(frames, *, secret=None, keys=None):
    """Send to this job's server on a new connection. Give its reply, or None if it hangs up."""
    address = membership.current().link.addresses[0]
    with zmq.Context() as context:
        if keys is None:
            socket, monitor = sockets.connect(context, address, secret=secret, liveness_timeout_s=100)
        else:
            socket = context.socket(zmq.DEALER)
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = keys
            monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | sockets.REFUSALS)
            socket.connect(f"tcp://{address}")
        sockets.send_frames(socket, frames)
        ready = sockets.readable([socket, monitor], 100)[0]
        reply = wire.decode_from_server(socket.recv()) if ready is socket else None
        context.destroy(linger=0)
    return reply


def hello(rank, *, protocol=wire.PROTOCOL, workers=2):
    return [wire.encode(wire.Hello(protocol, rank, workers, 1, False))]


def test_bad_messages_from_outside_the_job_are_refused_and_it_goes_on(job):
    def pause(rank):
        if rank:
            return
        for frames, complaint in [
            ([b""], "cannot be read"),
            ([b"\x80\x04nonsense", b"more"], "cannot be read"),
            ([bytes(wire.HEADER_MAX_BYTES + 1)], f"the limit is {wire.HEADER_MAX_BYTES}"),
            ([wire.encode(wire.Abort(1, None, wire.Failure("lost", "")))], "has not joined"),
            (conversation()[4], "has not joined"),
            (hello(1), "rank 1 is not free"),
            (hello(2), "rank 2 is not free"),
            (hello(0, protocol=99), "protocol 99"),
            (hello(0, workers=5), "expects 5 workers"),
        ]:
            assert complaint in reply_to(frames).text
        assert reply_to([b"", bytes(wire.MESSAGE_MAX_BYTES + 1)]) is None

    assert job().run(summing_around(pause)) == [[2, 2, 2]] * 2


def test_an_oversized_request_of_a_worker_fails_its_store_on_every_worker(job):
    def pause(rank):
        if rank == 0:
            half = np.zeros(wire.MESSAGE_MAX_BYTES // 2 + 1, "uint8")
            request = wire.Request(0, 2, 2, 0, wire.Gather(), wire.describe([half, half]))
            membership.current().link.send(0, request, [half, half])

    for outcome in job(transport="tcp").run(summing_around(pause)):  # through a pipe, later requests would overtake it
        assert isinstance(outcome, errors.ClusterError) and f"the limit is {wire.MESSAGE_MAX_BYTES}" in str(outcome)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_with_a_secret_only_its_holders_are_heard(job, transport):
    def pause(rank):
        if rank == 0:
            server_key = sockets._key_pair(SECRET, b"kvref server ")[0]
            assert "is not free" in reply_to(hello(1), secret=SECRET).text
            assert reply_to(hello(1)) is None
            assert reply_to(hello(1), secret=OTHER_SECRET) is None
            assert reply_to(hello(1), keys=(server_key, *zmq.curve_keypair())) is None

    assert job(secret=SECRET, transport=transport).run(summing_around(pause)) == [[2, 2, 2]] * 2


def test_nobody_is_admitted_once_the_authenticator_has_stopped(fork):
    def work():
        listener, context = sockets.Listener("127.0.0.1", 0, secret=SECRET, liveness_timeout_s=100), zmq.Context()
        listener._gate.unbind("inproc://zeromq.zap.01")
        socket, monitor = sockets.connect(context, listener.address, secret=SECRET, liveness_timeout_s=100)
        socket.send(b"let me in")
        return sockets.readable([listener.socket, monitor], 100) == [monitor]

    assert fork(work).outcome() is True


@pytest.mark.parametrize(
    ("ours", "theirs"), [(OTHER_SECRET, SECRET), ("", SECRET), (SECRET, "")], ids=["other", "none", "needless"]
)
def test_a_worker_with_the_wrong_secret_is_told_and_the_right_one_can_still_join(job, ours, theirs):
    running = job(workers=1, secret=theirs)
    outcome = running.worker(0, lambda rank: kvref.init(), KVREF_SECRET=ours).outcome()
    assert isinstance(outcome, errors.PeerLostError) and "KVREF_SECRET" in str(outcome)
    assert running.run(summing_around(lambda rank: None)) == [[1, 1, 1]]


def test_a_server_listens_on_loopback_by_default(job):
    def work(rank):
        kvref.init()
        return membership.current().link.addresses[0]

    assert job(workers=1).run(work)[0].startswith("127.0.0.1:")
