import pytest

from kvproof.guest.recorder.life.numerals import figures_in


@pytest.mark.parametrize(
    ("line", "name", "values", "units"),
    [
        ("epoch 2 top1 0.6216", "epoch # top1 #", [2, 0.6216], [1, 1e-4]),
        ("{'eval_loss': '-1.5e-03'}", "{'eval_loss': ' # '}", [-1.5e-3], [1e-4]),
        ("2026-01-02 10:11:12,345 \x1b[32macc\x1b[0m │ 51.4%", "acc # %", [51.4], [0.1]),
        ("loss inf, info", "loss # , info", [float("inf")], [0]),
    ],
)
def test_a_line_is_split_into_its_words_and_its_numbers(line, name, values, units):
    figures = figures_in(line, "train.py:1")
    assert [(each.name, each.value, each.unit) for each in figures] == [
        (name, *pair) for pair in zip(values, units, strict=True)
    ]
