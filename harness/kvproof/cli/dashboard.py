"""`kvproof dashboard`: write a static site from an archive."""

import argparse
import sys
from datetime import UTC, datetime, timedelta

from kvproof.archive.store import Archive
from kvproof.matrix.flags import path
from kvproof.model.errors import UsageError
from kvproof.report.dashboard import write_dashboard
from kvproof.report.text import counted, one_line

_MOST_HOURS = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", type=path, metavar="ARCHIVE", help="the folder given to --archive")
    parser.add_argument("--out", required=True, type=path, metavar="DIR", help="where the site goes")
    parser.add_argument(
        "--stale-hours", type=float, default=36, metavar="H", help="warn when the last run is older (default: 36)"
    )


def main(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.stale_hours <= _MOST_HOURS:
        raise UsageError(f"--stale-hours is {arguments.stale_hours:g}; it must be above 0 and at most {_MOST_HOURS:,}.")
    archive, stale_after = Archive(arguments.archive), timedelta(hours=arguments.stale_hours)
    runs = write_dashboard(archive, arguments.out, now=datetime.now(UTC), stale_after=stale_after)
    for problem in archive.problems:
        print(f"kvproof: passed over {one_line(problem, 1000)}", file=sys.stderr)
    print(f"Dashboard of {counted(runs, 'run')}: {one_line(str(arguments.out / 'index.html'), 4096)}")
    return 0
