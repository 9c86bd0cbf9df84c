"""docs/kvref.md says what the code does."""

import dataclasses
import re
from pathlib import Path

import kvref

PAGE = (Path(__file__).parents[2] / "docs" / "kvref.md").read_text()


def test_the_examples_run(backend):
    namespace = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), namespace)
    assert namespace["trainer"].num_update == 1


def test_each_setting_is_listed_with_its_default():
    for field in dataclasses.fields(kvref.Settings):
        assert f"| `{field.name}` | {field.default} |" in PAGE


def test_each_optimizer_is_listed_with_its_defaults():
    common = {field.name for field in dataclasses.fields(kvref.optimizer.Optimizer)}
    rows = re.findall(r"^\| `([a-z]+)` \| (0\.\d+) \| (.*) \|$", PAGE, re.MULTILINE)
    assert len(rows) == 7
    for name, rate, listed in rows:
        made = vars(kvref.optimizer.create(name))
        assert made["learning_rate"] == float(rate)
        assert eval(f"dict({listed.replace('`', '')})") == {key: made[key] for key in made.keys() - common}
