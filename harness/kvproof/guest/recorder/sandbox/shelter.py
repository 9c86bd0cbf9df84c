"""The part of a protection that lives in Python. Unlike the kernel's part, a new interpreter does not inherit it."""

from __future__ import annotations

from kvproof.guest.protocol.script import Shelter

from . import crossings, namespaces
from .redirection import Redirection
from .shadow import Shadow


def apply(shelter: Shelter) -> None:
    if shelter.shadow:
        Redirection(Shadow(shelter.shadow, shared=shelter.shared, exempt=shelter.writable))
    if shelter.unmapped_groups:
        namespaces.bridge_groups(shelter.unmapped_groups)
    if shelter.mount_points:
        crossings.bridge(shelter.mount_points)
