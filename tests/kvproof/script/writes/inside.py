"""Runs programs in the sandbox, one run each, with no torch: python inside.py PROTECTION PROGRAM ..."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

from kvproof.execution.scratch import scratch_folder
from kvproof.guest.recorder import sandbox


def serve(scratch, wanted, programs):
    started, protected = sandbox.start(scratch, [os.getcwd(), os.environ["HOME"]], wanted)
    print(json.dumps(vars(protected)), flush=True)
    for program in programs if started else []:
        started.prepare(["run"])
        in_child(run, started, program)


def run(started, program):
    started.enter("run")
    runpy.run_path(program, run_name="__main__")


def in_child(work, *arguments):
    if not (child := os.fork()):
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.waitpid(child, 0)


sys.dont_write_bytecode = True
if "LANDLOCK_VERSION" in os.environ:  # asked for no more than an old kernel offers, a new one behaves like that
    sandbox.landlock.version = lambda: int(os.environ["LANDLOCK_VERSION"])
with scratch_folder() as folder:
    Path(folder, "shared").mkdir()
    in_child(serve, folder, sys.argv[1], sys.argv[2:])
