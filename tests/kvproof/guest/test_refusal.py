"""Which errors are deliberate refusals."""

import numpy as np
import pytest

from kvproof.guest.refusal import why_not_a_refusal


class OwnError(TypeError):
    pass


def doubt_about(code, declared=(), **options):
    with pytest.raises(Exception) as caught:
        exec(code, {"np": np, "OwnError": OwnError})
    return why_not_a_refusal(caught.value, declared, **options)


@pytest.mark.parametrize(
    "code",
    [
        *(f"raise {kind}('no')" for kind in ("ValueError", "RuntimeError", "TypeError", "KeyError", "OwnError")),
        "raise NotImplementedError",
        "assert False, 'no'",
        "np.zeros(2)[...] = np.zeros(3)",
        "np.zeros(2).astype('float32', casting='safe')",
        "try: {}[1]\nexcept KeyError: raise ValueError('unknown key') from None",
    ],
)
def test_an_error_that_is_meant_is_a_refusal(code):
    assert doubt_about(code) == ""


@pytest.mark.parametrize(
    "code",
    [
        "misspelt",
        "raise NameError('misspelt')",
        "None.shape",
        "len(1, 2)",
        "'key ' + 1",
        "{}['option']",
        "[][0]",
        "1 / 0",
        "first, second = [1]",
        "import no_such_module",
        "open('no/such/log', 'a')",
        "b'\\xff'.decode()",
        "try: misspelt\nexcept Exception as error: raise RuntimeError(error)",
    ],
)
def test_the_error_of_a_bug_is_none_even_if_every_exception_is_declared(code):
    assert "what a bug raises" in doubt_about(code)
    assert "what a bug raises" in doubt_about(code, (Exception,))


def test_a_dict_refuses_only_the_key_that_the_store_was_never_given():
    assert doubt_about("{}[7]", unknown_keys=[7]) == ""
    assert doubt_about("{}['option']", unknown_keys=[7]) != ""


def test_so_does_a_folder():
    assert doubt_about("open('no/such/2.npy')", unknown_keys=[2]) == ""
    assert doubt_about("open('no/2/log')", unknown_keys=[2]) != ""


def test_numpy_has_nothing_to_refuse_in_sound_data():
    assert "what a bug raises" in doubt_about("np.zeros(2).reshape(3)", sound_data=True)
    assert doubt_about("raise ValueError('stale gradient')", sound_data=True) == ""


def test_declared_types_are_the_only_refusals_and_may_be_those_of_a_bug():
    assert doubt_about("raise OwnError", (TypeError,)) == doubt_about("None.shape", (AttributeError,)) == ""
    assert "are OwnError" in doubt_about("raise ValueError", (OwnError,))
