"""Bugs planted in accelerate, transformers and Lightning, each by an edit to the source of one function.

The file that `FAULT_CHOICE` names holds the edit as JSON, or nothing: the module, the function, old text and new.
"""

import functools
import importlib
import inspect
import json
import os
from pathlib import Path


def _codes(code):
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _codes(constant)


def plant():
    if not (choice := Path(os.environ["FAULT_CHOICE"]).read_text()):
        return
    module_name, name, old, new = json.loads(choice)
    module = importlib.import_module(module_name)
    function = inspect.unwrap(functools.reduce(getattr, name.split("."), module))
    function = getattr(function, "__func__", function)
    source = inspect.getsource(function)
    assert old in source, f"{name} does not hold {old!r}"
    edited = inspect.getsource(module).replace(source, source.replace(old, new))
    function.__code__ = next(
        each for each in _codes(compile(edited, module.__file__, "exec")) if each.co_qualname == name
    )
