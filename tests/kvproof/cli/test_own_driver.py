import json
import os
import re

import pytest


def test_the_skeleton_is_short_and_passes_every_check_that_applies(kvproof, tmp_path):
    assert kvproof("init").status == 0
    assert len((tmp_path / "kvproof_driver.py").read_text().splitlines()) < 50

    assert kvproof("run", "--devices", 2).status == 0
    results = json.loads((tmp_path / "kvproof-report" / "results.json").read_text())["results"]
    passed = {result["check"] for result in results if result["verdict"] == "pass"}
    assert passed >= {"aggregation.sum", "aggregation.large", "aggregation.keys", "aggregation.aliasing"}
    assert all(result["message"] for result in results if result["verdict"] != "pass")


def test_each_commented_setting_of_the_config_can_be_switched_on(kvproof, tmp_path):
    kvproof("init")
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "a.ipynb").touch()
    config = tmp_path / "kvproof.toml"
    config.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", config.read_text()))

    listed = json.loads(kvproof("list", "targets", "--json").out)
    assert [(row["name"], row["summary"]) for row in listed[:2]] == [
        ("mine", "from the config, with .venv/bin/python"),
        ("torch", "from the config, with torch, numpy"),
    ]


def test_init_replaces_nothing(kvproof, tmp_path):
    (tmp_path / "kvproof_driver.py").write_text("mine")

    assert kvproof("init").status == 2
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"kvproof_driver.py": "mine"}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("def pull(", "def fetch(", "MyStore lacks the method pull(keys, outs)"),
        ("def push(self, keys, values)", "def push(self, values)", "(self, keys, values) is expected"),
        ("store=MyStore", "store=MyStore, features=['flaot16']", "The nearest is 'float16'"),
        ("    def init(", "    def read(self, buffer):\n        return None\n\n    def init(", "read"),
        ("from kvproof", "import no_such_store\nfrom kvproof", "No module named 'no_such_store'"),
    ],
)
def test_a_driver_that_breaks_the_contract_is_told_how(kvproof, project, old, new, complaint):
    project.edit_driver(old, new)
    ran = kvproof("run", "--devices", 1)

    assert ran.status == 3
    assert all(complaint in result["message"] for result in project.record()["results"])


def test_doctor_plays_a_cell_and_says_how_to_mend_a_target(kvproof, project):
    well = kvproof("doctor")
    assert well.status == 0
    assert "table: runs on 2 devices (simulated), where aggregation.sum passes" in well.out

    project.configure(top="require_gpus = 64", target="[targets.paddle]")
    ill = kvproof("doctor")
    assert ill.status == 3
    assert "The run requires 64" in ill.out
    assert "No module named 'paddle'" in ill.out
    assert "`requirements`" in ill.out


def test_an_edit_that_keeps_the_drivers_size_and_time_is_seen(kvproof, project):
    driver = project.folder / "kvproof_driver.py"
    text = driver.read_text()
    for condition, status in (1, 0), (0, 3):
        driver.write_text(f"assert {condition}\n{text}")
        os.utime(driver, (10**9, 10**9))
        assert kvproof("run", "-n", 0).status == status


def test_doctor_tries_a_layout_on_a_device_count_that_forms_it(kvproof, project):
    project.configure(target="devices = [4]")
    project.edit_driver("store=MyStore", "store=MyStore, axes={'data': 4}")

    assert "table: runs on 4 devices" in kvproof("doctor").out
