"""What was not judged never exits with 0, whatever else the run found."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.guest.protocol.script import Ending, Gap, Occurrence
from kvproof.model.record import exit_status
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial
from kvproof.script.verdicts import JUDGES

from .recordings import INIT, STEPS, mean, mean_over, notes, result, sketches, trial_of, verdict, verdicts_of

COMPLETION, GRADIENT = "protocol.completion", "equivalence.gradient"
NOT_JUDGED, DIFFERS = ("error", "gradients-not-judged"), ("fail", "gradient-differs")


def healthy(on_one=mean, **fields):
    trial = trial_of(2, mean, on_one, **fields)
    for number, run in enumerate((*trial.ranks, trial.baseline, trial.joined_replay)):
        for index, step in enumerate(run.steps):
            step.weights, step.state = sketches(np.full(48, index + 1.0)), sketches(np.ones(48))
            step.rates, step.rows = [0.1], [100 * number + index, 100 * number + 50]
    return trial


def status(trial, **options):
    return exit_status(each.verdict for each in verdicts_of(trial, **options).results)


def spoil(runs, index, value=np.nan, **fields):
    for run in runs:
        run.steps[index] = replace(run.steps[index], gradient=sketches(np.full(48, value)), **fields)


def test_each_pass_says_what_it_compared():
    results = verdicts_of(healthy()).results
    needs_no_long_run = [each for each in results if each.message != healthy().no_lives]
    assert [each.check for each in needs_no_long_run if each.verdict != "pass"] == [
        "replicas.state",
        "equivalence.update",
        "data.order",
        "randomness.independent",
    ]
    assert all(each.compared and min(each.compared.values()) > 0 for each in results if each.verdict == "pass")
    assert result(GRADIENT, healthy()).compared == {"steps": STEPS}


@pytest.mark.parametrize("steps", [[], [Step()] * STEPS])
@pytest.mark.parametrize("check", [check for check in JUDGES if check not in (COMPLETION, "init.once")])
def test_steps_that_show_nothing_pass_no_check(check, steps):
    empty = Trace(steps=steps, events=INIT)
    trial = Trial(steps=STEPS, baseline=empty, ranks=[empty] * 2, joined_replay=empty, rank_replays=[empty] * 2)
    assert verdict(check, trial)[0] in ("skip", "error")
    assert verdict(check, trial)[1] != "own-fault"
    assert status(trial) == 3


@pytest.mark.parametrize("check", ["replicas.start", "replicas.drift"])
def test_replicas_with_no_weights_are_an_error(check):
    assert verdict(check, trial_of(2, mean, mean, rates=[0.1])) == ("error", "nothing-compared")


@pytest.mark.parametrize("judge", [lambda _: iter(()), lambda trial: trial.no_such_field])
def test_a_judge_that_says_nothing_or_raises_is_an_error(monkeypatch, judge):
    monkeypatch.setitem(JUDGES, "data.order", judge)
    assert status(healthy()) == 3


@pytest.mark.parametrize("intended", [(), ["summed-loss"]])
def test_a_warning_or_an_intended_cause_does_not_hide_unjudged_steps(intended):
    trial = healthy(lambda own: own.sum(axis=0))
    assert status(trial, intended=intended) == 0
    for replay in (trial.joined_replay, *trial.rank_replays):
        del replay.steps[1:]
    assert verdict(GRADIENT, trial, intended=intended) == NOT_JUDGED
    found = verdicts_of(trial, intended=intended)
    assert "summed-loss" in found.causes
    assert f"also found {'known' if intended else 'warn'} summed-loss" in " ".join(found.notes)


def test_the_steps_after_an_intended_drift_are_not_judged():
    trial = healthy()
    trial.ranks[1].steps[4].weights = sketches(np.zeros(48))
    assert verdicts_of(trial).results[4].verdict == "skip"
    assert (status(trial), status(trial, intended=["weights-drift"])) == (1, 3)


@pytest.mark.parametrize(("how", "cause"), [("crashed", "crash"), ("hung", "hang")])
def test_the_steps_after_an_intended_crash_are_not_judged(how, cause):
    trial = healthy()
    trial.ranks[1].ending = Ending(how=how)
    assert (status(trial), status(trial, intended=[cause])) == (1, 0)
    assert status(replace(trial, steps=STEPS + 1), intended=[cause]) == 3


def test_an_intended_drift_does_not_hide_a_later_one():
    trial = healthy()
    trial.ranks[1].steps[2].state = trial.ranks[1].steps[4].weights = sketches(np.zeros(48))
    assert "weights-drift" not in notes("replicas.drift", trial)
    assert verdict("replicas.drift", trial, intended=["state-drift"]) == ("fail", "weights-drift")


def test_each_cause_of_a_check_is_reported_once():
    trial = healthy()
    trial.ranks[0].events = trial.ranks[1].events = [*INIT, Occurrence(what="wrap-nested")]
    assert notes("init.once", trial) == ""
    for rank in trial.ranks:
        rank.steps[1].gradient = {
            name: (2 * np.frombuffer(each)).tobytes() for name, each in rank.steps[1].gradient.items()
        }
    spoil(trial.ranks, 3)
    assert verdict(GRADIENT, trial) == ("fail", "gradient-factor")
    assert notes(GRADIENT, trial).count("also found fail gradient-differs") == 1


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [0, STEPS - 1])
def test_one_gradient_that_is_not_finite_never_passes(precision, value, index):
    trial = healthy(precision=[precision])
    spoil(trial.ranks, index, value)
    assert verdict(GRADIENT, trial) == DIFFERS
    spoil([trial.joined_replay, *trial.rank_replays], index, value)
    assert verdict(GRADIENT, trial) == NOT_JUDGED


def test_weights_that_are_nan_on_all_ranks_do_not_agree():
    trial = healthy()
    for rank in trial.ranks:
        rank.steps[-1].weights = sketches(np.r_[np.ones(40), np.full(8, np.nan)])
    assert verdict("replicas.drift", trial) == ("error", "drift-not-judged")


@pytest.mark.parametrize(
    ("skipped", "expected"),
    [([2], ("pass", None)), (range(4), ("pass", None)), (range(1, 5), NOT_JUDGED), (range(STEPS), NOT_JUDGED)],
)
def test_an_overflow_on_which_a_scaler_skips_the_update_is_harmless_while_most_steps_are_judged(skipped, expected):
    trial = healthy(precision=["float16"])
    for index in skipped:
        spoil(trial.ranks, index, np.inf, scaler_skips=True)
    assert verdict(GRADIENT, trial) == expected


def test_an_optimizer_may_skip_an_overflow_by_itself():
    trial = healthy(precision=["float16"])
    spoil(trial.ranks, 2, np.inf, weights=trial.ranks[0].steps[3].weights)
    assert verdict(GRADIENT, trial) == ("pass", None)


@pytest.mark.parametrize(("on_one_device", "expected"), [(False, DIFFERS), (True, ("pass", None))])
def test_a_scaler_does_not_excuse_a_nan_that_one_device_lacks(on_one_device, expected):
    trial = healthy(precision=["float16"])
    trial.ranks[1].events = [*INIT, Occurrence(what="scaler-skip", step=2, detail="undefined")]
    trial.ranks[1].steps[2].undefined, trial.joined_replay.steps[2].undefined = True, on_one_device
    assert verdict(GRADIENT, trial) == expected


def test_a_step_too_large_to_record_is_not_judged():
    trial = healthy(lambda own: np.r_[mean(own)[:-1], own[0, -1:]])
    trial.ranks[0].steps[-1].overflowed = True
    assert verdict(GRADIENT, trial) == NOT_JUDGED
    assert "too large to record" in result(GRADIENT, trial).message


@pytest.mark.parametrize(
    ("change", "alone", "words"),
    [
        ({"ending": Ending(how="stalled", error="1024 backward passes")}, STEPS, "1024 backward passes and no step"),
        ({"ending": Ending(how="vanished")}, STEPS, "without returning"),
        ({"events": [*INIT, Occurrence(what="child-trains", site="t.py:9")]}, STEPS, "a child process steps"),
        ({"events": [*INIT, Occurrence(what="child-outlives")]}, STEPS, "left a forked child running"),
        ({"events": [*INIT, *[Occurrence(what="scaler-skip", step=STEPS)] * 3]}, STEPS, "skips every step"),
        ({"steps": [Step()] * 2}, STEPS, "only 2 of 30 steps together"),
        ({}, 30, "where one device takes 30"),
    ],
)
def test_training_that_ends_unseen_is_not_judged(change, alone, words):
    trial = replace(healthy(), steps=30)
    assert "ended after 6 of the 30 steps" in notes(COMPLETION, trial)
    assert verdict(COMPLETION, trial) == ("pass", None)
    trial.ranks[1], trial.baseline = replace(trial.ranks[1], **change), Trace(steps=[Step()] * alone)
    assert verdict(COMPLETION, trial) == ("error", "steps-not-judged")
    assert words in result(COMPLETION, trial).message


@pytest.mark.parametrize(("checks", "failing"), [(None, COMPLETION), (["data.order"], "data.order")])
def test_a_hook_that_found_no_target_is_an_error_of_the_checks_that_need_it(checks, failing):
    trial = healthy()
    trial.ranks[0].gaps = [Gap("torch.gone", checks)]
    [found] = [each for each in verdicts_of(trial).results if each.cause]
    assert (found.check, found.verdict, found.cause) == (failing, "error", "missing-hook")
    assert "torch.gone" in found.message


APART, SHARED = {"weights": sketches(np.zeros(48))}, {"rows": [1, 2]}


@pytest.mark.parametrize(
    ("on_all", "on_rank_1", "splits"),
    [
        ({"computes_on_shards": True}, {}, True),
        ({"elements": 24}, APART, True),
        ({"exchanges_activations": True}, APART, True),
        ({"exchanges_activations": True} | SHARED, {}, True),
        ({"exchanges_activations": True}, {}, False),  # as for negatives from all ranks
        (SHARED, {}, False),
        ({}, APART, False),
    ],
)
def test_a_model_that_is_split_over_the_ranks_is_out_of_scope(on_all, on_rank_1, splits):
    trial = healthy(elements=48)
    trial.baseline.steps[0].elements = 48
    for rank, own in zip(trial.ranks, [on_all, on_all | on_rank_1], strict=True):
        rank.steps = [replace(step, **own) for step in rank.steps]
    assert (verdict(COMPLETION, trial) == ("error", "out-of-scope")) == splits


@pytest.mark.parametrize(
    ("cards", "mode"),
    [(["", ""], "simulated"), (["a", ""], "simulated"), ("aa", "gpu-shared"), ("aba", "gpu-shared"), ("ab", "gpu")],
)
def test_the_device_mode_is_what_the_ranks_report(cards, mode):
    trial = trial_of(len(cards), mean, mean)
    for rank, card in zip(trial.ranks, cards, strict=True):
        rank.steps[0].cards = list(card)
    found = result(GRADIENT, trial)
    assert found.device_mode == mode
    assert set(found.cards) == ({card or "cpu" for card in cards} if any(cards) else set())


@pytest.mark.parametrize(
    ("on_ranks", "expected"),
    [
        (mean, ("pass", None)),
        (lambda own: own.sum(axis=0), ("fail", "gradient-factor")),
        (lambda own: own[0], ("fail", "missing-reduction")),
        (lambda own: mean(own) + 0.1, NOT_JUDGED),
    ],
)
@pytest.mark.parametrize("noise", [0.04, 0.1])
def test_a_gradient_that_rounding_moves_far_is_judged_rank_by_rank(on_ranks, expected, noise):
    trial = trial_of(2, on_ranks, mean, noise=noise, micro_batches=mean_over(8))
    assert verdict(GRADIENT, trial) == expected
    assert "steps" not in result(GRADIENT, trial).compared


@pytest.mark.parametrize(
    ("on_ranks", "expected"),
    [
        (mean, ("pass", None)),
        (lambda own: mean(own) + 0.04, NOT_JUDGED),
        (lambda own: 0.53 * own[0] + 0.47 * own[1], NOT_JUDGED),
        (lambda own: 0.8 * own[0] + 0.2 * own[1], ("fail", "wrong-weighting")),
    ],
)
def test_the_spread_of_16_bit_weights_excuses_a_difference_and_shows_no_match(on_ranks, expected):
    assert (
        verdict(GRADIENT, trial_of(2, on_ranks, mean, noise=0.012, dtypes=["bfloat16"], narrow_weights=True))
        == expected
    )


def test_float32_on_a_card_has_the_tolerance_of_float32():
    trial = trial_of(2, lambda own: 1.003 * mean(own), mean, cards=["a"], dtypes=["float32"])
    assert verdict(GRADIENT, trial) == ("fail", "gradient-factor")


@pytest.mark.parametrize(
    ("precision", "error", "expected"),
    [("bfloat16", 0.06, NOT_JUDGED), ("bfloat16", 0.3, DIFFERS), ("float32", 0.06, DIFFERS)],
)
def test_in_16_bits_a_difference_that_rounding_made_at_another_step_is_no_failure(precision, error, expected):
    trial = trial_of(2, lambda own: mean(own) + error, mean, precision=[precision])
    trial.perturbed_replay.steps[0] = trial_of(2, mean, mean, noise=0.06).perturbed_replay.steps[0]
    assert verdict(GRADIENT, trial) == expected
