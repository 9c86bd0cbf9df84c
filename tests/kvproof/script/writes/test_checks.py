"""`kvproof script` on a script that writes in every way, on each kind of machine."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KVPROOF = Path(sys.executable).with_name("kvproof")
TRAIN = (HERE.parent / "corpus" / "plain_ddp.py").read_text()
WRITERS = HERE / "other_writers.py"
SAVES = """
import other_writers, safetensors.torch, tokenizers
if not rank:
    other_writers.main()
    safetensors.torch.save_file({"w": torch.ones(1)}, "model.safetensors")
    assert safetensors.torch.load_file("model.safetensors")["w"] == 1
    torch.save({"w": torch.ones(1)}, "saved.pt")
    assert torch.load("saved.pt", mmap=True)["w"] == 1
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
    tokenizers.Tokenizer.from_file("tokenizer.json")
    for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
        pass
torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(f"traced{rank}.pt")
torch.jit.load(f"traced{rank}.pt")
"""


@pytest.fixture(scope="module")
def python(python_with):
    return str(python_with("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6", on_torch=True))


def check(home, python, opening, *words):
    words = ("--reach", "0", *words)  # the last test has the long runs
    files = runpy.run_path(str(WRITERS))["files"]() | dict.fromkeys(("saved.pt", "traced0.pt", "checkpoint.pt"), "mine")
    text = TRAIN.replace("torch.manual_seed(0)\n", f"{opening}\ntorch.manual_seed(0)\n")
    return judged(home, python, files | {"train.py": text, WRITERS.name: WRITERS.read_text()}, *words)


def judged(home, python, files, *words):
    """Return the command's outcome, and its record. No file of the user's may have changed, and none be left."""
    home.fill(files)
    before, out = home.state(), home.folder.with_name("out")
    reach = [python, *Path(python).parents[2].iterdir()] if python != sys.executable else []
    done = home.run(
        KVPROOF, "script", "train.py", "--python", python, "--steps", "3", "--out", out, *words, reach=reach
    )
    assert home.state() == before
    assert not list(home.temporary.iterdir())
    return done, json.loads((out / "results.json").read_text()) if (out / "results.json").exists() else None


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("traits", "protection"),
    [
        ("root", "overlay mount"),
        ("user", "overlay mount"),
        ("root,container", "Landlock"),
        ("user,container", "Landlock"),
    ],
)
def test_the_script_is_judged_and_no_file_changes(home_on, python, traits, protection):
    done, record = check(home_on(traits), python, SAVES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 steps match one device" in done.stdout
    [note] = [note for note in record["run"]["notes"] if note.startswith("The script ran")]
    assert [each for each in ("overlay mount", "Landlock") if each in note] == [protection]


@pytest.mark.frameworks
@pytest.mark.parametrize("command", ["rm -f saved.pt", "cat new.txt 2>&1"])
def test_a_crash_that_the_protection_may_explain_is_no_failure(home_on, python, command):
    opening = f"import subprocess\nopen('new.txt', 'w')\nif world > 1: subprocess.check_output({command!r}, shell=True)"
    done, record = check(home_on("user,container"), python, opening)
    assert done.returncode == 3, done.stdout + done.stderr
    assert "--allow-writes" in done.stdout
    assert {result["verdict"] for result in record["results"]} == {"error", "skip"}


def test_with_no_protection_the_check_is_refused_and_the_flag_named(home_on):
    done, record = check(home_on("user,container,old-kernel"), sys.executable, "open('saved.pt', 'w')")
    assert (done.returncode, record) == (2, None)
    assert "--allow-unprotected" in done.stderr and "no overlay" in done.stderr and "no Landlock" in done.stderr


@pytest.mark.frameworks
def test_an_unprotected_check_says_so(home_on, python):
    done, _ = check(home_on("user,container,old-kernel"), python, "open('saved.pt', 'w')", "--allow-unprotected")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "unprotected" in done.stdout and "discarded" not in done.stdout


@pytest.mark.frameworks
def test_under_landlock_a_new_interpreter_shares_the_scripts_files(home_on, python):
    child = "import torch; assert torch.load('saved.pt') == 1; torch.save(2, 'checkpoint.pt')"
    opening = f"""import subprocess, sys
if rank == 1:
    torch.save(1, "saved.pt")
    subprocess.check_call([sys.executable, "-c", {child!r}])
    assert torch.load("checkpoint.pt") == 2"""
    done, _ = check(home_on("user,container"), python, opening)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.frameworks
@pytest.mark.parametrize("traits", [pytest.param("root", marks=pytest.mark.nightly), "user", "user,container"])
def test_a_restart_finds_the_runs_files_and_an_earlier_checkpoint_is_only_hidden(home_on, python, traits):
    home, text = home_on(traits), (HERE.parent / "corpus" / "resumed.py").read_text()
    alone = text.replace('"gloo"', '"gloo", store=dist.HashStore(), rank=0, world_size=1')
    subprocess.run(
        [python, "-c", alone], cwd=home.project, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=120
    )
    done, record = judged(home, python, {"train.py": text})
    assert "an earlier run's last.pt was hidden" in done.stdout, done.stdout + done.stderr
    assert [each["verdict"] for each in record["results"] if each["check"] == "resume.same"] == ["pass"]
