import pytest

from kvproof.config.patterns import compile_pattern, is_chosen, matches, split_list

CELL = "mxnet-1.4.1/device/d4/w1/counts.updates[adam,on-worker]"


@pytest.mark.parametrize(
    ("pattern", "covered"),
    [
        (CELL, True),
        (CELL.upper(), True),
        ("*/counts.updates", True),
        ("*/counts.updates[adam, on-worker]", True),
        ("*[*on-worker]", True),
        ("mxnet-{1.3.1, 1.4.1}/*/d{2,4}/w?/counts.*", True),
        ("*/d[24]/*", False),
        ("*/counts.update", False),
        ("*/counts.updates[adam]", False),
        ("*/counts.updates[]", False),
        ("mxnet-1?4?1/device", False),
        ("mxnet-1.4.10/*", False),
    ],
)
def test_a_pattern_covers_whole_ids_and_its_brackets_are_literal(pattern, covered):
    assert matches(pattern, CELL) is covered


def test_empty_brackets_name_the_cell_without_a_variant():
    assert matches("init.once[]", "init.once")
    assert matches("init.once[*]", "init.once")
    assert not matches("init.once[]", "init.once[again]")


def test_commas_within_brackets_or_braces_do_not_split_a_list():
    assert split_list("a.b[x, y], c.{d,e};f  g,") == ["a.b[x, y]", "c.{d,e}", "f", "g"]


def test_an_exclusion_wins_wherever_it_stands():
    assert is_chosen(["counts"], "counts.updates[adam]")
    assert not is_chosen(["count"], "counts.updates[adam]")
    assert not is_chosen(["!*[adam]", "counts"], "counts.updates[adam]")
    assert is_chosen(["!data"], "counts.updates[adam]")


@pytest.mark.parametrize("pattern", ["counts.updates[adam", "{a,b", "{a,b}" * 40])
def test_a_malformed_or_explosive_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match="brace"):
        compile_pattern(pattern)
