import codecs
import re
from pathlib import Path

import pytest

from kvproof.config.matrix import find_config, has_matrix, load_config
from kvproof.config.targets import Axes
from kvproof.model.errors import UsageError

PROJECT = Path(__file__).parents[3]
WHOLE = """\
seed = 7
devices = [1, 2, 4]
checks = ["counts.*"]

[targets."mxnet-1.4.1"]
driver = "mxnet"
python_version = "3.7"
requirements = ["mxnet==1.4.1", "numpy>=1.8,<1.15"]
variables = { Threads = 1 }
launcher = ["mpirun", "-n", "{ranks}"]
deadline_s = 5
workers = [3]

[[known]]
cells = ["*/counts.updates[adam,on-worker]"]
cause = "update-count"
reason = "Upstream."
intermittent = true
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "kvproof-night.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


def test_every_part_of_a_config_is_read(load):
    config = load(WHOLE)
    assert (config.name, config.seed, config.axes) == ("night", 7, Axes(devices=(1, 2, 4), checks=("counts.*",)))
    [recipe], [known] = config.targets, config.known
    assert (recipe.python_version, recipe.requirements) == ("3.7", ("mxnet==1.4.1", "numpy>=1.8,<1.15"))
    assert (recipe.target.name, recipe.target.driver, recipe.axes) == ("mxnet-1.4.1", "mxnet", Axes(workers=(3,)))
    assert (recipe.target.variables, recipe.target.deadline_s) == ({"Threads": "1"}, 5)
    assert recipe.target.launcher == ("mpirun", "-n", "{ranks}")
    assert (known.cells, known.cause) == (("*/counts.updates[adam,on-worker]",), ("update-count",))
    assert known.intermittent


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + WHOLE.encode(),
        WHOLE.replace("\n", "\r\n").encode("utf-16"),
        WHOLE.replace("devices =", "Devices =").replace("[targets", "[TARGETS").replace('"mxnet"', '"MXNet"'),
        WHOLE.replace("python_version", "python-version").replace("[[known]]", "[known]"),
        WHOLE.replace("[1, 2, 4]", '"1, 2,4"').replace("[3]", "3").replace('["counts.*"]', '"counts.*"'),
        WHOLE.replace("[1, 2, 4]", '["4", "1 - 2", 2.0]').replace("= 7", '= " 7"').replace("true", '"Yes"'),
        WHOLE.replace('["mpirun", "-n", "{ranks}"]', '"mpirun -n {ranks}"').replace("= 5", '= "5 s"'),
        WHOLE + "\n[script]\nsteps = 3\n",
    ],
)
def test_a_config_means_the_same_however_it_was_saved_or_typed(load, saved):
    assert load(saved) == load(WHOLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("devics = 2", "there is no key 'devics'. Did you mean 'devices'?"),
        ("[targets.torch]\nkvstore = 'ddp'", "targets.torch: there is no key 'kvstore'. Did you mean 'kvstores'?"),
        ("checks = 'counts.updats'", "checks: there is no check 'counts.updats'. Did you mean 'counts.updates'?"),
        ("checks = 'cuonts.*'", "Did you mean 'counts.*'?"),
        ("[targets.pytorch]", "there is no built-in driver 'pytorch'. Did you mean 'torch'?"),
        ("[targets.a]\ndriver = 'gone.py'", "targets.a.driver: there is no file"),
        ("[targets.mxnet-1.9.1]\ndriver = 'mxnet'", "a name with dots needs quotes"),
        ("[targets.'a/b']\ndriver = 'mxnet'", "is not a target's name"),
        ("[[targets]]\nname = 'torch'", "with single brackets"),
        ("[targets.torch]\npython_version = 3.10", "put the version in quotes"),
        ("[targets.torch]\npython = 'python3'\nrequirements = 'torch'", "not both"),
        ("[targets.torch]\nrequirements = 'torch numpy'", "is not one requirement"),
        ("[targets.torch]\ndeadline_s = nan", "targets.torch.deadline_s: nan is not a number of seconds"),
        ("[targets.torch]\nseed = 1", "move it above the first [table]"),
        ("devices = 10000", "devices: '10000' is not a whole number from 1 to 64"),
        ("devices = '1-999999999999'", "from 1 to 64"),
        ("devices = [0]", "from 1 to 64"),
        ("devices = 1.5", "from 1 to 64"),
        ("devices = true", "from 1 to 64"),
        ("devices = []", "devices: the list is empty"),
        ("checks = []", "checks: the list is empty"),
        ("devices = 1\nDevices = 2", "`devices` is given twice"),
        ("notebooks = 'none/*.ipynb'", "no notebook matches"),
        ("[[known]]\ncells = '*'\ncause = 'hang'", "known entry 1: a known failure needs `reason`"),
        ("[[known]]\ncells = '*'\ncause = 'hang'\nreason = ' '", "known entry 1: reason:"),
        ("[[known]]\ncells = ['*', '!*/d4/*']\ncause = 'hang'\nreason = 'r'", "`!` leaves out checks only"),
        ("format = 2", "Upgrade"),
        ("devices = [1, 2", "not valid TOML"),
        ("seed = 1\ndevices =\xa02", r"(at line 2, column 10): 'devices =\xa02'"),
        ("# devices = 2\n", "the config is empty"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, content, message):
    with pytest.raises(UsageError, match=f"kvproof-night.toml: .*{re.escape(message)}"):
        load(content)


def test_without_a_file_the_reference_is_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [recipe.target.driver for recipe in find_config(None).targets] == ["reference"]
    (tmp_path / "kvproof.toml").write_text("targets = 'Torch, mxnet'")
    assert [recipe.target.driver for recipe in find_config(None).targets] == ["torch", "mxnet"]


def test_settings_for_scripts_alone_are_no_matrix(tmp_path):
    (path := tmp_path / "kvproof.toml").write_text("[script]\nsteps = 3\n")
    assert not has_matrix(path)


@pytest.mark.parametrize("path", sorted(PROJECT.glob("nightly/*.toml")), ids=lambda path: path.name)
def test_the_projects_own_configs_load(path):
    assert load_config(path).targets
