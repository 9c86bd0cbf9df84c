"""Ranks that the script or a launcher starts, a script that refuses one device, and the list of changes."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from kvproof import script
from kvproof.cli import main
from kvproof.script.progress import Progress

from .studies import HERE, changes, checker, outcome, steps_matched

OWN, PLAIN = "corpus/starts_ranks.py", "corpus/plain_ddp.py"
SEEDING = "torch.manual_seed(0)\n"
# Each rank shows that no process from its launcher down listens beyond loopback, and leaves a process and a file.
AUDIT = """
import os, subprocess, sys
assert os.environ["USERS_OWN_STARTUP"] == str(os.getpid())
listening = {
    f"socket:[{row[9]}]": row[1]
    for table in ("tcp", "tcp6") if os.path.exists(f"/proc/net/{table}")
    for row in map(str.split, open(f"/proc/net/{table}")) if row[3] == "0A"
}
for pid in (os.getpid(), os.getppid()):
    for entry in os.scandir(f"/proc/{pid}/fd"):
        address = listening.get(os.path.realpath(entry.path).rpartition("/")[2], "0100007F:")
        assert address.startswith("0100007F:"), address
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", os.getcwd()], start_new_session=True)
if not rank:
    assert not os.path.exists("seen.txt")
    open("seen.txt", "w").close()
"""


@pytest.fixture(scope="module")
def python(python_with):
    return str(python_with("torch==2.13.0", "numpy"))


@pytest.fixture(scope="module")
def check(python, tmp_path_factory):
    with checker(python, tmp_path_factory.mktemp("own")) as check:
        yield check


def running_with(word):
    """Return the processes of this test, which have its own folder among their arguments."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            arguments = file.read_bytes().split(b"\0")
        except OSError:
            continue
        if os.fsencode(word) in arguments:
            found.append(file.parent.name)
    return found


@pytest.mark.frameworks
def test_torchrun_in_a_shell_script_keeps_to_loopback_and_leaves_nothing(python, tmp_path, monkeypatch, capsys):
    project = tmp_path / "project"
    (project / "startup").mkdir(parents=True)
    monkeypatch.chdir(project)
    monkeypatch.setenv("PYTHONPATH", str(project / "startup"))
    Path("startup/sitecustomize.py").write_text("import os\nos.environ['USERS_OWN_STARTUP'] = str(os.getpid())")
    text = (HERE / PLAIN).read_text()
    Path("train.py").write_text(text.replace(SEEDING, f"{AUDIT}\nassert args.epochs == 2\n{SEEDING}"))
    Path("go.sh").write_text('n=$1; shift\npython -m torch.distributed.run --nproc-per-node "$n" train.py "$@"')
    words = ["--command", "sh go.sh {devices}", "--python", python, "--steps", "2", "--out", "../out"]

    status = main(["script", *words, "--reach", "0", "--", "--epochs", "2"])

    output = capsys.readouterr()
    assert status == 0, output.out
    assert "2 steps match one device" in output.out and "each TCPStore was a file" in output.out
    assert "kvproof: ranks on 2 devices" in output.err
    assert not running_with(project)
    assert sorted(path.name for path in project.iterdir()) == ["go.sh", "startup", "train.py"]
    [first, *_] = json.loads(Path("../out/results.json").read_text())["results"]
    assert first["target"] == "go.sh" and "--command 'sh go.sh {devices}'" in first["replay"]


@pytest.mark.frameworks
@pytest.mark.nightly
def test_fabric_run_starts_a_script_that_never_launches(python_with, tmp_path, monkeypatch):
    python = python_with("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6", on_torch=True)
    monkeypatch.chdir(tmp_path)
    text = (HERE / "corpus/with_fabric.py").read_text().replace("fabric.launch()\n", "")
    Path("train.py").write_text(text.replace('accelerator="cpu", strategy="ddp", devices=2', ""))
    record = script.check_command("fabric run train.py --devices {devices}", python=python, steps=2, reach_s=0)
    assert (outcome(record), steps_matched(record)) == (("simulated", "pass"), 2)
    assert not [change for change in changes(record) if "Lightning" in change or "launch()" in change]


@pytest.mark.frameworks
def test_a_command_that_fails_is_an_error_with_its_output(check):
    [found] = [result for result in check(PLAIN, command="echo no launcher; exit 7").results if result.cause]
    assert (found.verdict, found.cause, found.output) == ("error", "script-crashed", "no launcher")
    assert "exited with status 7" in found.message


@pytest.mark.frameworks
def test_a_fixed_count_is_checked_only_at_that_count(check):
    record = check(OWN, devices=[2, 3])
    causes = {(result.devices, result.cause) for result in record.results if result.cause}
    assert causes == {(3, "world-size-ignored")}
    assert any("whole job" in change for change in changes(record))


@pytest.mark.frameworks
@pytest.mark.parametrize(("factor", "expected"), [("1", "pass"), ("world", "warn gradient-factor")])
def test_a_script_that_refuses_one_device_is_judged_from_mirrored_replays(check, factor, expected):
    edits = (SEEDING, f"assert world > 1\n{SEEDING}"), ("loss.backward()", f"(loss * {factor}).backward()")
    assert outcome(check(PLAIN, *edits))[1] == expected


@pytest.mark.frameworks
def test_a_python_child_that_imports_no_torch_runs_as_it_would(check):
    child = """import subprocess, sys
code = "import sys; print(*[name for name in (*sys.modules, *sys.path) if 'kvproof.' in name or 'recorder' in name])"
assert subprocess.check_output([sys.executable, "-c", code]).split() == []
"""
    assert outcome(check(PLAIN, (SEEDING, child + SEEDING))) == ("simulated", "pass")


@pytest.mark.frameworks
def test_only_the_changes_that_were_made_are_listed(check):
    edits = [
        ('"gloo"', '"nccl"'),
        ("DistributedDataParallel(net)", "torch.compile(DistributedDataParallel(net.cuda(), device_ids=[rank]))"),
        ("sampler=sampler", "sampler=sampler, num_workers=1, multiprocessing_context='spawn'"),
    ]
    plain, changed = (set(changes(check(PLAIN, *each, cpu=True))) for each in ([], edits))
    assert plain <= changed
    assert changed - plain == {
        "the backend was gloo, and not nccl",
        "`cuda` was the CPU",
        "DDP's `device_ids` were dropped",
        "torch.compile was off",
        "loader workers were forked, and not started by spawn",
    }


@pytest.mark.frameworks
def test_an_error_in_the_recorders_own_code_is_no_failure(check):
    breaks = "import sys\nif rank:\n    sys.modules['kvproof.guest.recorder.groups'].by_name = None\n"
    assert outcome(check(PLAIN, (SEEDING, breaks + SEEDING)))[1] == "error own-fault"


def test_a_configured_command_is_not_run_for_another_script(tmp_path, monkeypatch):
    def refuse(request):
        raise SystemExit(request.command)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvproof.script.interpreter.Interpreter", refuse)
    Path("kvproof.toml").write_text("[script]\ncommand = 'torchrun train.py'")
    for name in ("train.py", "other.py"):
        shutil.copy(HERE / PLAIN, name)
    for words, expected in ([], "torchrun train.py"), (["train.py"], "torchrun train.py"), (["other.py"], ""):
        with pytest.raises(SystemExit) as stop:
            main(["script", *words, "--"])
        assert stop.value.code == expected


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_throttled_in_a_log_and_rewritten_on_a_terminal(monkeypatch, is_terminal):
    stream, clock = io.StringIO(), [0.0]
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("kvproof.script.progress.time.monotonic", lambda: clock[0])
    with Progress(stream) as progress:
        for step in range(1, 13):
            progress.show("baseline", f"step {step} of 12")
            clock[0] += 1
        progress.show("ranks", "starting")
    if is_terminal:
        assert (stream.getvalue().count("\r"), stream.getvalue().count("\n")) == (14, 0)
    else:
        assert stream.getvalue().splitlines() == [
            "kvproof: baseline: step 1 of 12 (0 s)",
            "kvproof: baseline: step 11 of 12 (10 s)",
            "kvproof: ranks: starting (12 s)",
        ]
