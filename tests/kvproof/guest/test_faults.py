"""The catalogue of faults. That each one bites is for `kvproof selftest` to show."""

import re
import subprocess
import sys

from kvproof.checks.registry import INVARIANTS
from kvproof.guest import faults
from kvproof.guest.faults.fault import around, fired


def test_every_invariant_has_a_fault_and_every_fault_cites_a_report():
    catalogue = faults.catalogue().values()
    assert len(catalogue) >= 50
    assert {invariant for fault in catalogue for invariant in fault.invariants} == set(INVARIANTS)
    for fault in catalogue:
        assert re.fullmatch(r"https://github\.com/[\w.-]+/[\w.-]+/(pull|issues|commit)/\w+", fault.source)
        assert fault.invariants and fault.summary.endswith(".")


def test_no_fault_hides_another_of_its_name():
    defined = [each for module in faults._MODULES for each in vars(module).values() if isinstance(each, faults.Fault)]
    assert len(defined) == len(faults.catalogue())


def test_listing_the_faults_does_not_import_what_they_patch():
    code = "import sys, kvproof.guest.faults as f; f.catalogue(); print([m for m in sys.modules if 'kvref' in m])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout == "[]\n"


def test_a_fault_leaves_its_mark_only_where_it_makes_a_difference(tmp_path, monkeypatch):
    mark = tmp_path / "fired"
    monkeypatch.setenv(faults.FIRED_VARIABLE, str(mark))
    assert (fired(0), mark.exists()) == (False, False)
    assert (fired([1]), mark.exists()) == (True, True)


def test_a_patch_is_given_the_original_and_the_instance(monkeypatch):
    import textwrap

    monkeypatch.setattr(textwrap.TextWrapper, "fill", textwrap.TextWrapper.fill)
    around("textwrap:TextWrapper.fill")(lambda fill, wrapper, text: fill(wrapper, text).upper())
    assert textwrap.TextWrapper(width=3).fill("ab cd") == "AB\nCD"
