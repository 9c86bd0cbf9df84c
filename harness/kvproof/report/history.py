"""What the dashboard keeps of a lineage while its runs go by: a few numbers for each, and the latest verdicts."""

from collections import deque
from dataclasses import dataclass

from markupsafe import Markup

from kvproof.archive.triage import Triage
from kvproof.model.record import WORST_FIRST, Run, RunRecord, Verdict
from kvproof.report import news, plot, summary
from kvproof.report.summary import Headline

WINDOW_RUNS = 30


@dataclass(frozen=True)
class Night:
    """One run, in brief."""

    page: str  # below the site's folder
    run: Run
    top: Headline
    gist: str
    regressions: int
    marks: dict[str, str]  # what sets it apart from the run before, beside its results


@dataclass(frozen=True)
class Row:
    name: str
    verdicts: list[str]  # newest first; "none" where a run has no result

    @property
    def present(self) -> str:
        return " ".join(sorted(set(self.verdicts)))


def _rows(window: deque[dict[str, Verdict]]) -> list[Row]:
    names = sorted({name for column in window for name in column})
    return [Row(name, [column.get(name, "none") for column in window]) for name in names]


def _urgency(row: Row) -> tuple[int, int]:
    """Rank the most recent trouble first, and a failure before a lost cell. (WINDOW_RUNS, 0) means no trouble."""
    judged_until = max((age for age, verdict in enumerate(row.verdicts) if verdict not in ("skip", "none")), default=-1)
    for age, verdict in enumerate(row.verdicts[: judged_until + 1]):
        if verdict in ("fail", "error", "warn"):
            return age, WORST_FIRST.index(verdict)
        if verdict in ("skip", "none"):
            return age, len(WORST_FIRST)
    return (WINDOW_RUNS - 1, len(WORST_FIRST) + 1) if "known" in row.verdicts else (WINDOW_RUNS, 0)


class History:
    """A lineage's runs, oldest first. Its size grows with the number of runs only by their headers."""

    def __init__(self) -> None:
        self.nights: list[Night] = []
        self._cells: deque[dict[str, Verdict]] = deque(maxlen=WINDOW_RUNS)
        self._worlds: deque[dict[str, Verdict]] = deque(maxlen=WINDOW_RUNS)

    def add(self, record: RunRecord, triage: Triage, page: str) -> None:
        run = record.run
        # Runners that are made afresh each night always have a new name.
        machine = [change for change in triage.changes if change.side == "machine" and change.what != "host"]
        marks = {
            "planted fault": run.fault or "",
            "narrowed selection": run.selection,
            "machine changed": "; ".join(f"{change.what}: {change.before} -> {change.after}" for change in machine),
        }
        marks = {label: words for label, words in marks.items() if words}
        self.nights.append(
            Night(page, run, summary.headline(record, triage), news.gist(triage), triage.regressions, marks)
        )
        self._cells.appendleft({result.id: result.verdict for result in record.results})
        worlds = summary.group_by(
            summary.in_worlds(record.results), lambda r: (r.target, r.kvstore, r.devices, r.workers)
        )
        self._worlds.appendleft({"{}/{}/d{}/w{}".format(*key): summary.Tally(own).worst for key, own in worlds.items()})

    def recent(self) -> list[Night]:
        """Return the runs of the grid's columns, newest first."""
        return self.nights[: -WINDOW_RUNS - 1 : -1]

    def worlds(self) -> list[Row]:
        """Return each world's worst verdict in each recent run; most urgent first."""
        return sorted(_rows(self._worlds), key=_urgency)

    def troubled_cells(self) -> list[Row]:
        """Return the cells that did not simply pass, or simply not apply, in all recent runs; most urgent first."""
        return sorted((row for row in _rows(self._cells) if _urgency(row) < (WINDOW_RUNS, 0)), key=_urgency)

    def trends(self) -> dict[str, Markup]:
        nights = self.nights

        def count(*verdicts: Verdict) -> list[float]:
            return [sum(night.top.tally.counts.get(verdict, 0) for verdict in verdicts) for night in nights]

        charts = {
            "Cells in trouble": [
                plot.Line("fail", count("fail"), plot.RED),
                plot.Line("error", count("error"), plot.PURPLE, dashed=True),
            ],
            "Cells judged": [
                plot.Line("pass", count("pass"), plot.GREEN),
                plot.Line("judged", count("pass", "fail", "known", "warn"), plot.BLUE, dashed=True),
            ],
            "Duration": [plot.Line("seconds", [round(summary.running_s(n.run), 1) for n in nights], plot.BLUE)],
        }
        first, last = (f"{night.run.started_at:%Y-%m-%d}" for night in (nights[0], nights[-1]))
        times = [night.run.started_at.timestamp() for night in nights]
        return {
            title: plot.chart(title, times, lines, ends=(first, last), from_zero=True)
            for title, lines in charts.items()
        }
