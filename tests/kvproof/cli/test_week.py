"""A week of real runs of the reference, one archive, and what the triage makes of each day."""

import json

import pytest

FLAKY_FAULT = """\
import pathlib
from kvproof.guest import faults

def plant():
    bitten = pathlib.Path(__file__).with_suffix(".bitten")
    if not bitten.exists():
        bitten.touch()
        faults.plant("count-per-device")
"""


@pytest.mark.nightly
def test_the_triage_names_each_day_rightly(kvproof, tmp_path):
    def configure(devices):
        config = f'devices = {devices}\nkvstores = "device"\nchecks = "counts.updates[adam,on-worker]"'
        (tmp_path / "kvproof.toml").write_text(config)

    def day(name, *words):
        """Return the exit status, the triage's one line, and what it says of each device count."""
        ran = kvproof(
            *(words if words[:1] == ("merge",) else ("run", "-n", 0, *words)), "--archive", "a", "--out", name
        )
        outputs[name] = ran.out
        tests = json.loads((tmp_path / name / "ctrf.json").read_text())["results"]["tests"]
        moves = {test["parameters"]["devices"]: test["extra"]["triage"] for test in tests if "triage" in test["extra"]}
        gists = [line.partition("): ")[2] for line in ran.out.splitlines() if line.startswith("Against")]
        return ran.status, "".join(gists), moves

    outputs = {}
    (tmp_path / "flaky.py").write_text(FLAKY_FAULT)
    configure([1, 2, 4])

    assert day("monday") == (0, "", {})
    assert day("tuesday", "--fault", "count-per-device") == (1, "2 new failures", {2: "new failure", 4: "new failure"})
    assert "planted fault: none -> count-per-device" in outputs["tuesday"]
    assert day("wednesday") == (0, "2 fixed", {2: "fixed", 4: "fixed"})
    assert day("thursday", "--fault", "flaky.py") == (1, "1 flaky", {4: "flaky"})

    configure([1, 2])
    assert day("friday") == (0, "1 gone", {})
    assert "devices: 1, 2, 4 (simulated) -> 1, 2 (simulated)" in outputs["friday"]
    assert "WARN: nothing failed, but 1 cell is gone" in outputs["friday"]

    assert kvproof("run", "--shard", "1/2", "--out", "shard").status == 0
    assert day("saturday", "merge", "shard") == (3, "1 new failure, 1 gone, 1 still gone", {0: "new failure"})
    assert "Shard 2 of 2 left no record" in outputs["saturday"]

    pairs = [("monday", "tuesday"), ("tuesday", "wednesday"), ("wednesday", "friday"), ("monday", "wednesday")]
    assert [kvproof("diff", *pair).status for pair in pairs] == [1, 0, 1, 0]
    assert "reference/device/d4/w1/counts.updates[adam,on-worker]" in kvproof("diff", "wednesday", "friday").out
    assert "Dashboard of 6 runs" in kvproof("dashboard", "a", "--out", "site").out
    assert "1 new failure, 1 gone, 1 still gone" in (tmp_path / "site" / "index.html").read_text()
    assert "Dropped 4 runs" in kvproof("prune", "a", "--keep", 2).out
