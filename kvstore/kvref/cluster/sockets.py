"""ZeroMQ sockets with kvref's rules: loopback unless there is a secret, bounded frames, and heartbeats."""

import atexit
import functools
import hashlib
import ipaddress
import socket as system_socket
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import zmq
import zmq.utils.garbage
from zmq.utils import z85

from kvref.cluster import forks
from kvref.cluster.pipes import Pipes
from kvref.cluster.wire import MESSAGE_MAX_BYTES
from kvref.errors import ClusterError

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]
Source = Socket | Pipes

LOOPBACK = "127.0.0.1"
SECRET_MIN_CHARACTERS = 32
LIVENESS_DEADLINES_MAX = 64
_QUEUE_MAX_MESSAGES = 64
_FRAMES_IN_FLIGHT_BYTES = 24 * 2**20
_ZAP_DOMAIN = b"kvref"
_SEND_LAST = int(zmq.NOBLOCK)
_SEND_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)
_MILLISECONDS_MAX = 2**31 - 1
_HANDSHAKE_MIN_MS = 30_000  # libzmq's default
REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


def resolve(host: str) -> str:
    try:
        return system_socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise ClusterError(f"cannot find an IPv4 address for the host {host!r}: {error}") from error


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def own_address_towards(host: str) -> str:
    """Return the address of this machine that `host` would see. No packet is sent."""
    if is_loopback(host):
        return LOOPBACK
    with system_socket.socket(type=system_socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((resolve(host), 1))
        except OSError as error:
            raise ClusterError(f"no route to the host {host!r}: {error}. Set KVREF_HOST.") from error
        return str(probe.getsockname()[0])


def demand_secret(host: str, secret: str | None) -> None:
    if secret is None and not is_loopback(host):
        raise ClusterError(
            f"{host} is not a loopback address, so every process of the job needs the same KVREF_SECRET. "
            "Make one with `kvref secret`."
        )


def _key_pair(secret: str, label: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.sha256(label + secret.encode(errors="surrogateescape")).digest())
    return zmq.curve_public(private), private


@functools.cache
def _keep_frames_mapped() -> None:
    """Once glibc has seen so large a block freed, it stops unmapping frames only to fault their pages in again."""
    bytes(_FRAMES_IN_FLIGHT_BYTES)


def _new_socket(context: Context, kind: int) -> Socket:
    _keep_frames_mapped()
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MESSAGE_MAX_BYTES
    socket.sndhwm = socket.rcvhwm = _QUEUE_MAX_MESSAGES
    return socket


def _set_liveness(socket: Socket, liveness_timeout_s: float) -> None:
    """Set the deadline for the connections that come of the socket's later calls to `bind` and `connect`."""
    # libzmq's own thread answers these, so a busy peer stays alive and a frozen or unreachable one does not.
    timeout_ms = int(min(liveness_timeout_s * 1000, _MILLISECONDS_MAX))
    socket.heartbeat_ivl = max(1, timeout_ms // 10)
    socket.heartbeat_timeout = max(1, timeout_ms - timeout_ms // 10)
    socket.handshake_ivl = max(timeout_ms, _HANDSHAKE_MIN_MS)


def at_exit(handler: Callable[[], None], *, sends_arrays: bool) -> None:
    """Run `handler` at exit, while sockets still work.

    pyzmq frees uncopied frames through a thread that its own exit handler ends. After that, sending such a frame
    raises and freeing one may crash. Handlers run in reverse, so this module's import has registered that one first.
    """
    if sends_arrays:
        zmq.Frame(b"start", copy=False)  # starts that thread, which Python 3.12 would refuse to do at exit
    atexit.register(handler)


def send_frames(socket: Socket, frames: Sequence[Any]) -> None:
    """Queue a message without copying its large frames. A full queue drops it, which sequence numbers repair."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _SEND_MORE, copy=False)
        socket.send(frames[-1], _SEND_LAST, copy=False)
    except zmq.Again:
        pass


def receive_frames(socket: Socket) -> list[zmq.Frame]:
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


def readable(watched: Sequence[Source], timeout_s: float) -> list[Source]:
    """Wait until some sockets or pipes can be read, and give them in order. Give none once the time is up."""
    timeout_ms = int(min(timeout_s * 1000 + 1, _MILLISECONDS_MAX))
    ready: list[tuple[Any, int]] = zmq.zmq_poll([(source, _READABLE) for source in watched], timeout_ms)
    by_name = {source.fileno() if type(source) is Pipes else source: source for source in watched}
    return [by_name[name] for name, _ in ready]  # pyzmq gives a pipe back as its descriptor


def events(monitor: Socket) -> Iterator[tuple[int, int]]:
    """Yield each waiting event of a socket's monitor, with its value (mostly a file descriptor)."""
    while monitor.poll(0):
        yield struct.unpack("=HI", monitor.recv_multipart()[0])


def connect(context: Context, address: str, *, secret: str | None, liveness_timeout_s: float) -> tuple[Socket, Socket]:
    """Return a socket that keeps trying to reach `host:port`, and a monitor of its refusals and disconnections."""
    host, _, port = address.rpartition(":")
    demand_secret(host, secret)
    socket = _new_socket(context, zmq.DEALER)
    _set_liveness(socket, liveness_timeout_s)
    socket.reconnect_ivl, socket.reconnect_ivl_max = 10, 500
    if secret is not None:
        socket.curve_serverkey = _key_pair(secret, b"kvref server ")[0]
        socket.curve_publickey, socket.curve_secretkey = _key_pair(secret, b"kvref client ")
    monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | REFUSALS)
    forks.connecting[socket] = place = resolve(host), int(port)
    socket.connect("tcp://{}:{}".format(*place))
    return socket, monitor


class Listener:
    """A listening socket in a context of its own. With a secret, it admits only those who hold the same one.

    ZeroMQ fixes the liveness deadline of a port as it binds, so the socket listens on one port for each deadline.
    """

    def __init__(self, host: str, port: int, *, secret: str | None, liveness_timeout_s: float) -> None:
        demand_secret(host, secret)
        self._context: Context = zmq.Context()
        self.socket = _new_socket(self._context, zmq.ROUTER)
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._polled = [self.monitor, self.socket]
        if secret is not None:
            self._client_key = z85.decode(_key_pair(secret, b"kvref client ")[0])
            self._gate = self._context.socket(zmq.REP)
            self._gate.bind("inproc://zeromq.zap.01")
            self._polled.append(self._gate)
            self.socket.curve_secretkey = _key_pair(secret, b"kvref server ")[1]
            self.socket.curve_server = True
            # Without these two, libzmq admits everyone whenever nobody answers at the gate.
            self.socket.zap_domain = _ZAP_DOMAIN
            self.socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._host = resolve(host)
        self._ports: dict[float, int] = {}
        forks.listening[self.socket] = set()
        try:
            self.address = f"{self._host}:{self.port_for(liveness_timeout_s, wanted=port)}"
        except ClusterError:
            self.close()
            raise

    def port_for(self, liveness_timeout_s: float, *, wanted: int = 0) -> int:
        """Give the port whose connections have this deadline. A new one is `wanted`, or else any that is free."""
        if liveness_timeout_s not in self._ports:
            if len(self._ports) == LIVENESS_DEADLINES_MAX:
                raise ClusterError(f"a job can use {LIVENESS_DEADLINES_MAX} different values of liveness_timeout_s")
            _set_liveness(self.socket, liveness_timeout_s)
            try:
                self.socket.bind(f"tcp://{self._host}:{wanted or '*'}")
            except zmq.ZMQError as error:
                raise ClusterError(
                    f"cannot listen on {self._host}:{wanted}: {error}. See KVREF_HOST and KVREF_RENDEZVOUS."
                ) from error
            port = self._ports[liveness_timeout_s] = int(self.socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            forks.listening[self.socket].add((self._host, port))
        return self._ports[liveness_timeout_s]

    def wait(self, timeout_s: float, pipes: Iterable[Pipes] = ()) -> list[Source]:
        """Return those of `pipes`, `monitor` and `socket` that can be read. Newcomers are admitted or refused here."""
        ready = []
        for source in readable([*pipes, *self._polled], timeout_s):
            if source is self.socket or source is self.monitor or isinstance(source, Pipes):
                ready.append(source)
            else:
                version, ticket, _, _, _, mechanism, *credentials = self._gate.recv_multipart()
                admitted = mechanism == b"CURVE" and credentials == [self._client_key]
                self._gate.send_multipart([version, ticket, b"200" if admitted else b"400", b"", b"", b""])
        return ready

    def close(self, *, linger_s: float = 0) -> None:
        self.socket.disable_monitor()
        self._context.destroy(linger=int(linger_s * 1000))
