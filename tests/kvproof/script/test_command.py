"""`kvproof script` and `kvproof.script.check`, as a user calls them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from kvproof import script
from kvproof.cli import main
from kvproof.script.judges.finding import CAUSES
from kvproof.script.verdicts import JUDGES

CORPUS = Path(__file__).with_name("corpus")
WRITES = """
import os, shutil, tarfile, tempfile, numpy
if not rank:
    open("log.txt", "a").write("x")
    shutil.rmtree("runs")
    os.mkdir("new")
    numpy.savetxt("log.txt", [7.0])
    assert numpy.loadtxt("log.txt") == 7
    with tempfile.NamedTemporaryFile(dir="new") as file, tarfile.open("run.tar", "w") as archive:
        archive.add(file.name)
    assert not os.listdir("new")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    shutil.copy(CORPUS / "plain_ddp.py", "train.py")
    return folder


@pytest.fixture(scope="module")
def python(python_with):
    return str(python_with("torch==2.13.0", "numpy"))


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("missing.py", "", "missing.py: there is no such file"),
        (".", "", "it is a folder"),
        ("-m train.py", "", "not a module's name"),
        ("train.py --devices 1", "", "a count of 2 or more"),
        ("train.py --devices 2,400", "", "--devices: '400' is not a whole number from 1 to 16"),
        ("train.py --steps 0", "", "--steps: '0' is not"),
        ("train.py --python nowhere/python", "", "not an interpreter"),
        ("train.py --config absent.toml", "", "cannot read the config"),
        ("train.py", "[script]\nstep = 3", "Did you mean 'steps'?"),
        ("train.py", "[script.intended]\nsumed-loss = 'ours'", "Did you mean 'summed-loss'?"),
        ("train.py", "[script.intended]\nsummed-loss = ''", "with something in it"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, capsys, words, config, message):
    Path("kvproof.toml").write_text(config)
    assert main(["script", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("kvproof-report").exists()


def test_an_interpreter_without_torch_is_named(project, capsys, monkeypatch):
    Path("hidden").mkdir()
    Path("hidden/torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    monkeypatch.setenv("PYTHONPATH", "hidden")
    assert main(["script", "train.py"]) == 3
    assert "has no torch. Name the interpreter" in capsys.readouterr().err


def test_the_guide_names_every_check_and_cause():
    guide = (Path(__file__).parents[3] / "docs" / "script.md").read_text()
    assert {*CAUSES, *JUDGES} <= set(re.findall(r"`([\w.-]+)`", guide))


@pytest.mark.frameworks
def test_a_module_is_checked_and_the_users_files_are_left_alone(project, python, capsys, monkeypatch, tmp_path):
    text = Path("train.py").read_text().replace("model(x), y)", 'model(x), y, reduction="sum")')
    text = text.replace("\nfor epoch", "\nassert args.epochs == 2\nfor epoch")
    Path("package").mkdir()
    Path("package/fit.py").write_text(text.replace("torch.manual_seed(0)\n", f"torch.manual_seed(0)\n{WRITES}"))
    Path("runs").mkdir()
    for name in ("checkpoint.pt", "log.txt", "runs/best.pt"):
        Path(name).write_text("mine")
    Path("kvproof.toml").write_text("[script]\nsteps = 3\n[script.intended]\nsummed-loss = 'tuned that way'\n")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    before = {path: path.is_file() and path.read_bytes() for path in project.rglob("*")}

    status = main(["script", "-m", "package.fit", "--python", python, "--out", "../out", "--", "--epochs", "2"])

    output = capsys.readouterr().out
    assert status == 0, output
    assert "equally on one device is outside the sight" in output
    assert {path: path.is_file() and path.read_bytes() for path in project.rglob("*")} == before
    assert not list(scratch.iterdir())
    results = json.loads(Path("../out/results.json").read_text())["results"]
    [known] = [result for result in results if result["verdict"] not in ("pass", "skip")]
    assert (known["verdict"], known["cause"], known["notice"]) == ("known", "summed-loss", "tuned that way")
    assert "package/fit.py:" in known["where"]
    assert known["replay"].endswith("--out kvproof-report-replay -- --epochs 2")
    assert json.loads(Path("../out/results.json").read_text())["run"]["arguments"] == "--epochs 2"
    assert "summed-loss" in Path("../out/index.html").read_text()


@pytest.mark.frameworks
def test_a_test_can_check_a_script_on_several_device_counts(project, python):
    Path("train.py").write_text(Path("train.py").read_text().replace("loss.backward()", "(loss * world).backward()"))
    record = script.check("train.py", python=python, devices=[3, 4], steps=2, reach_s=0)
    failures = {result.devices: result.message for result in record.results if result.verdict == "fail"}
    assert failures == {count: f"the gradient is {count} x the expected one, the device count" for count in (3, 4)}
    with pytest.raises(AssertionError, match="FAIL gradient-factor on 3 and 4 devices"):
        script.assert_passes(record)
    record.results = [result for result in record.results if result.verdict != "fail"]
    script.assert_passes(record)


@pytest.mark.frameworks
def test_a_script_whose_gradients_cannot_be_judged_does_not_pass(project, python):
    text = Path("train.py").read_text().replace("loss.backward()", "loss.sqrt().backward()")  # only a replay can tell
    crashes = "assert world > 1, 'use two GPUs'"  # once one device has taken a step, so the replays are not mirrored
    Path("train.py").write_text(text.replace("scheduler.step()", f"scheduler.step(); {crashes}"))
    record = script.check("train.py", python=python, steps=2)
    [found] = [result for result in record.results if result.cause]
    assert (found.check, found.verdict, found.cause) == ("equivalence.gradient", "error", "gradients-not-judged")
    with pytest.raises(AssertionError, match=r"(?s)use two GPUs.*\nERROR: 1 of \d+ cells could not be judged"):
        script.assert_passes(record)


@pytest.mark.frameworks
def test_a_torch_that_lacks_a_hooks_target_gives_no_pass(project, python, monkeypatch):
    Path("altered").mkdir()
    Path("altered/sitecustomize.py").write_text("import torch\ndel torch.amp.GradScaler._maybe_opt_step")
    monkeypatch.setenv("PYTHONPATH", str(project / "altered"))
    [found] = [result for result in script.check("train.py", python=python, steps=2).results if result.cause]
    assert (found.check, found.verdict, found.cause) == ("equivalence.gradient", "error", "missing-hook")


def test_a_scripts_own_flag_is_sent_behind_the_dashes(capsys):
    assert main(["script", "train.py", "--lr", "3"]) == 2
    assert "unrecognized arguments: --lr. The script's own arguments go after --" in capsys.readouterr().err


def test_a_check_that_cannot_run_leaves_no_earlier_verdict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    Path("broken").write_text("#!/bin/sh\nexit 1\n")
    Path("broken").chmod(0o755)
    assert main(["run", "--kvstore", "local", "--devices", "1", "--check", "aggregation.large", "--out", "out"]) == 0
    assert main(["script", "train.py", "--python", "./broken", "--out", "out"]) == 3
    assert not Path("out/results.json").exists() and not Path("out/junit.xml").exists()


def test_dashes_with_nothing_behind_them_are_accepted(project, capsys):
    assert main(["script", "missing.py", "--steps", "2", "--"]) == 2
    assert "missing.py: there is no such file" in capsys.readouterr().err
