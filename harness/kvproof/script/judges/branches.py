"""Finds, in the lines that two ranks ran, the branch at which they part for good.

The two are followed side by side. Where they differ, the one that is further back in the code goes on until they are
at one line again. A detour is harmless if both have then been to as many collectives and steps, or are so later.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvproof.guest.protocol.decisions import LinesRun
from kvproof.script.judges.parting import Meeting, Meetings, Pair
from kvproof.script.recording import Trace

_RETURN = ""
_STEPS_TO_ACT = 2  # within which a library acts on a flag


class Line(NamedTuple):
    site: str
    depth: int

    @property
    def number(self) -> int:
        return int(self.site.rpartition(":")[2])


@dataclass(frozen=True)
class Decision:
    site: str
    step: int  # how many came before it
    ways: str  # where each rank went from there
    is_direct: bool = True  # else they parted inside a library, soon after it


class _Path:
    """One rank's lines and meetings, and how far they have been followed."""

    def __init__(self, number: int, rank: Trace, meetings: Meetings) -> None:
        self.number, self.at, self.steps = number, 0, 0
        self.met: list[Meeting] = []
        self.items: list[Line | Meeting] = []
        for event in rank.log:
            if isinstance(event, LinesRun):
                self.items += map(Line, event.sites, event.depths)
            elif meeting := meetings.of(event):
                if self.items:
                    self.items.append(meeting)
                else:
                    self.steps += meeting.what.endswith("step")
        self._stack: list[Line] = []
        self._ways: dict[str, set[str]] = {}  # by line: those that have come next in its function
        self.new_turns: list[tuple[int, Line, Decision]] = []  # from a line that had always led elsewhere

    @property
    def next(self) -> Line | Meeting | None:
        return self.items[self.at] if self.at < len(self.items) else None

    def advance(self, *, alone: bool) -> None:
        item = self.items[self.at]
        self.at += 1
        if isinstance(item, Meeting):
            self.met.append(item)
            self.steps += item.what.endswith("step")
            return
        while self._stack and self._stack[-1].depth > item.depth:
            self._ways.setdefault(self._stack.pop().site, set()).add(_RETURN)
        if self._stack and self._stack[-1].depth == item.depth and (before := self._stack.pop()) != item:
            ways = self._ways.setdefault(before.site, set())
            if alone and ways and item.site not in ways:
                decision = Decision(before.site, self.steps, f"rank {self.number} alone goes on to {item.site}")
                self.new_turns.append((self.at, before, decision))
            ways.add(item.site)
        self._stack.append(item)


def _progress(item: Line | Meeting | None, branch: Line) -> tuple[float, ...]:
    """Order what can follow a branch: calls, then the lines below it, a jump back to an enclosing loop, a return."""
    if not isinstance(item, Line):
        return (float("-inf" if item else "inf"),)
    back = item.depth == branch.depth and item.number < branch.number
    return (-item.depth, back, -item.number if back else item.number)


def _way(path: _Path, branch: Line) -> str:
    item = path.next
    if isinstance(item, Line) and item.depth == branch.depth:
        return f"rank {path.number} goes on to {item.site}"
    return f"rank {path.number} leaves the {'function' if item else 'script'}"


class _Walk:
    def __init__(self, one: _Path, other: _Path) -> None:
        self._paths = one, other
        self._matched = 0  # meetings
        self._branch: Line | None = None  # the last line that both ran
        self._open: Decision | None = None  # since which they have not been to the same meetings
        self._recent: Decision | None = None  # the last turn that a rank took alone, and for the first time

    def _have_clashed(self) -> bool:
        one, other = self._paths
        while self._matched < min(len(one.met), len(other.met)):
            if one.met[self._matched] != other.met[self._matched]:
                return True
            self._matched += 1
        return False

    def decision(self) -> Decision | None:
        one, other = self._paths
        apart = False  # at the last line that both ran. Ranks that were stopped at one step end level all the same
        while (one.next or other.next) and not self._have_clashed():
            if one.next != other.next:
                if self._branch is None:
                    return None
                self._detour(self._branch)
                continue
            apart = len(one.met) != len(other.met)
            if not apart:
                self._open = None
            if isinstance(one.next, Line):
                self._branch = one.next
            one.advance(alone=False)
            other.advance(alone=False)
        return self._open if apart or self._have_clashed() or len(one.met) != len(other.met) else None

    def _detour(self, branch: Line) -> None:
        one, other = paths = self._paths
        # Else they part inside what the line calls, as when a library acts on a flag that one rank has set.
        is_branch = all(
            path.next is None
            or (isinstance(path.next, Line) and branch != path.next and path.next.depth <= branch.depth)
            for path in paths
        )
        found = Decision(branch.site, min(one.steps, other.steps), ", and ".join(_way(path, branch) for path in paths))
        starts, earlier = [path.at for path in paths], self._recent
        while (one.next or other.next) and not (one.next == other.next and isinstance(one.next, Line)):
            min(paths, key=lambda path: _progress(path.next, branch)).advance(alone=True)
        for path, start in zip(paths, starts, strict=True):
            until = next((at for at in range(start, path.at) if isinstance(path.items[at], Meeting)), path.at)
            turns = [(line, turn) for at, line, turn in path.new_turns if at <= until]
            self._recent = turns[-1][1] if turns else self._recent
            path.new_turns.clear()
            # A block that one rank always runs alone may hold the real decision, such as a `break`.
            inner = [turn for line, turn in turns if line.depth == branch.depth and line != branch]
            if inner and all(line != branch for line, _ in turns):
                found = inner[-1]
        if not is_branch:
            is_near = earlier is not None and found.step - earlier.step <= _STEPS_TO_ACT
            found = replace(earlier, is_direct=False) if earlier and is_near else replace(found, site="")
        self._open = self._open or found


def decision(ranks: Sequence[Trace], pair: Pair) -> Decision | None:
    """Return None if the lines do not show one."""
    meetings = Meetings(ranks, pair)
    found = _Walk(*(_Path(number, ranks[number], meetings) for number in pair)).decision()
    return found if found and found.site else None
