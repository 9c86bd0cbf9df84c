"""A distributed checkpoint fills only the keys that it is given, and an optimizer has no state before it steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from kvproof.guest.protocol.script import Occurrence

from .. import source_lines
from ..observer import Observer
from ..patching import after_import, wrap


def _optimizers(keys: list[str], part: str) -> set[str]:
    """Return the paths under which flattened keys hold this part of an optimizer's `state_dict()`."""
    return {path for path, found, _ in (f".{key}.".partition(f".{part}.") for key in keys) if found}


class Templates:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._unread: dict[str, str] = {}  # by path, the line that last loaded an optimizer without its saved state
        hook = "DefaultLoadPlanner.set_up_planner"
        after_import("torch.distributed.checkpoint", lambda module: wrap(module, hook, self._plan, needed_by=()))
        observer.before_update.append(self._before_update)

    def _plan(self, original: Callable[..., None], planner: Any, *args: Any, **kwargs: Any) -> None:
        original(planner, *args, **kwargs)
        asked = list(map(str, planner.state_dict))
        saved = list(getattr(planner.metadata, "state_dict_metadata", ()))
        for path in _optimizers(asked, "param_groups"):
            self._unread.pop(path, None)
            in_template, in_files = (
                any(f".{key}".startswith(f"{path}.state.") for key in each) for each in (asked, saved)
            )
            if in_files and not in_template:
                self._unread[path] = source_lines.site()

    def _before_update(self, optimizer: Optimizer) -> None:
        if not any(optimizer.state.values()):  # or else it was restored in another way
            for path, site in self._unread.items():
                self._observer.channel.send(Occurrence("state-unread", site, detail=f"{path}.state"[1:]))
        self._unread.clear()
