"""`kvproof clean`: remove a run's record, reports and evidence from a folder, and nothing else."""

import argparse
import os

from kvproof.config.flags import DEFAULT_OUT, path
from kvproof.report import retract


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"the folder given to --out (default: {DEFAULT_OUT})"
    parser.add_argument("folder", metavar="DIR", nargs="?", type=path, default=DEFAULT_OUT, help=summary)


def main(arguments: argparse.Namespace) -> int:
    if os.path.lexists(arguments.folder):
        retract(arguments.folder)
    return 0
