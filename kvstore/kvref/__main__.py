"""The `kvref` command."""

import argparse
import importlib
import os
import secrets
import signal
import sys
from collections.abc import Sequence

from kvref import cluster
from kvref.cluster.keeper import ENDING_SIGNALS
from kvref.cluster.launch import launch
from kvref.cluster.wire import PEERS_MAX
from kvref.errors import KVRefError


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= PEERS_MAX):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {PEERS_MAX}")
    return int(text)


class _Version(argparse.Action):
    """Looks the version up only when asked, which would slow every server's start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        metadata = importlib.import_module("importlib.metadata")
        print("kvref", metadata.version("kvproof"))  # the distribution that holds kvref
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvref", description="Start distributed kvref jobs.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    start = commands.add_parser("launch", help="run a script as each worker of a job on this machine")
    start.add_argument("-n", "--workers", type=_count, default=2, help="number of workers (default 2)")
    start.add_argument("-s", "--servers", type=_count, default=1, help="number of servers (default 1)")
    serve = commands.add_parser("serve", help="be the server or scheduler that the environment variables describe")
    for command in start, serve:
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module for servers to import, which registers your own optimizers or schedules",
        )
    start.add_argument("script", help="the Python file that each worker runs")
    start.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")
    commands.add_parser("secret", help="print a new value for KVREF_SECRET")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        if options.command == "secret":
            print(secrets.token_hex(32))
        elif options.command == "serve":
            sys.path.insert(0, os.getcwd())
            for module in options.imports:
                importlib.import_module(module)
            cluster.serve()
        elif not os.path.exists(options.script):
            parser.error(f"there is no script {options.script!r}")
        else:
            for number in ENDING_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
            command = [options.script, *options.arguments]
            return launch(command, workers=options.workers, servers=options.servers, imports=options.imports)
    except (KVRefError, ImportError) as error:
        print(f"kvref {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
