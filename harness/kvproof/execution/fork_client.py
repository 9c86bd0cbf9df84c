"""kvproof's end of a fork server, which is a target's or a script's."""

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from kvproof import guest
from kvproof.execution.message_router import Delivery, MessageRouter
from kvproof.execution.processes import Process, describe_exit, tail
from kvproof.guest.channel import Channel
from kvproof.guest.protocol import Message, lower
from kvproof.guest.protocol.control import FORK_SERVER, Broken, EndWorld, Ready, WorldEnded
from kvproof.model.errors import CannotTell

_BOOTSTRAP = Path(guest.__file__).with_name("bootstrap.py")
POLL_S = 0.25


def guest_command(python: str, spec: Message) -> list[str]:
    return [python, str(_BOOTSTRAP), json.dumps(spec, default=lower)]


class ForkClient:
    """Starts the server when it is needed, and again if it has ended. `broken` words each problem as an exception."""

    def __init__(
        self,
        router: MessageRouter,
        command: list[str],
        *,
        variables: Mapping[str, str],
        log: Path,
        deadline_s: float,
        loads: str,
        broken: Callable[[str], CannotTell],
    ) -> None:
        self._router, self._command, self._variables, self._log = router, command, variables, log
        self._deadline_s, self._loads, self._broken = deadline_s, loads, broken
        self._server: tuple[Process, Channel] | None = None

    def start(self) -> Ready:
        while self._router.take(FORK_SERVER, 0) is not None:  # from an earlier one
            pass
        process = Process(self._command, log=self._log, env=self._variables)
        with contextlib.ExitStack() as unless_ready:
            unless_ready.enter_context(process)
            deadline = time.monotonic() + self._deadline_s
            while time.monotonic() < deadline:
                status = process.wait()
                match self._router.take(FORK_SERVER, POLL_S):
                    case Delivery(Ready() as ready, channel=Channel() as channel):
                        self._server = process, channel
                        unless_ready.pop_all()
                        return ready
                    case Delivery(Broken(reason=reason)):
                        raise self._broken(reason)
                    case None if status is not None:
                        raise self._broken(f"its interpreter {describe_exit(status)}:\n{tail(self._log)}")
        raise self._broken(f"{self._loads} did not load in {self._deadline_s:g} s")

    def close(self) -> None:
        if self._server:
            self._server[0].end()
            self._server = None

    def ask(self, request: Message) -> None:
        if self._server is None:
            self.start()
        assert self._server
        try:
            self._server[1].send(request)
        except OSError as error:
            raise self._gone() from error

    def next_message(self, number: int, timeout_s: float) -> Delivery | None:
        """Return a world's next message, or None if there is none in time."""
        deadline = time.monotonic() + timeout_s
        while (delivery := self._router.take(number, min(POLL_S, max(0, deadline - time.monotonic())))) is None:
            if self._server is None or self._server[0].wait() is not None:
                raise self._gone()
            if time.monotonic() >= deadline:
                break
        return delivery

    def end_world(self, number: int) -> list[Delivery]:
        """Kill a world's processes, and wait until they are gone. Return the messages that came meanwhile."""
        late: list[Delivery] = []
        if self._server:
            with contextlib.suppress(CannotTell):
                self.ask(EndWorld(number))
                while delivery := self.next_message(number, self._deadline_s):
                    if isinstance(delivery.message, WorldEnded):
                        return late
                    late.append(delivery)
                self.close()
        return late

    def _gone(self) -> CannotTell:
        self.close()
        return self._broken(f"its interpreter ended unexpectedly:\n{tail(self._log)}")
