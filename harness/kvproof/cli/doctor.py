"""`kvproof doctor`: what this machine and each target can run, and how to mend what they cannot."""

import argparse

from kvproof.config.flags import add_config_flag, add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser.add_argument)
    add_flags(parser.add_argument, only=["target", "python", "require-gpus"])


def main(arguments: argparse.Namespace) -> int:
    from kvproof.config.matrix import find_config
    from kvproof.matrix.request import read_request
    from kvproof.report.text import counted, printable
    from kvproof.tools.doctor import diagnose

    problems = 0
    for finding in diagnose(find_config(arguments.config), read_request(vars(arguments))):
        problems += finding.mark == "problem"
        text = printable(finding.text).replace("\n", "\n" + " " * 11)
        print(f"  {finding.mark:<8} {text}" if finding.mark else text, flush=True)
    print(f"{counted(problems, 'problem')} would end in errors." if problems else "Ready to run.")
    return 3 if problems else 0
