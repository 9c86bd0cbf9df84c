"""The process that imports a target's framework once, forks the members of its worlds, and kills them."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvproof.guest import cuda, member, ports, vetting
from kvproof.guest.channel import Channel, dial
from kvproof.guest.contract import ContractError, Driver, World
from kvproof.guest.protocol.control import (
    FORK_SERVER,
    AboutWorld,
    Broken,
    Describe,
    EndWorld,
    Exited,
    GuestSpec,
    Ready,
    StartWorld,
    WorldEnded,
)

_CUDA_TOO_EARLY = (
    "it started CUDA on import, or in preload(), helpers() or variables(), and no process that is forked after that "
    "can use a GPU. Leave that import or call to join()."
)


def _explain(error: BaseException) -> str:
    if isinstance(error, ContractError):
        return f"the driver breaks the contract: {error}"
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. Install it in that interpreter, or name another one (--python)."
    return "".join(traceback.format_exception(type(error), error, error.__traceback__, limit=-4)).strip()


class _Child(NamedTuple):
    number: int  # of its world
    name: str
    rank: int | None  # None: a helper


class _ForkServer:
    def __init__(self, spec: GuestSpec, channel: Channel, driver: Driver) -> None:
        self._spec, self._channel, self._driver = spec, channel, driver
        self._children: dict[int, _Child] = {}  # by pid
        self._claims: dict[int, ports.Claim] = {}  # by world's number
        self._wakeups, self._notify = os.pipe()
        os.set_blocking(self._notify, False)
        signal.set_wakeup_fd(self._notify)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def _fork(self, child: _Child, log: str, variables: Mapping[str, str], work: Callable[[], object]) -> None:
        if type(self._driver).gpus is not Driver.gpus and cuda.is_started():
            raise ContractError(_CUDA_TOO_EARLY)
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
            for claim in self._claims.values():
                claim.release()
            output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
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

    def _describe(self, request: Describe) -> None:
        def work() -> None:  # in a child, since asking about GPUs spoils a process for forking
            channel = dial(self._spec.contact, request.number, 0)
            try:
                channel.send(vetting.describe(self._driver))
            except Exception as error:
                channel.send(Broken(request.number, _explain(error)))
            channel.receive()

        self._fork(_Child(request.number, "rank 0", 0), request.log, {}, work)

    def _start(self, request: StartWorld) -> None:
        claim = self._claims[request.number] = ports.Claim(request.world.ranks + 4)
        world = World(rank=0, ports=claim.ports, **vars(request.world))
        for name, variables in self._driver.helpers(world).items():
            work = partial(member.assist, self._spec, self._driver, world, name)
            self._fork(_Child(request.number, name, None), request.log, variables, work)
        for rank in range(world.ranks):
            own = replace(world, rank=rank)
            work = partial(member.play, self._spec, self._driver, own, request.number)
            self._fork(_Child(request.number, f"rank {rank}", rank), request.log, self._driver.variables(own), work)

    def _end(self, request: EndWorld) -> None:
        doomed = [pid for pid, child in self._children.items() if child.number == request.number]
        for pid in doomed:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)
            del self._children[pid]
        if request.number in self._claims:
            self._claims.pop(request.number).release()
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
            if isinstance(request, Describe):
                self._describe(request)
            elif isinstance(request, StartWorld):
                self._start(request)
            elif isinstance(request, EndWorld):
                self._end(request)
            else:
                raise ValueError(f"a fork server takes no {type(request).__name__}")
        except Exception as error:
            self._channel.send(Broken(request.number, _explain(error)))

    def run(self) -> None:
        while True:
            ready, _, _ = select.select([self._channel.connection.fileno(), self._wakeups], [], [])
            if self._wakeups in ready:
                self._reap()
                continue
            self._channel.fill()
            for request in iter(self._channel.take, None):
                assert isinstance(request, AboutWorld)
                self._obey(request)


def serve(spec: GuestSpec) -> None:
    channel = dial(spec.contact, FORK_SERVER, 0)
    try:
        driver = vetting.load_driver(spec.driver, launched=spec.launched)
        driver.preload()
    except Exception as error:
        channel.send(Broken(FORK_SERVER, _explain(error)))
        channel.receive()
        return
    gc.freeze()  # a child's collector would otherwise copy every page of the framework
    gc.set_threshold(10_000)  # and would run many times while it reads one scenario
    channel.send(Ready())
    with contextlib.suppress(EOFError):
        _ForkServer(spec, channel, driver).run()
