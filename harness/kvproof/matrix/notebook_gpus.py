"""The GPUs that notebooks can use, and those that one of them did use."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from kvproof.config.targets import TargetSpec
from kvproof.execution.machine import describe_machine
from kvproof.guest import cuda
from kvproof.matrix import gpus
from kvproof.matrix.targets import prepare
from kvproof.model.cell import Target

_USED = "cards-used"
_WATCH = """
def note(_):
    with open({file!r}, "a") as file:
        print(*map(identity_of, cards_in_use()), file=file)

__import__("IPython").get_ipython().events.register("post_run_cell", note)
"""


class Survey(NamedTuple):
    listed: list[str]  # by nvidia-smi. A notebook may use them through any framework.
    usable: int  # by kvref, in kvproof's own interpreter
    why_not: str

    def too_few_listed(self, required: int) -> str:
        if len(self.listed) >= required:
            return ""
        seen = f"the notebooks would see {len(self.listed)}"
        return f"The run requires {required} GPU(s), and {seen}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."

    def too_few_usable(self, required: int) -> str:
        if self.usable >= required:
            return ""
        usable = f"kvref can use {self.usable} of the {len(self.listed)} listed"
        return f"The run requires {required} GPU(s), and {usable}. {self.why_not}".strip()


def survey() -> Survey:
    if not (listed := gpus.visible(len(describe_machine().gpus))):
        return Survey([], 0, "")
    as_in_a_kernel = {"KVREF_SIMULATED_DEVICES": "", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    target = Target(name="notebooks", driver="reference", python=sys.executable, variables=as_in_a_kernel)
    with gpus.lease(listed[:1], 1):  # a kernel is tried on it
        description = prepare(TargetSpec(target=target), Path()).description
    return Survey(listed, description.gpus, description.why_no_gpus)


def watch_kernel(ipython_folder: Path) -> None:
    """Have a kernel note its cards after each cell. The notebook sees no name of ours, and no import of numpy."""
    startup = ipython_folder / "profile_default" / "startup"
    startup.mkdir(parents=True)
    source = Path(cuda.__file__).read_text() + _WATCH.format(file=str(ipython_folder / _USED))
    (startup / "cards.py").write_text(f"exec({source!r}, {{}})")


def used_by_kernel(ipython_folder: Path) -> tuple[str, ...]:
    file = ipython_folder / _USED
    return tuple(dict.fromkeys(file.read_text().split())) if file.exists() else ()
