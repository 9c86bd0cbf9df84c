import pytest
from packaging.version import Version

from kvproof.config.targets import TargetSpec
from kvproof.model.cell import Target
from kvproof.model.errors import CannotTell
from kvproof.model.record import Result
from kvproof.tools.bisection import find_change, pinned, releases_between

STATES = {".": ("pass", None), "F": ("fail", "update-count"), "C": ("fail", "crash"), "?": ("error", "environment")}


def search(history):
    """Bisect releases "0", "1", ..., each in the state of one character, beside a cell that always fails."""
    tried = []

    def judge(release):
        tried.append(release)
        state = history[int(release)]
        place = {"target": "t", "kvstore": "k", "devices": 2, "workers": 1, "device_mode": "simulated", "check": "c"}
        cells = {"watched": STATES[state], "other": STATES["?" if state == "?" else "C"]}
        return {name: Result(id=name, verdict=it[0], cause=it[1], **place) for name, it in cells.items()}

    change = find_change([str(number) for number in range(len(history))], judge)
    assert len(set(tried)) == len(tried)
    assert [failure.id for failure in change.failures] == ["watched"]
    return change[:4], len(tried)


@pytest.mark.parametrize("first_bad", range(1, 33))
def test_the_first_bad_release_is_found_in_a_logarithmic_number_of_tries(first_bad):
    found, tries = search("." * first_bad + "F" * (33 - first_bad))
    assert found == ("broke", str(first_bad - 1), str(first_bad), [])
    assert tries <= 2 + 5


@pytest.mark.parametrize(
    ("history", "found"),
    [
        ("FFF..", ("was fixed", "2", "3", [])),
        ("?.F??F?", ("broke", "1", "2", [])),
        ("..??FF", ("broke", "1", "4", ["2", "3"])),
        ("..C..F", ("broke", "4", "5", [])),
        ("F..C..", ("was fixed", "0", "1", [])),
    ],
)
def test_releases_that_do_not_install_or_fail_otherwise_are_stepped_over(history, found):
    assert search(history)[0] == found


@pytest.mark.parametrize("history", ["....", "FFF", "???", "?F?"])
def test_no_change_is_invented(history):
    with pytest.raises(CannotTell):
        search(history)


def test_releases_are_ordered_as_versions():
    listed = [Version(name) for name in ("1.10", "0.9", "1.9.post0", "1.9", "2.1")]
    assert releases_between(Version("1.2"), Version("2.0"), listed) == ["1.2", "1.9", "1.9.post0", "1.10", "2.0"]


def test_the_release_replaces_the_targets_own_pin_and_keeps_the_rest():
    target = Target(name="t", driver="torch", python="")
    spec = TargetSpec(target=target, requirements=("My_Lib[fast]>=1", "numpy<2"), base_requirements=("torch",))
    changed = pinned(spec, "my-lib", "1.5")
    assert (changed.requirements, changed.base_requirements) == (("my-lib[fast]==1.5", "numpy<2"), ("torch",))


@pytest.mark.parametrize(
    ("histories", "found"),
    [
        ({"early": ".FFFF", "late": "....F", "mended": "FF..."}, ("1", ["early"], ["late", "mended"])),
        ({"early": "F....", "late": "FFF.."}, ("3", ["late"], ["early"])),
    ],
)
def test_a_release_is_blamed_only_for_the_cells_that_change_at_it(result_of, histories, found):
    def judge(release):
        return {name: result_of(name, STATES[own[int(release)]][0], id=name) for name, own in histories.items()}

    change = find_change(list("01234"), judge)
    assert (change.after, [it.id for it in change.failures], [it.id for it in change.others]) == found
