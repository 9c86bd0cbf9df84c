"""`kvproof dashboard`: write a static site from an archive."""

import argparse
import sys
from datetime import UTC, datetime

from kvproof.archive.store import Archive
from kvproof.config.flags import hours, path
from kvproof.report.dashboard import write_dashboard
from kvproof.report.text import counted, one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", type=path, metavar="ARCHIVE", help="the folder given to --archive")
    parser.add_argument("--out", required=True, type=path, metavar="DIR", help="where the site goes")
    parser.add_argument(
        "--stale-hours", type=hours, default="36", metavar="H", help="warn when the last run is older (default: 36)"
    )


def main(arguments: argparse.Namespace) -> int:
    archive = Archive(arguments.archive)
    runs = write_dashboard(archive, arguments.out, now=datetime.now(UTC), stale_after=arguments.stale_hours)
    for problem in archive.problems:
        print(f"kvproof: passed over {one_line(problem, 1000)}", file=sys.stderr)
    print(f"Dashboard of {counted(runs, 'run')}: {one_line(str(arguments.out / 'index.html'), 4096)}")
    return 0
