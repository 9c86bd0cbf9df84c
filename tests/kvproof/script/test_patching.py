"""The recorder's hooks reach their targets, whenever those are imported."""

import importlib
import importlib.util
import sys
import types
import zipfile
from pathlib import Path

import pytest

from kvproof.guest.recorder import patching


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "late.py"
    for name in ("late", "neighbour"):
        sys.modules.pop(name, None)


def double(module):
    patching.wrap(module, "answer", lambda original: 2 * original())


@pytest.mark.parametrize("before", [None, importlib.import_module, importlib.util.find_spec])
def test_a_module_is_patched_once_by_each_who_asks(library, before):
    library.write_text("def answer(): return 1")
    patching.after_import("late", double)
    if before:
        before("late")
    patching.after_import("late", double)
    module = importlib.import_module("late")
    assert module.answer() == 4
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_module_is_patched_after_a_failed_import(library):
    patching.after_import("late", double)
    library.write_text("raise ImportError")
    with pytest.raises(ImportError):
        importlib.import_module("late")
    library.write_text("def answer(): return 1")
    assert importlib.import_module("late").answer() == 2


def test_a_module_with_the_same_loader_is_left_alone(library, monkeypatch):
    with zipfile.ZipFile(Path(library.parent, "both.zip"), "w") as archive:
        for name in ("late", "neighbour"):
            archive.writestr(f"{name}.py", "def answer(): return 1")
    monkeypatch.syspath_prepend(library.parent / "both.zip")
    patching.after_import("late", double)
    assert [importlib.import_module(name).answer() for name in ("late", "neighbour")] == [2, 1]


@pytest.mark.parametrize(
    ("needed_by", "expected"),
    [(None, [("library.Model.gone", None)]), (("data.order",), [("library.Model.gone", ("data.order",))]), ((), [])],
)
@pytest.mark.parametrize("content", [{}, {"Model": type("Model", (), {})}])
def test_a_hook_that_finds_no_target_is_reported_unless_it_is_optional(monkeypatch, content, needed_by, expected):
    monkeypatch.setattr(patching, "gaps", patching.Gaps())
    module = types.ModuleType("library")
    vars(module).update(content)
    reported = []
    patching.wrap(module, "Model.gone", print, needed_by=needed_by)
    patching.gaps.report_to(lambda *gap: reported.append(gap))
    assert reported == expected
    patching.wrap(module, "Model.gone", print, needed_by=needed_by)  # as after a later import
    assert reported == 2 * expected


def test_a_module_that_is_half_imported_is_patched_at_its_end(library, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "neighbour", types.SimpleNamespace(ask=lambda: patching.after_import("late", double))
    )
    library.write_text("import neighbour\nneighbour.ask()\ndef answer(): return 1")
    assert importlib.import_module("late").answer() == 2
