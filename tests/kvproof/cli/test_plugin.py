import os
import subprocess
import sys

import pytest


def pytest_run(*words):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # Other plugins that happen to be installed take longer to load than these runs do.
    plugins = ["--disable-plugin-autoload", "-p", "kvproof.matrix.plugin", "-p", "xdist.plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=variables)


def test_pytest_under_xdist_gives_the_record_that_kvproof_run_gives(kvproof, project):
    project.lose_the_fourth_device()
    kvproof("run", "-n", 0, "--out", "direct")
    (project.folder / "test_other.py").write_text("def test_other(): pass")

    ran = pytest_run("-n", "2")
    assert ran.returncode == 1
    assert "1 failed, 6 passed" in ran.stdout
    assert "replay: kvproof run" in ran.stdout
    assert project.substance() == project.substance("direct")

    project.edit_driver()
    assert pytest_run("--lf").returncode == 0
    assert project.verdicts() == {"mine/table/d4/w1/aggregation.sum[int,push]": "pass"}


def test_a_keyword_narrows_the_run_and_the_record_says_so(project):
    assert pytest_run("-k", "broadcast and d2").returncode == 0
    assert project.verdicts() == {"mine/table/d2/w1/replicas.broadcast[init]": "pass"}
    assert project.record()["run"]["selection"] == "-k 'broadcast and d2'"


@pytest.mark.parametrize("words", [("-k", "d2 and stock_loss"), ("kvproof.toml::mine/table/d2/w1::counts.epochs",)])
def test_a_cell_that_has_no_meaning_gets_its_skip_when_pytest_names_it(project, words):
    (project.folder / "kvproof.toml").write_text('devices = [2]\n[targets.mine]\ndriver = "kvproof_driver.py"\n')
    pytest_run(*words)

    assert set(project.verdicts().values()) == {"skip"}


def test_pytest_fails_where_every_cell_was_skipped(project):
    ran = pytest_run("--kvproof-check", "aggregation.sum[int,pushpull]")

    assert ran.returncode == 1
    assert "no cell was judged" in ran.stdout


def test_a_wrong_config_is_a_collection_error_that_names_the_place(project):
    project.configure(top="devcies = 2")
    ran = pytest_run()

    assert ran.returncode == 2
    assert "there is no key 'devcies'. Did you mean 'devices'?" in ran.stdout


def test_the_plugin_loads_nothing_more_in_a_project_without_a_config(kvproof, tmp_path):
    (tmp_path / "test_modules.py").write_text(
        "import sys\n"
        "def test_modules():\n"
        "    ours = {name for name in sys.modules if name.startswith(('kvproof', 'numpy', 'msgspec'))}\n"
        "    packages = {'kvproof', 'kvproof.matrix', 'kvproof.config'}\n"
        "    assert ours == packages | {'kvproof.matrix.plugin', 'kvproof.config.flags'}\n"
    )
    ran = pytest_run()

    assert ran.returncode == 0, ran.stdout
    assert not (tmp_path / "kvproof-report").exists()


def test_a_cell_that_pytest_runs_twice_keeps_its_failure(project):
    (project.folder / "conftest.py").write_text(
        "import pathlib\n"
        "def pytest_collection_modifyitems(items):\n"
        "    items[:] = [items[0], items[-1], items[0]]\n"
        "def pytest_runtest_logfinish():\n"
        "    pathlib.Path('mended').touch()\n"
    )
    project.edit_driver("sum(parts)", f"sum(parts[: 3 + __import__('os').path.exists('{project.folder}/mended')])")

    assert "1 failed, 2 passed" in pytest_run().stdout
    assert project.verdicts()["mine/table/d4/w1/aggregation.sum[int,push]"] == "fail"


def test_a_session_that_is_killed_leaves_no_earlier_record(kvproof, project):
    assert kvproof("run", "--devices", 1).status == 0
    (project.folder / "conftest.py").write_text("import os\ndef pytest_runtest_setup():\n    os._exit(9)\n")

    assert pytest_run().returncode == 9
    assert list((project.folder / "kvproof-report").iterdir()) == []
