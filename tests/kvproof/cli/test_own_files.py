"""No command replaces or deletes a file that kvproof did not write. Where one is in the way it exits 2 and names it."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvproof import script
from kvproof.archive import folder as folder_module
from kvproof.archive.folder import MANIFEST, Folder
from kvproof.matrix import plan
from kvproof.model.errors import UsageError
from kvproof.model.record import load_record
from kvproof.report import publish
from kvproof.script import interpreter
from kvproof.tools import single_target

RELEASED = Path(__file__).parents[2] / "release" / "format-1"
(ENTRY,) = (RELEASED / "archive" / "runs").iterdir()
(EVIDENCE,) = (f"evidence/{file.name}" for file in (ENTRY / "evidence").iterdir())
REPORTS = ["results.json", "index.html", "summary.md", "junit.xml", "ctrf.json", "badge.json", "badge.svg"]
PAGES = ["index.html", "history/sample.html", "badge/sample.svg", f"run/{ENTRY.name}/index.html"]


def snapshot(folder="."):
    """Give all that lies below a folder, without following or opening anything but regular files."""
    return {
        str(path): os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def put(path, kind="file"):
    """Put something of the user's at `path`, in the place of what is there."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.read_bytes() if path.is_file() else b""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    elsewhere = Path("elsewhere").absolute()
    if kind == "file":
        path.write_text('{"format": 1, "accuracy": 0.97}\n')
    elif kind == "edit":
        path.write_bytes(old + b"\n- checked on Monday\n")
    elif kind == "folder":
        path.mkdir()
    elif kind == "pipe":
        os.mkfifo(path)
    elif kind == "hard link":
        elsewhere.write_text("theirs")
        os.link(elsewhere, path)
    else:
        {"link": lambda: elsewhere.write_bytes(old), "link to a folder": elsewhere.mkdir}.get(kind, str)()
        path.symlink_to(elsewhere)
    return path


@pytest.fixture
def refused(kvproof):
    """Give a caller that demands status 2, with the file named and nothing changed."""

    def call(named, *words):
        before = snapshot()
        ran = kvproof(*words)
        assert (ran.status, f"{named}:" in ran.err) == (2, True), ran.err
        assert snapshot() == before

    return call


@pytest.fixture(params=["this release", "release 1.0"])
def written(request, kvproof):
    """The folders `report`, `site` and `archive`, of one run with a failure."""
    if request.param == "release 1.0":
        for name in ("report", "site", "archive"):
            shutil.copytree(RELEASED / name, name, copy_function=shutil.copyfile)
    else:
        assert kvproof("merge", ENTRY, "--out", "report", "--archive", "archive").status == 1
        assert kvproof("dashboard", RELEASED / "archive", "--out", "site").status == 0


@pytest.fixture
def passed(tmp_path_factory, result_of, record_of):
    """The folder of a later run, of the sample's name, that has no evidence."""
    folder = tmp_path_factory.mktemp("passed")
    publish(record_of([result_of("a.b")], name="sample", started="2100-01-01T00:00:00Z"), folder)
    return folder


COMMANDS = {
    "run": ["run"],
    "script": ["script", "train.py"],
    "selftest": ["selftest"],
    "explore": ["explore"],
    "merge": ["merge", ENTRY],
    "dashboard": ["dashboard", RELEASED / "archive"],
}


@pytest.fixture
def no_work(monkeypatch, kvproof):
    Path("train.py").touch()
    for owner, name in ((plan, "prepare"), (single_target, "prepare"), (interpreter.Interpreter, "__init__")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the work began"))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_refuses_before_its_work(refused, no_work, command):
    refused(put("index.html"), *COMMANDS[command], "--out", ".")
    refused("train.py", *COMMANDS[command], "--out", "train.py/below")


@pytest.mark.parametrize("command", ["run", "script", "merge"])
def test_a_file_in_the_archive_s_way_is_found_before_the_reports_go(refused, no_work, command):
    shutil.copytree(RELEASED / "report", "report")
    refused(put("archive/runs"), *COMMANDS[command], "--out", "report", "--archive", "archive")


def test_bisect_looks_at_every_release_s_folder_first(refused, no_work):
    words = "bisect", "numpy", "1.0", "3.0", "--releases", "2.0", "--target", "reference", "--out", "out"
    refused(put("out/2.0/summary.md"), *words)


def test_the_python_interface_refuses_too(no_work):
    with pytest.raises(UsageError, match=r"results\.json: a file that kvproof did not write"):
        script.check("train.py", out=put("out/results.json").parent)


@pytest.mark.parametrize("jobs", ["0", "2"])
def test_pytest_refuses_before_its_first_cell(project, jobs):
    theirs = put("kvproof-report/junit.xml")
    before = snapshot("kvproof-report")
    command = [sys.executable, "-m", "pytest", "kvproof.toml", "-n", jobs]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (ran.returncode, f"{theirs}:" in ran.stdout + ran.stderr) == (2, True), ran.stdout
    assert "passed" not in ran.stdout
    assert snapshot("kvproof-report") == before


@pytest.mark.parametrize("name", [*REPORTS, MANIFEST, "evidence"])
def test_a_user_s_file_with_no_record_beside_it_is_in_the_way(refused, name):
    refused(put(f"out/{name}"), "merge", ENTRY, "--out", "out")


@pytest.mark.parametrize("kind", ["file", "edit"])
@pytest.mark.parametrize("name", [*REPORTS, EVIDENCE])
def test_a_user_s_file_in_the_place_of_a_report_is_in_the_way(refused, written, passed, name, kind):
    refused(put(f"report/{name}", kind), "merge", passed, "--out", "report")


@pytest.mark.parametrize("kind", ["folder", "pipe", "link", "hard link", "link to a folder", "link to nothing"])
def test_whatever_else_has_a_report_s_name_is_in_the_way(refused, written, kind):
    refused(put("report/summary.md", kind), "merge", ENTRY, "--out", "report")


def test_evidence_is_not_written_or_deleted_through_a_link(refused, written):
    Path("report/evidence").rename("kept")
    Path("report/evidence").symlink_to("../kept")
    refused("report/evidence", "merge", ENTRY, "--out", "report")


def test_a_report_of_release_1_that_was_edited_within_is_told_by_its_time(refused):
    shutil.copytree(RELEASED / "report", "report", copy_function=shutil.copyfile)
    page = Path("report/index.html")
    page.write_text(page.read_text().replace("<main>", "<main>Checked on Monday."))
    os.utime(page, (later := page.stat().st_mtime + 3600, later))
    refused(page, "merge", ENTRY, "--out", "report")


def test_a_folder_is_used_again_and_the_user_s_files_in_it_stay(kvproof, written, passed):
    for name in ("notes.md", "evidence/fig-20260101.json", f".{'0' * 32}.tmp", "more/results.json"):
        put(f"report/{name}")
    shutil.copy(f"report/{EVIDENCE}", "report/evidence/kept-0123abcd.json")
    os.link("report/index.html", "report/last-night.html")
    ours = {f"report/{name}" for name in (*REPORTS, EVIDENCE, MANIFEST)}
    theirs = {name: content for name, content in snapshot("report").items() if name not in ours}
    Path("link").symlink_to("report")

    assert kvproof("merge", passed, "--out", "link").status == 0
    assert load_record(Path("report")) == load_record(passed)
    assert not Path("report", EVIDENCE).exists()
    assert kvproof("clean", "report").status == 0
    assert snapshot("report") == theirs


def test_a_folder_that_lost_its_manifest_is_used_again(kvproof, written, passed):
    assert kvproof("merge", passed, "--out", "report", "--archive", "archive").status == 0
    assert kvproof("merge", ENTRY, "--out", "report", "--archive", "archive").status == 1
    Path("report", MANIFEST).unlink()
    assert kvproof("clean", "report").status == 0
    assert snapshot("report") == {}


def test_a_dashboard_that_lost_its_manifests_is_used_again(kvproof, passed):
    assert kvproof("merge", ENTRY, "--out", "out", "--archive", "archive").status == 1
    assert kvproof("dashboard", "archive", "--out", "site").status == 0
    for manifest in list(Path("site").rglob(MANIFEST)):
        manifest.unlink()
    assert kvproof("merge", passed, "--out", "out", "--archive", "archive").status == 0
    assert kvproof("dashboard", "archive", "--out", "site").status == 0


def test_evidence_takes_another_name_where_the_user_has_its_own(kvproof):
    theirs = put(f"out/{EVIDENCE}")
    assert kvproof("merge", ENTRY, "--out", "out").status == 1
    (name,) = (result.evidence for result in load_record(Path("out")).results if result.evidence)
    assert Path("out", name).read_bytes() == (ENTRY / EVIDENCE).read_bytes() != theirs.read_bytes()


def test_a_file_that_turns_up_during_a_run_stays_and_the_other_reports_are_written(kvproof):
    theirs = put("out/results.json")
    with pytest.raises(UsageError, match=r"results\.json: a file that kvproof did not write"):
        publish(load_record(ENTRY), Path("out"), archive=Path("archive"))
    assert "accuracy" in theirs.read_text()
    assert Path("out/index.html").is_file() and len(list(Path("archive/runs").iterdir())) == 1


def test_a_writer_that_is_cut_off_at_any_file_leaves_a_folder_that_is_used_again(kvproof, monkeypatch, passed):
    write, writes_left = folder_module.write_atomically, 0

    def cut_off(*arguments):
        nonlocal writes_left
        if (writes_left := writes_left - 1) == 0:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(folder_module, "write_atomically", cut_off)
    for number in range(1, 100):
        out = shutil.copytree(RELEASED / "report", f"out-{number}", copy_function=shutil.copyfile)
        writes_left = number
        if kvproof("merge", ENTRY, "--out", out).status != 130:
            break
        assert kvproof("clean", out).status == 0
        assert snapshot(out) == {}
    assert len(REPORTS) < number < 99


def test_writers_that_share_a_folder_lose_none_of_each_other_s_files(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: Folder(tmp_path).write({f"{number % 4}.txt": str(number)}), range(40)))
    assert Folder(tmp_path).others() == []


def test_a_manifest_cannot_name_a_file_outside_its_folder(kvproof):
    Folder(Path()).write({"outside.txt": "text"})
    manifest = json.loads(Path(MANIFEST).read_text())
    digests = manifest["written_by_kvproof"]["outside.txt"]
    manifest["written_by_kvproof"] = {"../outside.txt": digests, str(Path("outside.txt").absolute()): digests}
    put(f"out/{MANIFEST}").write_text(json.dumps(manifest))
    kvproof("clean", "out")
    assert Path("outside.txt").read_text() == "text"


def test_reports_do_not_go_into_an_entry_of_an_archive(kvproof, written, passed):
    (entry,), before = Path("archive/runs").iterdir(), snapshot()
    assert kvproof("merge", passed, "--out", entry).status == 2
    assert snapshot() == before


@pytest.fixture
def expired(kvproof, written, passed):
    """The older of two entries."""
    (entry,) = Path("archive/runs").iterdir()
    assert kvproof("merge", passed, "--out", "later", "--archive", "archive").status == 0
    return entry


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("model.pt", "file"), ("plots", "folder"), ("data", "link to a folder"), (EVIDENCE, "file"), (EVIDENCE, "edit")],
)
def test_prune_drops_nothing_while_a_user_s_file_is_in_an_expired_entry(refused, expired, name, kind, flags):
    refused(put(expired / name, kind), "prune", "archive", "--keep", 1, *flags)


@pytest.mark.parametrize("written", ["this release"], indirect=True)
def test_prune_keeps_a_record_that_was_edited(refused, expired):
    record = expired / "results.json"
    record.write_text(record.read_text().replace('"notes": [', '"notes": ["seen"'))
    refused(record, "prune", "archive", "--keep", 1)


def test_prune_keeps_another_run_s_record_that_was_put_in_an_entry(refused, expired):
    record = expired.rename(expired.with_name("20200101-000000-0123456789ab")) / "results.json"
    refused(record, "prune", "archive", "--keep", 1)


def test_prune_does_not_follow_a_link_to_an_entry(refused, expired):
    expired.rename("kept")
    expired.symlink_to(Path("kept").absolute())
    refused(expired, "prune", "archive", "--keep", 1)


def test_prune_drops_its_entry_and_leaves_what_only_looks_like_its_own(kvproof, expired):
    shutil.copytree(expired, "archive/runs/exp1")
    put("archive/runs/20200101-000000-0123456789ab/results.json")
    Path("archive/runs/.link.draft").symlink_to("exp1")
    for name in (".paper.draft", f".{'a' * 32}.draft"):
        os.utime(put(f"archive/runs/{name}/notes.md").parent, (0, 0))
    os.utime("archive/runs/.link.draft", (0, 0), follow_symlinks=False)
    left = {name: content for name, content in snapshot("archive").items() if not name.startswith(str(expired))}

    ran = kvproof("prune", "archive", "--keep", 1)

    assert (ran.status, "runs/exp1" in ran.err) == (0, True)
    assert snapshot("archive") == left


def test_a_folder_under_a_run_s_name_in_the_archive_is_not_taken_for_the_run(kvproof):
    assert kvproof("merge", ENTRY, "--out", "out", "--archive", "archive").status == 1
    (entry,) = Path("archive/runs").iterdir()
    theirs = put(entry / "results.json")
    ran = kvproof("merge", ENTRY, "--out", "out", "--archive", "archive")
    assert (ran.status, f"{entry}:" in ran.err, "accuracy" in theirs.read_text()) == (2, True, True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "edit") for name in [*PAGES, f"run/{ENTRY.name}/{EVIDENCE}"]),
        *((name, "link to a folder") for name in ("run", "badge", f"run/{ENTRY.name}")),
    ],
)
def test_a_user_s_file_in_the_dashboard_s_way_is_named(refused, written, name, kind):
    refused(put(f"site/{name}", kind), "dashboard", RELEASED / "archive", "--out", "site")


@pytest.mark.parametrize("has_theirs", [False, True])
def test_the_dashboard_drops_only_its_own_files_of_runs_that_are_gone(kvproof, written, has_theirs, tmp_path):
    assert kvproof("merge", ENTRY, "--name", "other", "--out", "out", "--archive", "other").status == 1
    names = [
        f"run/{ENTRY.name}/notes.md",
        "run/20200101-000000-0123456789ab/index.html",
        "history/a.html",
        "badge/a.json",
    ]
    theirs = {put(f"site/{name}") for name in names if has_theirs}

    assert kvproof("dashboard", "other", "--out", "site").status == 0
    assert kvproof("dashboard", "other", "--out", "fresh").status == 0

    fresh = {"site" / file.relative_to("fresh") for file in Path("fresh").rglob("*") if file.is_file()}
    assert {file for file in Path("site").rglob("*") if file.is_file()} == fresh | theirs
    assert Path("site/run", ENTRY.name).exists() == has_theirs


@pytest.mark.parametrize("kind", ["file", "folder", "link to nothing"])
def test_init_writes_nothing_beside_what_has_one_of_its_names(kvproof, kind):
    put("kvproof_driver.py", kind)
    before, ran = snapshot(), kvproof("init")
    assert (ran.status, "kvproof_driver.py" in ran.err, snapshot()) == (2, True, before)
