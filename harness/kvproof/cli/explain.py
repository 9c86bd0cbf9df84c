"""`kvproof explain`: what a check demands."""

import argparse
import textwrap

_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "check", metavar="CHECK", help="a check's id, a family, a pattern, or a cell's id from a report"
    )


def main(arguments: argparse.Namespace) -> int:
    from kvproof.checks.registry import INVARIANTS, all_checks
    from kvproof.config import values
    from kvproof.config.check_patterns import checks_matching, without_variant
    from kvproof.guest.faults import catalogue

    label = without_variant(arguments.check).rpartition("/")[2]
    patterns = values.patterns(label, "CHECK")
    entries = {check: all_checks()[check] for pattern in patterns for check in checks_matching(pattern, "CHECK")}
    pages = []
    for entry in entries.values():
        lines = [entry.id, "=" * len(entry.id), entry.summary, ""]
        lines += [textwrap.fill(paragraph, _WIDTH) + "\n" for paragraph in entry.contract.split("\n\n") if paragraph]
        lines += [f"Invariant {invariant}: {INVARIANTS[invariant]}" for invariant in entry.invariants]
        if faults := [fault.name for fault in catalogue().values() if set(fault.invariants) & set(entry.invariants)]:
            listing = f"Faults that break these invariants: {', '.join(faults)}"
            lines.append(textwrap.fill(listing, _WIDTH, subsequent_indent="  ", break_on_hyphens=False))
        pages.append("\n".join([*lines, f"Run it: kvproof run --check {entry.id}"]))
    print("\n\n".join(pages))
    return 0
