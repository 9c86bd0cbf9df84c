"""Real scripts, correct and with one mistake each. corpus/cases.toml says what is expected.

Each script is also checked with its variables renamed and its loss rewritten, which must change no verdict.
With KVPROOF_CORPUS=2,4:20, the cases of corpus/later.toml run too, and all at those device counts and steps.
With KVPROOF_CORPUS_PYTHON=EXE they run on that interpreter, and those that need what it lacks are skipped.
"""

import os
import re
import subprocess

import pytest

from kvproof.script.interpreter import Interpreter
from kvproof.script.request import Request
from kvproof.script.run import run_checks
from kvproof.script.terminal import describe

from .cases import CORPUS, cases_in, text_of
from .respelling import respelled

pytestmark = pytest.mark.frameworks

LISTS = [file for file in sorted(CORPUS.glob("*.toml")) if file.name != "later.toml" or "KVPROOF_CORPUS" in os.environ]
CASES = cases_in(LISTS)
DEVICES, STEPS = os.environ.get("KVPROOF_CORPUS", "2:6").split(":")
OTHER_PYTHON = os.environ.get("KVPROOF_CORPUS_PYTHON")
PINNED = ("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6")
LIBRARIES = ("accelerate", "lightning", "transformers", "tokenizers")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, python_with):
    """Give one interpreter for all cases, since importing the libraries costs more than a case does."""
    python = OTHER_PYTHON or python_with(*PINNED, on_torch=True)
    search = f"import importlib.util as u; print(*(name for name in {LIBRARIES} if not u.find_spec(name)))"
    absent = subprocess.check_output([python, "-c", search], text=True).split()
    opening = tmp_path_factory.mktemp("opening") / "imports.py"
    opening.write_text("import accelerate\nimport lightning\nfrom transformers import BertModel, Trainer\n")
    with Interpreter(Request(script=str(opening), python=str(python), cpu=True)) as interpreter:
        yield python, interpreter, absent


@pytest.fixture(scope="module")
def with_deepspeed(tmp_path_factory, python_with):
    python = OTHER_PYTHON or python_with("deepspeed==0.20.3", on_torch=True)
    if subprocess.run([python, "-c", "import importlib.util as u; exit(not u.find_spec('deepspeed'))"]).returncode:
        pytest.skip(f"{python} has no deepspeed")
    opening = tmp_path_factory.mktemp("opening") / "imports.py"
    opening.write_text("import deepspeed\n")
    with Interpreter(Request(script=str(opening), python=str(python))) as interpreter:
        yield python, interpreter, []


def spellings():
    """Respell each script's first case, and those whose cause lies in the loss or the schedule.

    Only the first of these for each cause is not left to the night.
    """
    firsts = {case["script"]: name for name, case in reversed(CASES.items())}.values()
    causes = set()
    for name, case in CASES.items():
        cause, marks = case.get("cause", ""), [pytest.mark.nightly] if case.get("nightly") else []
        yield pytest.param(name, "written", marks=marks)
        if "KVPROOF_CORPUS" in os.environ or name in firsts or re.search("mean|loss|pace", cause):
            yield pytest.param(name, "respelled", marks=pytest.mark.nightly if cause in causes else marks)
            causes.add(cause)


def test_no_cause_is_left_to_the_night_alone():
    def outcomes(cases):
        return {(case.get("verdict"), case.get("cause")) for case in cases}

    assert outcomes(case for case in CASES.values() if not case.get("nightly")) == outcomes(CASES.values())


@pytest.mark.parametrize(("name", "spelling"), list(spellings()))
def test_the_verdict_and_the_cause_are_right(name, spelling, request, tmp_path):
    case = CASES[name]
    text = text_of(case)
    python, interpreter, absent = request.getfixturevalue("with_deepspeed" if "import deepspeed" in text else "shared")
    for library in absent:
        if re.search(rf"(import|from) .*\b{library}\b", text):
            pytest.skip(f"{python} has no {library}")
    if OTHER_PYTHON and "needs" in case and subprocess.run([python, "-c", f"import torch; {case['needs']}"]).returncode:
        pytest.skip(f"{python} has no {case['needs']}")
    (tmp_path / "train.py").write_text(text if spelling == "written" else respelled(text))
    options = {key: case[key] for key in ("cpu", "arguments", "resume_with") if key in case}
    if not case.get("long_runs", "KVPROOF_CORPUS" in os.environ):
        options["reach_s"] = 0
    devices, steps = list(map(int, DEVICES.split(","))), max(int(STEPS), case.get("steps", 0))
    record = run_checks(
        Request(script=str(tmp_path / "train.py"), python=str(python), devices=devices, steps=steps, **options),
        interpreter,
    )
    print(*(line.plain for line in describe(record)), sep="\n")

    for count in devices:
        results = {result.check: result for result in record.results if result.devices == count}
        found = [result for result in results.values() if result.cause]
        assert [results[check].verdict for check in case.get("passes", [])] == ["pass"] * len(case.get("passes", []))
        if "cause" in case:
            also = set(case.get("also", []))
            main = [result for result in found if also.isdisjoint([result.cause, f"{result.verdict} {result.cause}"])]
            assert {(result.verdict, result.cause) for result in main} == {(case.get("verdict", "fail"), case["cause"])}
            lines = [number for number, line in enumerate(text.splitlines(), 1) if case.get("line", "\0") in line]
            assert len(lines) == ("line" in case)
            assert spelling != "written" or all(
                any(re.search(rf"train.py:{line}\b", result.where) for result in found) for line in lines
            )
        else:
            assert not found
            taken = results["protocol.completion"].message.removeprefix("all ranks took ")
            taken, _, layout = taken.partition(", as ")
            assert count != 2 or layout == case.get("layout", layout)
            against = "the mean" if case.get("rank_by_rank") else "one device"
            # A count that is written out comes from the replay's own labels, where it was handed the ranks' inputs.
            if spelling == "respelled" and case.get("rank_by_rank_if_respelled"):
                against = "the mean"
            expected = "16 steps match the slope" if case.get("by_slope") else f"{taken} match {against}"
            assert results["equivalence.gradient"].message.startswith(expected)
