import re
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from kvproof.model.record import Series
from kvproof.report.plot import BLUE, RED, actual_against_expected


def points(svg, colour):
    path = next(path for path in ElementTree.fromstring(svg).iter("path") if path.get("stroke") == colour)
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([^ML]+)", path.get("d"))]


def test_actual_and_expected_share_one_scale():
    svg = actual_against_expected(Series("count", [0, 1, 3], [0, 2, 4], [0, 1, 2]))
    seen, due = points(svg, RED), points(svg, BLUE)
    assert seen[0] == due[0]
    assert seen[1][1] == due[2][1] == (seen[0][1] + seen[2][1]) / 2 < seen[0][1]
    assert seen[2][0] - seen[0][0] == pytest.approx(3 * (seen[1][0] - seen[0][0]), abs=0.3)


@pytest.mark.parametrize(
    ("steps", "seen", "due"),
    [
        ([5], [1], [1]),
        ([1, 2], [None, None], [None, None]),
        ([1, 2], [-1.7e308, 1.7e308], [0, 5e-324]),
        ([1, 2, 3], [1], [1, 2, 3, 4]),
    ],
)
def test_any_series_stays_inside_the_picture(steps, seen, due):
    svg = actual_against_expected(Series("odd", steps, seen, due))
    assert all(0 <= x <= 360 and 0 <= y <= 150 for x, y in points(svg, RED) + points(svg, BLUE))
    assert not re.search("nan|inf", svg)


def step_labels(steps):
    svg = ElementTree.fromstring(actual_against_expected(Series("w", steps, [1.0] * len(steps), [9.0] * len(steps))))
    labels = sorted((float(text.get("x")), text.text) for text in svg.iter("text") if float(text.get("y")) > 135)
    return labels, [x for x, _ in points(ElementTree.tostring(svg), RED)]


@pytest.mark.parametrize(
    ("steps", "words"),
    [([4], ["step 4"]), ([3, 4], ["step 3", "step 4"]), ([2, 5, 6, 9], ["step 2", "5", "6", "step 9"])],
)
def test_each_point_stands_over_the_number_of_its_step(steps, words):
    labels, xs = step_labels(steps)
    assert [text for _, text in labels] == words
    assert [x for x, _ in labels] == pytest.approx(xs, abs=4)


def test_the_labels_of_many_steps_do_not_overlap():
    labels, _ = step_labels([*range(1001, 1200)])
    assert (labels[0][1], labels[-1][1]) == ("step 1001", "step 1199")
    assert all(x + 3.2 * len(text) < next_x - 3.2 * len(after) for (x, text), (next_x, after) in pairwise(labels))


def test_the_axis_shows_a_difference_in_the_seventh_digit():
    assert ">1.000001<" in actual_against_expected(Series("weight", [1], [1.000001], [1.0]))


def test_a_long_series_is_thinned_without_losing_its_spike():
    seen = [0.0] * 100_000
    seen[54_321] = 1.0
    svg = actual_against_expected(Series("long", [*range(100_000)], seen, [0.0] * 100_000))
    assert len(svg) < 20_000
    assert len({y for _, y in points(svg, RED)}) == 2


def test_a_gap_too_small_to_see_gets_a_chart_of_its_own():
    assert actual_against_expected(Series("w", [1, 2], [0, 8], [0, 4])).count("<svg") == 1
    close = actual_against_expected(Series("w", [1, 2], [0, 8.125], [0, 8]))
    assert close.count("<svg") == 2
    assert ">0.125</text>" in close
