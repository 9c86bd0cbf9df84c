"""A process that imports a framework once, forks the processes that kvproof asks for, and kills them."""

from __future__ import annotations

import abc
import contextlib
import gc
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvproof.guest.channel import Channel
from kvproof.guest.protocol.control import AboutWorld, Broken, EndWorld, Exited, Ready, WorldEnded


class Child(NamedTuple):
    number: int  # of its world
    name: str
    rank: int | None  # None: a helper, or a launcher


def explain(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install it in that interpreter, or name another one (--python)."
    return "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-4)).strip()


class ForkServer(abc.ABC):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._children: dict[int, Child] = {}  # by pid
        self._wakeups, self._notify = os.pipe()

    @abc.abstractmethod
    def start(self, request: AboutWorld) -> None:
        """Fork what the request asks for. An exception is reported as `Broken`."""

    @abc.abstractmethod
    def release(self, number: int) -> None:
        """Give up what was held for a world, whose processes have been killed."""

    def explain(self, error: BaseException) -> str:
        return explain(error)

    def fork(self, child: Child, log: str, variables: Mapping[str, str], work: Callable[[], object]) -> None:
        variables = {key: str(value) for key, value in variables.items()}
        sys.stdout.flush()
        sys.stderr.flush()
        pid = os.fork()
        if pid:
            with contextlib.suppress(OSError):  # the child does the same, whichever runs first
                os.setpgid(pid, pid)
            self._children[pid] = child
            return
        status = 1
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for descriptor in (self._channel.connection.detach(), self._wakeups, self._notify):
                os.close(descriptor)
            output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            os.environ.update(variables)
            work()
            status = 0
        except SystemExit as stop:
            status = 1 if stop.code else 0
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)

    def _end(self, request: EndWorld) -> None:
        doomed = [pid for pid, child in self._children.items() if child.number == request.number]
        for pid in doomed:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)
            del self._children[pid]
        self.release(request.number)
        self._channel.send(WorldEnded(request.number))

    def _reap(self) -> None:
        os.read(self._wakeups, 4096)
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # what it left behind
                child = self._children.pop(pid)
                code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                self._channel.send(Exited(child.number, child.name, child.rank, code))

    def _obey(self, request: AboutWorld) -> None:
        try:
            if isinstance(request, EndWorld):
                self._end(request)
            else:
                self.start(request)
        except Exception as error:
            self._channel.send(Broken(request.number, self.explain(error)))

    def serve(self, ready: Ready) -> None:
        """Tell kvproof that the imports are done, and obey it until it hangs up."""
        gc.freeze()  # a child's collector would otherwise copy every page of the framework
        os.set_blocking(self._notify, False)
        signal.set_wakeup_fd(self._notify)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._channel.send(ready)
        with contextlib.suppress(EOFError):
            while True:
                readable, _, _ = select.select([self._channel.connection.fileno(), self._wakeups], [], [])
                if self._wakeups in readable:
                    self._reap()
                    continue
                self._channel.fill()
                for request in iter(self._channel.take, None):
                    assert isinstance(request, AboutWorld)
                    self._obey(request)


def refuse(channel: Channel, message: Ready | Broken) -> None:
    """Say why this server will fork nothing, and wait to be ended."""
    channel.send(message)
    with contextlib.suppress(EOFError):
        channel.receive()
