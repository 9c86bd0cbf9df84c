import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kvproof
from kvproof.execution.removal import remove_tree

HERE = Path(__file__).parent
NOBODY = 65534


class Home:
    """A user's home, with a project in it, on a machine with some of the traits that machine.py knows."""

    def __init__(self, folder, traits):
        self.folder, self.traits = folder / "home é", traits + ",own-shm"
        self.project, self.temporary = self.folder / "project", folder / "tmp"
        self.project.mkdir(parents=True)
        self.temporary.mkdir()
        (self.project / "data").mkdir()

    def fill(self, files):
        for name, content in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        if "user" in self.traits and os.geteuid() == 0:
            for path in (self.folder.parent, *self.folder.parent.rglob("*")):
                os.lchown(path, NOBODY, NOBODY)

    def state(self):
        """Return all that a user could notice of their files, but for when they were last read."""
        found = {}
        for path in self.folder.rglob("*"):
            status = path.lstat()
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and path.readlink()
            times = status.st_mtime_ns, status.st_ctime_ns
            found[str(path.relative_to(self.folder))] = content, status.st_mode, status.st_uid, times
        return found

    def run(self, *command, reach=(), **variables):
        reach = [*reach, sys.executable, sys.prefix, kvproof.__file__, __file__]
        return subprocess.run(
            [sys.executable, HERE / "machine.py", self.traits, *reach, "--", *command],
            cwd=self.project,
            env=os.environ | {"HOME": str(self.folder), "TMPDIR": str(self.temporary), **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )


@pytest.fixture
def home_on():
    """Give a maker of homes. They are not below pytest's own folder, which no other user may enter."""
    folders = []

    def make(traits):
        if os.geteuid() != 0 and not set(traits.split(",")) <= {"user", "container", "old-kernel"}:
            pytest.skip("needs root")
        folders.append(Path(tempfile.mkdtemp(prefix="k,: ")).resolve())
        return Home(folders[-1], traits)

    yield make
    for folder in folders:
        remove_tree(folder)
