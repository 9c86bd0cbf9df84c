"""ci/gpu, on machines that have no card or a stand-in for one, and no package index."""

import json
import os
import subprocess
from pathlib import Path

import pytest

GPU = Path(__file__).parents[2] / "ci" / "gpu"


@pytest.fixture
def prove(tmp_path, list_cards, stand_in_packages):
    """Give ci/gpu, on a Python that has our packages, the stand-in for CuPy, and a record that torch is installed."""
    (record := stand_in_packages / "torch-2.11.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.11.0")
    variables = {"PYTHON": str(tmp_path / "machine/bin/python"), "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}

    def call(*arguments, listed=1, usable=1):
        list_cards(listed)
        kept = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        command, own = [GPU, "--out", "out", *arguments], kept | variables | {"STAND_IN_CARDS": str(usable)}
        return subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True, timeout=600)

    return call


def stages_of(folder):
    return json.loads((folder / "out" / "hardware.json").read_text())["stages"]


def test_with_no_card_it_exits_3_and_writes_nothing(prove, tmp_path):
    done = prove(listed=0)
    assert (done.returncode, "there is no card" in done.stderr, (tmp_path / "out").exists()) == (3, True, False)


def test_it_leaves_a_folder_that_is_in_use_alone(prove, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "hardware.json").write_text("mine")
    assert (prove().returncode, (tmp_path / "out" / "hardware.json").read_text()) == (2, "mine")


def test_a_card_that_cannot_be_used_is_explained_and_proves_nothing(prove, tmp_path):
    done = prove("reference", usable=0)
    assert (done.returncode, "CuPy finds no GPU" in done.stderr, stages_of(tmp_path)) == (3, True, {})


@pytest.mark.nightly
def test_packages_on_pythonpath_reach_the_targets(prove, stand_in_packages, tmp_path, monkeypatch):
    stand_in, *others = (stand_in_packages / "more.pth").read_text().splitlines()
    (stand_in_packages / "more.pth").write_text("\n".join(others))
    monkeypatch.setenv("PYTHONPATH", stand_in)
    assert "CuPy finds no GPU" in prove("reference", usable=0).stderr


def test_a_package_that_is_missing_is_named(prove, stand_in_packages, tmp_path):
    (stand_in_packages / "torch-2.11.0.dist-info").rename(tmp_path / "wheels")
    done = prove("--wheels", "wheels")
    assert (done.returncode, "torch>=2.4" in done.stderr) == (3, True)


@pytest.mark.frameworks
@pytest.mark.nightly
def test_a_stage_passes_only_with_work_on_a_card_and_the_hardware_is_recorded(prove, tmp_path):
    """The stand-in holds no memory that NVIDIA's driver knows of, so the tutorials are seen on no card."""
    done = prove("pushpull", "tutorials")
    assert done.returncode == 3, done.stdout + done.stderr
    assert {name: (stage["status"], stage["summary"]) for name, stage in stages_of(tmp_path).items()} == {
        "pushpull": (0, "3 workloads timed"),
        "tutorials": (3, "did nothing on a card"),
    }
    assert "Made-up card" in (tmp_path / "out" / "hardware.json").read_text()
    assert "Made-up card" in (tmp_path / "out" / "report" / "index.html").read_text()


@pytest.mark.frameworks
@pytest.mark.nightly
def test_a_stage_that_is_late_is_stopped_and_is_no_pass(prove, tmp_path):
    done = prove("faults", "--minutes", "0.7")
    assert done.returncode == 3
    assert stages_of(tmp_path)["faults"]["summary"] == "was stopped at the deadline"
