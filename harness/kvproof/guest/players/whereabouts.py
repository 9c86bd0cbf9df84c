"""Tells kvproof where a rank's arrays are, from which alone it names a cell's device mode."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping

from kvproof.guest import cuda
from kvproof.guest.channel import Channel
from kvproof.guest.contract import ContractError, Unobservable, World
from kvproof.guest.protocol.play import Located


class Whereabouts:
    """For one scenario. Where the world has no card, it asks and tells nothing."""

    def __init__(self, channel: Channel, world: World, *, launched: bool) -> None:
        self._channel, self._world = channel, world
        self._host = f"{platform.node()}:" if launched else ""
        self._told: dict[int, int | None] = {}
        self._has_arrays = False

    def _tell(self, cards: Mapping[int, int | None]) -> None:
        for device, card in cards.items():
            if self._told.get(device, -1) != card:
                self._told[device] = card
                name = cuda.CPU if card is None else self._host + cuda.identity_of(card)
                self._channel.post(Located(device, name))

    def note(self, ask: Callable[[], Mapping[int, int | None]]) -> None:
        """`ask` gives the card of some of this process's devices, as the driver sees it."""
        if not self._world.gpus:
            return
        self._has_arrays = True
        try:
            cards = ask()
        except Unobservable:
            return
        for card in cards.values():
            if card is not None and not (type(card) is int and card >= 0):
                raise ContractError(f"it named the GPU {card!r}, and a CUDA ordinal or None is expected")
        self._tell(cards)

    def finish(self) -> None:
        """Where the driver has not said, go by the cards on which this process holds memory."""
        if self._world.gpus and not self._told:
            devices, used = range(self._world.devices), cuda.cards_in_use()
            if used or self._has_arrays:
                self._tell({device: used[device % len(used)] if used else None for device in devices})
