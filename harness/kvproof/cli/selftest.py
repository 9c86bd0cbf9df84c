"""`kvproof selftest`: plant every fault in the reference, and confirm that a check catches it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kvproof.matrix.flags import DEFAULT_OUT, add_flags, add_jobs_flag

if TYPE_CHECKING:
    from kvproof.guest.faults import Fault
    from kvproof.matrix.selftest import Trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", metavar="PATTERNS", action="append", help="plant only these faults, such as 'count-*,double-init'"
    )
    add_flags(parser.add_argument, only=("seed", "out"))
    add_jobs_flag(parser.add_argument)


def _chosen(written: list[str] | None) -> "list[Fault]":
    from kvproof.guest.faults import catalogue
    from kvproof.matrix import values
    from kvproof.matrix.patterns import matches

    patterns = values.patterns(written or "*", "--only")
    for pattern in patterns:
        if not any(matches(pattern, name) for name in catalogue()):
            raise values.unknown("--only", "fault", pattern, catalogue())
    return [fault for name, fault in catalogue().items() if any(matches(pattern, name) for pattern in patterns)]


def _print(trial: "Trial") -> None:
    from kvproof.report.text import one_line

    red = ", ".join(cell.check for cell in trial.catches)
    print(f"{trial.fault.name:<36} {red or ('SURVIVED' if trial.fired else 'NEVER FIRED')}", flush=True)
    for result in () if red else trial.mishaps[:1]:
        print(one_line(f"  no catch: {result.id}: {result.message}", 400))


def main(arguments: argparse.Namespace) -> int:
    from msgspec.structs import replace

    from kvproof.execution.machine import begin_run
    from kvproof.matrix.bench import Outcome
    from kvproof.matrix.config import Config
    from kvproof.matrix.request import read_jobs, read_request
    from kvproof.matrix.selftest import idle_checks, run_selftest, survivors
    from kvproof.matrix.solo import open_solo
    from kvproof.model.record import exit_status
    from kvproof.report import publish, retract, terminal

    chosen, request, run = _chosen(arguments.only), read_request(vars(arguments)), begin_run(name="selftest")
    jobs, out = read_jobs(arguments.jobs, run.environment.cpus), Path(arguments.out or DEFAULT_OUT)
    retract(out)
    solo = open_solo(Config(name=run.name), request)
    faults, results = run_selftest(solo, chosen, jobs=jobs, on_trial=_print)
    results += survivors(faults, solo.prepared)
    notes = ["The cells are those that caught a fault, played again without it."]
    if arguments.only:
        notes.append("Only some faults were planted, so a check may have caught none.")
    else:
        results += idle_checks(faults, solo.prepared)
    record = replace(solo.record(run, list(map(Outcome, results)), out, notes=notes), faults=faults)
    publish(record, out)
    terminal.print_summary(record, out)
    return exit_status(result.verdict for result in results)
