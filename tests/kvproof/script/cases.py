"""Reads the corpus. corpus/cases.toml explains a case's fields."""

import tomllib
from pathlib import Path

CORPUS = Path(__file__).with_name("corpus")


def cases_in(files):
    return {name: case for file in files for name, case in tomllib.loads(file.read_text()).items()}


def text_of(case):
    text = (CORPUS / case["script"]).read_text()
    for old, new in case.get("edits", []):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text
