"""What a replay is dealt of the ranks' micro-batches."""

import types

import pytest

from kvproof.guest.recorder.tape import Dealing, Reader, Writer

CHANNEL = types.SimpleNamespace(wait_until=lambda ready: ready() or pytest.fail("it would wait for ever"))


def reader(folder, *, batches, micro_batches, on_one_device):
    for rank in range(2):
        writer = Writer(folder, rank, CHANNEL)
        for batch in range(batches):
            writer.put_batch(("loader",), (f"{rank}{batch}".encode(), None))
        for micro in range(micro_batches):
            writer.put(writer.key("draw"), f"{rank}{micro}")
            writer.next_micro()
        writer.next_window()
    return Reader(folder, [0, 1], on_one_device, CHANNEL)


def dealt(tape):
    found = []
    for _ in range(tape.micro_expected):
        found.append(" ".join(tape.get(tape.key("draw"))))
        tape.next_micro()
    return found


@pytest.mark.parametrize(
    ("on_one_device", "expected", "first_batch"),
    [(2, ["00 10", "01 11"], [b"00", b"10"]), (4, ["00", "10", "01", "11"], [b"00"])],
)
def test_accumulation_is_as_on_one_device(tmp_path, on_one_device, expected, first_batch):
    tape = reader(tmp_path, batches=2, micro_batches=2, on_one_device=on_one_device)
    assert [batch for batch, _ in tape.get_batches(("loader",))] == first_batch
    assert len(tape.dealings()) == 1
    assert dealt(tape) == expected


@pytest.mark.parametrize(("share", "expected"), [(1, ["00", "01", "10", "11"]), (2, ["00 01", "10 11"])])
def test_a_batch_that_the_script_cuts_is_joined_first(tmp_path, share, expected):
    tape = reader(tmp_path, batches=1, micro_batches=2, on_one_device=4)
    assert len(tape.get_batches(("loader",))) == 2
    assert Dealing(share, by_rank=True) in tape.dealings()
    tape.dealing = Dealing(share, by_rank=True)
    assert dealt(tape) == expected


def test_a_window_that_is_too_large_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("kvproof.guest.recorder.tape.WINDOW_MAX_BYTES", 100)
    writer = Writer(tmp_path, 0, CHANNEL)
    writer.put(("small",), 1)
    assert not writer.overflowed
    writer.put(("large",), bytes(200))
    assert writer.overflowed
