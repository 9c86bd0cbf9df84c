"""The stand-in, and kvref's kernels, against the real CuPy as the extra `gpu` installs it. No card is needed."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from . import stand_in
from .lines import outcomes

pytestmark = [pytest.mark.frameworks, pytest.mark.nightly]
HERE = Path(__file__).parent
PROJECT = HERE.parents[2]

WITH_LISTS = """\
x + [1, 2]
(1, 2) * x
x[:] = [3, 4]
m[0] = range(2)
x.clip([0, 0], [1, 1])
np.clip(x, [0, 0], 1)
np.where([True, False], x, [1, 2])
np.concatenate([x, [1, 2]])
np.stack([x, (1, 2)])
""".splitlines()
OTHERS = """\
x[[0, 1]] = [3, 4]
x[:] = 3
x[:] = i
m[0, [0, 1]]
m.reshape([4, 1])
x + np.float64(2)
i * 2.5
np.add(i, x, out=i)
np.add(x, x, dtype="float64")
np.add(x, x, where=x > 0)
np.add(x, x, order="C")
np.maximum.reduce(x)
np.spacing(x)
np.insert(x, 0, 1)
x.sum(initial=1)
x.item(0)
x.fill([1])
x.astype("float64", casting="unsafe")
x.astype(object)
x.astype(">f4")
x.astype("longdouble")
""".splitlines()


@pytest.fixture(scope="module")
def real(python_with):
    extra = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["gpu"]
    python = python_with(*extra, f"cupy-cuda13x=={stand_in.API['cupy']}", "ml_dtypes")

    def call(script, *arguments, python=python):
        variables = os.environ | {"PYTHONPATH": str(PROJECT / "kvstore")}
        return json.loads(subprocess.check_output([python, HERE / script, *arguments], env=variables, timeout=900))

    call.folder = python.parents[1]
    return call


def test_the_recorded_signatures_are_those_of_the_real_cupy(real):
    assert real("record_cupy.py") == stand_in.API


def test_the_stand_in_refuses_what_cupy_refuses_and_kvref_takes_lists_all_the_same(real, stand_in_gpus, tmp_path):
    (tmp_path / "lines").write_text("\n".join(WITH_LISTS + OTHERS))
    seen = real("on_real_cupy.py", "lines", tmp_path / "lines")
    stand_in_gpus(1)
    assert outcomes(WITH_LISTS + OTHERS, raw=True) == seen["cupy"]
    assert {seen["cupy"][line] for line in WITH_LISTS} == {"refused"}
    stand_in_gpus(0)
    assert outcomes(WITH_LISTS, raw=False) == {line: seen["kvref"][line] for line in WITH_LISTS}
    assert "refused" not in {seen["kvref"][line] for line in WITH_LISTS}


def test_the_environment_of_ci_gpu_finds_the_libraries_of_the_python_that_it_stands_on(real, tmp_path):
    create = "import environment, pathlib, sys; environment.create(pathlib.Path(sys.argv[1]))"
    command = [real.folder / "bin" / "python", "-c", create, tmp_path / "above"]
    subprocess.run(command, cwd=PROJECT / "ci" / "proving", check=True, timeout=300)
    (tmp_path / "log").mkdir()
    seen = real("on_real_cupy.py", "calls", tmp_path / "log", python=tmp_path / "above" / "bin" / "python")
    assert seen["kernels"] and all(Path(path).is_relative_to(real.folder) for path in seen["taken_from"])


def test_cupy_takes_each_call_of_kvref_s_and_nvrtc_compiles_its_kernel(real, stand_in_variables, list_cards, tmp_path):
    """The calls are those of kvref's tests, of the matrix and of the tutorials, each run on the stand-in."""

    def run(*arguments, **variables):
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, timeout=900)
        assert done.returncode == 0, done.stdout.decode()

    list_cards(4)
    (log := tmp_path / "log").mkdir()
    variables = stand_in_variables(4) | {"STAND_IN_LOG": str(log)}
    (tmp_path / "kvproof.toml").write_text(
        f"devices = [2]\nnotebooks = {json.dumps(str(PROJECT / 'tutorials' / '*.ipynb'))}\n"
        '[targets.reference]\nkvstores = ["local", "device", "nccl", "dist_device_sync"]\n'
        "[targets.reference.variables]\n"
        + "".join(f"{name} = {json.dumps(text)}\n" for name, text in variables.items())
    )
    run("pytest", HERE.parent, "-k", "stand-in", "-p", "no:cacheprovider", STAND_IN_LOG=str(log))
    run("kvproof", "run", "-n", "0", "--require-gpus", "4", **variables)

    seen = real("on_real_cupy.py", "calls", log)
    assert seen["complaints"] == {}
    assert {"cupy_add__float32_float32_float32", "cupy_copy__float32_bfloat16", "cupy_take"} <= set(seen["kernels"])
    assert seen["calls_on_import"] == []  # so a driver may import CuPy before it forks
    taken_from = " ".join(path for path in seen["taken_from"] if Path(path).is_relative_to(real.folder))
    assert taken_from == " ".join(seen["taken_from"]), "a toolkit of this machine's stood in for the extra"
    assert all(part in taken_from for part in ("libnvrtc.", "libcublas.", "nvidia/cu13/include"))
