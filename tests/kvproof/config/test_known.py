import pytest

from kvproof.config.known import KnownFailure, apply_known
from kvproof.model.record import Result


def judged(verdict, cause=None, *, plays=(), devices=2, intermittent=False):
    entry = KnownFailure(cells=("t/*/d2/*",), cause=("update-count",), reason="Upstream.", intermittent=intermittent)
    place = {"target": "t", "kvstore": "local", "devices": devices, "workers": 1, "device_mode": "simulated"}
    cell_id = f"t/local/d{devices}/w1/counts.updates[adam]"
    result = Result(id=cell_id, check="counts.updates", verdict=verdict, cause=cause, plays=plays, **place)
    return apply_known(result, [entry])


@pytest.mark.parametrize("plays", [(), ("update-count", "update-count"), ("update-count", "pass")])
def test_a_listed_cause_in_a_listed_cell_is_known_and_gives_its_reason(plays):
    result = judged("fail", "update-count", plays=plays)
    assert (result.verdict, result.notice) == ("known", "Upstream.")


@pytest.mark.parametrize(("cause", "plays"), [("hang", ()), ("update-count", ("update-count", "hang"))])
def test_another_cause_in_either_play_still_fails(cause, plays):
    result = judged("fail", cause, plays=plays)
    assert result.verdict == "fail"
    assert "failed with hang" in result.notice


def test_the_same_cause_in_another_cell_still_fails():
    assert judged("fail", "update-count", devices=4).verdict == "fail"


def test_an_error_is_never_known():
    assert judged("error", "update-count").verdict == "error"


def test_a_listed_cell_that_passes_gets_a_notice_unless_it_is_intermittent():
    assert judged("pass").verdict == "pass"
    assert "drop or narrow the entry" in judged("pass").notice
    assert judged("pass", intermittent=True).notice == ""
