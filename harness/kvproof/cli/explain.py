"""`kvproof explain`: what a check demands, or what a cause means."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "check", metavar="CHECK", help="a check's id, a family, a pattern, a cell's id from a report, or a cause"
    )


def main(arguments: argparse.Namespace) -> int:
    from kvproof.tools.explain import explain

    print("\n\n".join(explain(arguments.check, "CHECK")))
    return 0
