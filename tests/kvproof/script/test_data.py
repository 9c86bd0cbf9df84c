"""The judges of coverage and order, on what the recorder's own tallies report."""

import numpy as np
import pytest
from msgspec.structs import replace

from kvproof.guest.protocol.epochs import Epoch
from kvproof.guest.protocol.events import Forward
from kvproof.guest.recorder import tally
from kvproof.script.judges.finding import NeedsPatience
from kvproof.script.recording import Step, Trace
from kvproof.script.trial import Trial

from .recordings import INIT, notes, result, tally_of, verdict

COVERAGE, NOT_JUDGED = "data.coverage", ("error", "samples-not-judged")
PASSES, REPEATED, DROPPED = ("pass", None), ("fail", "samples-repeated"), ("fail", "samples-dropped")


def served(*epochs, bits=0, **fields):
    fields = {"site": "train.py:7", "complete": True, "fingerprint": 1, "largest_batch": 4} | fields
    tallies = [tally_of(own, bits) for own in epochs]
    listed = [Epoch(number=number, order=own, samples=own, **fields) for number, own in enumerate(tallies, 1)]
    return Trace(steps=[Step(samples=4)], epochs=listed, events=INIT)


def streamed(contents, **fields):
    epoch = Epoch(site="", streams=True, largest_batch=4, contents=tally_of(contents), **{"complete": True} | fields)
    return Trace(steps=[Step(samples=4)], epochs=[epoch])


def fed(step, rank):
    return replace(step, rows=[100 * rank + row for row in range(step.samples)])


def trial_on(baseline, *ranks, **fields):
    return Trial(steps=1, baseline=baseline, ranks=list(ranks), **fields)


@pytest.mark.parametrize("bits", [101, 0])
@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ([range(0, 51), range(51, 101)], None),
        ([range(0, 51), [*range(51, 101), 0]], None),  # padded to the ranks
        ([range(0, 52), [*range(52, 101), 0, 1, 2]], None),  # padded to whole batches
        ([range(0, 48), range(48, 96)], None),  # the last short batch is dropped
        ([range(101), range(101)], "samples-repeated"),
        ([range(101), range(100, -1, -1)], "samples-repeated"),
        ([range(0, 51), range(40, 91)], "samples-repeated"),
        ([range(0, 25), range(50, 75)], "samples-dropped"),
        ([[*range(22), 0, 1], [*range(50, 72), 50, 51]], "samples-dropped"),
        ([range(0, 44), range(44, 88)], "samples-dropped"),
    ],
)
def test_an_epoch_serves_each_sample_once_but_for_padding(shards, cause, bits):
    trial = Trial(steps=1, baseline=served(range(101), bits=bits), ranks=[served(shard, bits=bits) for shard in shards])
    assert result(COVERAGE, trial).cause == cause


@pytest.mark.parametrize(
    ("shards", "on_one", "on_ranks", "cause"),
    [
        ([range(100), range(100)], Step(samples=4), Step(samples=2), None),
        ([range(100), range(100)], Step(samples=8), Step(samples=4), None),  # two views of each sample
        ([range(50), range(50, 100)], Step(samples=4), Step(samples=2), "samples-dropped"),
        ([range(100), range(99, -1, -1)], Step(samples=4), Step(samples=2), "samples-repeated"),
        ([range(50), range(50, 100)], Step(samples=4, micro=2), Step(samples=4, micro=2), None),
        ([range(100), range(99, -1, -1)], Step(samples=4, micro=2), Step(samples=4, micro=2), "samples-repeated"),
    ],
)
def test_ranks_that_slice_their_batches_must_load_them_all(shards, on_one, on_ranks, cause):
    ranks = [replace(served(shard), steps=[fed(on_ranks, rank)]) for rank, shard in enumerate(shards)]
    trial = Trial(steps=1, baseline=replace(served(range(100)), steps=[on_one]), ranks=ranks)
    assert result(COVERAGE, trial).cause == cause


@pytest.mark.parametrize(
    ("size", "fields", "expected", "noted"),
    [
        (100, [[1, 7], [2, 7]], "warn", False),  # augmented inputs, and the same labels
        (100, [[1, 7], [2, 8]], "pass", True),
        (50, [[1, 7], [2, 7]], "pass", False),  # shards of a stream that is sorted by label
    ],
)
def test_a_stream_that_is_as_long_on_each_rank_as_on_one_device_is_doubted(size, fields, expected, noted):
    ranks = [streamed(range(1000 * rank, 1000 * rank + size), fields=own) for rank, own in enumerate(fields, 1)]
    trial = Trial(steps=1, baseline=streamed(range(100), fields=fields[0]), ranks=ranks)
    assert (verdict(COVERAGE, trial)[0], "would not be seen" in notes(COVERAGE, trial)) == (expected, noted)


def test_only_a_shuffled_order_must_change():
    def judged(first, second, **fields):
        return verdict("data.order", Trial(steps=1, baseline=Trace(), ranks=[served(first, second, **fields)] * 2))

    one, other = (np.random.default_rng(seed).permutation(20).tolist() for seed in (0, 1))
    assert judged(one, other, shuffles=True) == judged(range(20), range(20)) == ("pass", None)
    assert judged(one, one, shuffles=True) == ("fail", "same-order")
    assert judged(one, one) == ("warn", "same-order")


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ([range(0, 20_001, 2), [*range(1, 20_001, 2), 0]], PASSES),
        ([range(20_001), range(20_000, -1, -1)], REPEATED),
        ([range(10_000), range(9_000, 19_000)], REPEATED),
        ([range(5_000), range(10_000, 15_000)], DROPPED),
    ],
)
def test_more_samples_than_a_tally_keeps_are_still_judged(monkeypatch, shards, expected):
    monkeypatch.setattr(tally, "MOST_KEPT", 500)
    trial = trial_on(served(range(20_001)), *map(served, shards))
    assert all(len(rank.epochs[0].samples.kept) <= 500 for rank in trial.ranks)
    assert verdict(COVERAGE, trial) == expected
    assert ("so one in 32 was compared" in notes(COVERAGE, trial)) == (expected == PASSES)


@pytest.mark.parametrize("fields", [{"complete": False}, {"problem": "KeyError: 7"}])
@pytest.mark.parametrize("broken", [0, 1, 2])
def test_an_epoch_that_could_not_be_listed_is_not_judged(fields, broken):
    epochs = [range(100), range(50), range(50, 100)]
    runs = [served(own, **(fields if number == broken else {})) for number, own in enumerate(epochs)]
    assert verdict(COVERAGE, trial_on(*runs)) == NOT_JUDGED


def test_draws_with_replacement_are_no_pass_and_equal_draws_fail():
    baseline, one, other = (served(np.random.default_rng(seed).integers(100, size=100).tolist()) for seed in range(3))
    assert verdict(COVERAGE, trial_on(baseline, one, other)) == ("skip", None)
    assert verdict(COVERAGE, trial_on(baseline, one, one)) == REPEATED


def test_padding_on_one_device_is_no_drawing_with_replacement():
    baseline = served([*range(102), 0, 1], declared_length=102)
    assert verdict(COVERAGE, trial_on(baseline, served(range(51)), served(range(51, 102)))) == PASSES
    assert verdict(COVERAGE, trial_on(baseline, served(range(102)), served(range(101, -1, -1)))) == REPEATED


def holding(samples, read, seed, **fields):
    """A process with a dataset of its own, of which it read a random part."""
    drawn = np.random.default_rng(seed).choice(samples, read, replace=False).tolist()
    fields = {"fingerprint": seed + 1, "readable": True, "contents": tally_of(drawn)} | fields
    return served(range(len(samples)), bits=len(samples), **fields)


@pytest.mark.parametrize(
    ("second", "read", "expected"),
    [
        (range(20_000, 40_000), 4_000, PASSES),
        (range(16_000, 36_000), 4_000, REPEATED),
        (range(20_000, 30_000), 4_000, DROPPED),
        (range(20_000, 40_000), 200, NOT_JUDGED),
        (range(19_990, 40_000), 4_000, NOT_JUDGED),  # more than one device has, and too few repeats were drawn
    ],
)
def test_datasets_that_are_too_large_to_read_are_judged_by_a_draw_that_is_large_enough(second, read, expected):
    trial = trial_on(*(holding(own, read, seed) for seed, own in enumerate([range(40_000), range(20_000), second])))
    with pytest.raises(NeedsPatience):
        result(COVERAGE, trial)
    assert verdict(COVERAGE, replace(trial, patient=True)) == expected


def test_equal_samples_in_the_data_are_no_overlap_of_two_draws():
    data = np.arange(40_000) % 5_000
    runs = [holding(own, 4_000, seed) for seed, own in enumerate([data, data[:20_000], data[20_000:]])]
    assert verdict(COVERAGE, trial_on(*runs, patient=True))[0] != "fail"


@pytest.mark.parametrize(("size", "expected"), [(50, PASSES), (100, NOT_JUDGED), (25, DROPPED)])
def test_samples_that_differ_at_each_reading_are_judged_by_their_number(size, expected):
    runs = [holding(range(own), 0, seed, readable=False) for seed, own in enumerate([100, size, size])]
    assert verdict(COVERAGE, trial_on(*runs)) == expected


@pytest.mark.parametrize(
    ("second", "declared", "expected"),
    [
        (range(1_000, 2_000), (0, 0, 0), ("skip", None)),
        (range(999, -1, -1), (0, 0, 0), REPEATED),
        (range(1_000, 2_000), (8_000, 4_000, 4_000), ("skip", None)),
        (range(1_000, 2_000), (8_000, 8_000, 8_000), NOT_JUDGED),
    ],
)
def test_a_stream_that_did_not_end_is_no_pass(second, declared, expected):
    read = [range(1_000), range(1_000), second]
    runs = [streamed(own, complete=False, declared_length=size) for own, size in zip(read, declared, strict=True)]
    assert verdict(COVERAGE, trial_on(*runs, patient=True)) == expected


def test_a_stream_that_is_known_to_end_is_read_to_its_end():
    trial = trial_on(streamed(range(60), complete=False), streamed(range(50)), streamed(range(50, 100)))
    with pytest.raises(NeedsPatience):
        result(COVERAGE, trial)
    assert verdict(COVERAGE, replace(trial, patient=True)) == NOT_JUDGED


@pytest.mark.parametrize(("samples", "expected"), [(4, PASSES), (5, NOT_JUDGED)])
def test_rows_that_were_not_all_recorded_are_not_judged(samples, expected):
    ranks = [Trace(steps=[replace(fed(Step(samples=4), rank), samples=samples)]) for rank in range(2)]
    assert verdict(COVERAGE, trial_on(Trace(), *ranks)) == expected


@pytest.mark.parametrize(("raising", "expected"), [([1], NOT_JUDGED), ([1, 2], NOT_JUDGED), ([0, 1, 2], PASSES)])
def test_a_dataset_that_only_some_processes_can_read_is_not_judged(raising, expected):
    runs = [holding(range(size), size, seed) for seed, size in enumerate([100, 50, 50])]
    for number in raising:
        runs[number] = holding(range(runs[number].epochs[0].size), 0, number, readable=False, unreadable="OSError")
    assert verdict(COVERAGE, trial_on(*runs)) == expected


@pytest.mark.parametrize("with_baseline", [True, False])
def test_ranks_may_deal_out_the_copies_of_each_prompt(with_baseline):
    baseline = served(np.repeat(range(20), 8).tolist()) if with_baseline else Trace()
    rank = served(np.repeat(range(20), 4).tolist())
    assert verdict(COVERAGE, trial_on(baseline, rank, rank)) == ("skip", None)


def test_ranks_that_each_take_all_copies_of_each_prompt_repeat_them():
    whole = served(np.repeat(range(20), 8).tolist())
    assert verdict(COVERAGE, trial_on(whole, whole, whole)) == REPEATED


def test_with_no_baseline_draws_with_replacement_do_not_fail_and_lengths_do_not_pass():
    drawn = [served(np.random.default_rng(seed).integers(100, size=100).tolist()) for seed in range(2)]
    augmented = [holding(range(3), 0, seed, readable=False) for seed in range(2)]
    assert verdict(COVERAGE, trial_on(Trace(), *drawn)) == ("skip", None)
    assert verdict(COVERAGE, trial_on(Trace(), *augmented)) == ("skip", None)


def feeding(*ranks):
    """Each rank is the rows of its steps."""
    traces = [Trace(steps=[Step(samples=len(rows), rows=list(map(int, rows))) for rows in own]) for own in ranks]
    return Trial(steps=len(ranks[0]), baseline=Trace(), ranks=traces)


def draws(seed, rows, steps=8, batch=4, skipped=0):
    return np.random.default_rng(seed).integers(rows, size=skipped + steps * batch)[skipped:].reshape(steps, batch)


@pytest.mark.parametrize("rows", [50, 10**6])
@pytest.mark.parametrize("lag", [4, 3, 12])
def test_one_seed_is_found_when_a_rank_has_drawn_more_rows_first(rows, lag):
    assert verdict(COVERAGE, feeding(draws(0, rows, skipped=lag), draws(0, rows))) == REPEATED


@pytest.mark.parametrize("steps", [5, 20])
@pytest.mark.parametrize(("rows", "batch"), [(2, 1), (2, 4), (5, 1), (12, 2), (40, 8)])
def test_independent_draws_from_few_rows_do_not_fail(rows, batch, steps):
    trials = (feeding(*(draws([seed, rank], rows, steps, batch) for rank in range(2))) for seed in range(200))
    assert "fail" not in {verdict(COVERAGE, trial)[0] for trial in trials}


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("batches", [9, 13, 21])
def test_ranks_that_go_round_a_small_dataset_in_turns_do_not_fail(devices, batches):
    table = np.arange(4 * batches).reshape(batches, 4)
    ranks = [table[(np.arange(20) * devices + rank) % batches] for rank in range(devices)]
    assert verdict(COVERAGE, feeding(*ranks)) == PASSES


def test_several_passes_over_each_batch_and_a_constant_input_do_not_fail():
    assert verdict(COVERAGE, feeding(*(draws(rank, 10**6).repeat(3, axis=0) for rank in range(2)))) == PASSES
    assert verdict(COVERAGE, feeding(*[[range(4)] * 8] * 2)) == ("skip", None)


def evaluating(trial, batches):
    trial.ranks[0].log = [Forward(training=False, rows=list(map(int, rows))) for rows in batches]
    return trial


@pytest.mark.parametrize(("seed", "expected"), [(0, REPEATED), (1, PASSES)])
def test_one_seed_is_found_when_a_long_evaluation_puts_a_rank_far_ahead(seed, expected):
    drawn = draws(0, 10**6, steps=108)
    trial = feeding([drawn[0], *drawn[101:]], draws(seed, 10**6))
    assert verdict(COVERAGE, evaluating(trial, drawn[1:101])) == expected


@pytest.mark.parametrize("shards", [(slice(0, 8), slice(8, 16)), (slice(8, 16), slice(0, 8))])
def test_an_evaluation_of_the_training_data_is_no_repeat(shards):
    table = np.arange(64).reshape(16, 4)
    assert verdict(COVERAGE, evaluating(feeding(*(table[shard] for shard in shards)), table)) == PASSES
