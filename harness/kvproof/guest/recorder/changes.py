"""Tells kvproof of each way in which the script runs otherwise than it would by itself. The report lists them all."""

from __future__ import annotations

from collections.abc import Callable

from kvproof.guest.protocol.script import Change

_noted: dict[str, Change] = {}
_listeners: list[Callable[[Change], None]] = []


def note_change(what: str, *, may_crash: bool = False) -> None:
    """Call this where the change is really made, as often as you like. `what` is a clause: "torch.compile was off".

    `may_crash` says that a correct script can crash on it, so that no later crash is held against the script.
    """
    if what not in _noted:
        _noted[what] = Change(what, may_crash)
        for listener in _listeners:
            listener(_noted[what])


def report_to(listener: Callable[[Change], None]) -> None:
    """Pass on the changes so far, and all later ones, to this listener alone."""
    _listeners[:] = [listener]
    for change in _noted.values():
        listener(change)
