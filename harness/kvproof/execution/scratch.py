"""Scratch folders that cannot outlive their owner.

Each folder has a sweeper: a shell, in a session of its own, that waits for a pipe to close and then removes the folder.
The owner holds that pipe, and so does the reaper of every process that it starts meanwhile. So after a `kill -9` the
folder goes once nothing is left that could write in it. In the ordinary case the owner removes the folder itself.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvproof.execution import removal
from kvproof.model.errors import CannotTell

# A shell starts ten times faster than Python, which is then needed only after the owner has been killed.
_SWEEPER = ["/bin/sh", "-c", 'trap "" HUP INT QUIT TERM; read -r _; exec "$@"', "kvproof-sweeper"]
_lifelines: set[int] = set()
_lock = threading.RLock()


@contextmanager
def lifelines() -> Iterator[list[int]]:
    """Give the descriptors that keep the open scratch folders from being swept. They stay valid inside the block."""
    with _lock:
        yield sorted(_lifelines)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give a new, private folder below TMPDIR, as a resolved path. It goes with the block, or with this process."""
    folder = Path(tempfile.gettempdir()).resolve() / f"kvproof-{os.urandom(5).hex()}"
    awaited, lifeline = os.pipe()
    try:
        with open(awaited, "rb") as pipe:
            # Before the folder, so that there is no moment at which it has no sweeper.
            sweeper = subprocess.Popen(
                [*_SWEEPER, sys.executable, "-I", "-S", removal.__file__, folder],
                stdin=pipe,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        with _lock:
            _lifelines.add(lifeline)
        try:
            folder.mkdir(mode=0o700)
        except OSError as error:
            _dismiss(sweeper)
            raise CannotTell(f"cannot make the scratch folder {folder}: {error.strerror}. Set TMPDIR.") from error
        try:
            yield folder
        finally:
            removal.remove_tree(folder)
            _dismiss(sweeper)
    finally:
        with _lock:
            _lifelines.discard(lifeline)
            os.close(lifeline)


def _dismiss(sweeper: "subprocess.Popen[bytes]") -> None:
    sweeper.kill()
    sweeper.wait()
