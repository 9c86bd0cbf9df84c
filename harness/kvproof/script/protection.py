"""What keeps a script's writes out of the user's files, as the recorder found when it tried, and how that is worded."""

import errno
import os

from kvproof.guest.protocol.script import Protected

_ELSEWHERE = "Within --steps, whatever it sent to a server, a database or a device was not held back."
_REFUSALS = {
    "overlay": (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY),
    "landlock": (errno.EACCES, errno.EXDEV),
}


class Protection:
    def __init__(self, found: Protected) -> None:
        self.kind, self.problems = found.kind, found.problems
        self.read_only, self.in_shared_memory = found.read_only, found.in_shared_memory

    @property
    def is_the_kernels(self) -> bool:
        return self.kind in ("overlay", "landlock")

    @property
    def _lacking(self) -> str:
        names = {"overlay": "no overlay", "landlock": "no Landlock"}
        return " and ".join(f"{names[kind]} ({problem})" for kind, problem in self.problems.items())

    def refusal(self) -> str:
        return (
            f"the script's writes cannot be held back: this machine gives {self._lacking}. To run it all the same, on "
            "a copy of your files, pass --allow-unprotected (`allow_unprotected` in the config and in Python)."
        )

    def note(self, runs: int) -> str:
        ran = f"The script ran {runs} times"
        if self.kind == "off":
            return f"{ran}, and wrote its files for real."
        if self.kind == "overlay":
            refused = f" Writes below {', '.join(self.read_only)} were refused." if self.read_only else ""
            return f"{ran}, over an overlay mount: all that it wrote to files was discarded.{refused} {_ELSEWHERE}"
        if self.kind == "landlock":
            return (
                f"{ran}, under Landlock, since this machine gives {self._lacking}. What it wrote through Python went "
                f"to a scratch folder, and the kernel refused other writes to your files. {_ELSEWHERE}"
            )
        return (
            f"{ran}, unprotected, since this machine gives {self._lacking}. What it wrote through Python went to a "
            "scratch folder, but compiled code and subprocesses may have changed your files."
        )

    def suspicion(self, output: str, error: str) -> str:
        """Say how the protection may have caused a crash with this output and last error, or return nothing."""
        signs = [os.strerror(number) for number in _REFUSALS.get(self.kind, ())]
        if self.kind == "landlock":
            signs += ["readonly database", "unable to open database file"]  # SQLite's words for the same
            signs += ["CalledProcessError"]  # a subprocess sees no redirected file, and its output may be captured
            if not error.startswith("FileNotFoundError"):  # Python's own calls do see them
                signs.append(os.strerror(errno.ENOENT))
        sign = next((sign for sign in signs if sign in output), "")
        if not sign:
            return ""
        reason = f" /dev/shm is read-only while it holds {self.in_shared_memory}." if self.in_shared_memory else ""
        return (
            f'"{sign}" may come from the protection of your files ({self.kind}).{reason} '
            "To let the script write, run it on a copy of them with --allow-writes."
        )
