"""Hands whole worlds to xdist's workers, in the plan's order, as each worker runs out of cells."""

from collections.abc import Callable
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling


class WorldScheduling(LoadScopeScheduling):  # type: ignore[misc]
    """Keeps the cells of a world together. Any other test is handed out alone, as `--dist load` would."""

    def __init__(self, config: pytest.Config, log: Any, *, is_cell: Callable[[str], bool]) -> None:
        super().__init__(config, log)
        self._is_cell = is_cell
        # xdist would sort by the number of tests, which mixes the targets and has each start again and again.
        config.option.loadscopereorder = False

    def _split_scope(self, nodeid: str) -> str:
        return nodeid.rpartition("::")[0] if self._is_cell(nodeid) else nodeid

    def _pending_of(self, workload: dict[str, dict[str, bool]]) -> int:
        """xdist asks after every test, and would count through all that the worker has ever run."""
        for scope in [scope for scope, tests in workload.items() if all(tests.values())]:
            del workload[scope]
        return int(super()._pending_of(workload))

    def remove_node(self, node: Any) -> str | None:
        """Return the test that a lost worker was running. It is not run again, lest it end every worker in turn."""
        for tests in self.assigned_work[node].values():
            for nodeid in tests:
                if not tests[nodeid]:
                    tests[nodeid] = True
                    super().remove_node(node)
                    return str(nodeid)
        super().remove_node(node)
        return None
