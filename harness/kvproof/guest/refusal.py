"""Tells an error that a target raised on purpose from one that a bug raised."""

from __future__ import annotations

import dis
import os
from collections.abc import Iterable, Sequence

# Python's own types for a mistake in a program. A subclass is somebody's choice, and so is not among them.
_ALWAYS_BUGS = (
    *(NameError, UnboundLocalError, AttributeError, ImportError, ModuleNotFoundError, SyntaxError, IndentationError),
    *(ZeroDivisionError, OverflowError, RecursionError, StopIteration, MemoryError, SystemError),
)
# A wrong call, look-up or path raises these with no `raise`.
_NOT_FOUND = (KeyError, FileNotFoundError)
_BUGS_UNLESS_WRITTEN = (
    *(TypeError, IndexError, *_NOT_FOUND, UnicodeDecodeError, UnicodeEncodeError),
    *(FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError),
)
_CASTING_RULE = "Cannot cast"  # numpy's compiled code refuses a dtype with a plain TypeError
_MOST_CAUSES = 20  # a chain of errors can be a circle


def _raising_instruction(error: BaseException) -> str:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    return {each.offset: each.opname for each in dis.get_instructions(last.tb_frame.f_code)}.get(last.tb_lasti, "")


def _hides_a_name_error(error: BaseException | None) -> bool:
    for _ in range(_MOST_CAUSES):
        if error is None or isinstance(error, NameError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, NameError)


def _names(error: Exception, key: object) -> bool:
    """A folder's name is no part of the key, and an error's number is none either."""
    return str(key) in (os.path.basename(str(error.filename)) if isinstance(error, OSError) else str(error))


def _is_a_bug(error: Exception, unknown_keys: Iterable[object], sound_data: bool) -> bool:
    kind, instruction = type(error), _raising_instruction(error)
    if kind in _ALWAYS_BUGS or _hides_a_name_error(error) or instruction.startswith("UNPACK"):
        return True
    if kind in _NOT_FOUND and any(_names(error, key) for key in unknown_keys):
        return False  # this is how a dict or a folder refuses a key that it does not have
    suspect = kind in _BUGS_UNLESS_WRITTEN or (kind is ValueError and sound_data)
    return suspect and instruction != "RAISE_VARARGS" and not str(error).startswith(_CASTING_RULE)


def why_not_a_refusal(
    error: Exception,
    declared: Sequence[type[Exception]],
    *,
    unknown_keys: Iterable[object] = (),
    sound_data: bool = False,
) -> str:
    """Say why a caught error is no deliberate refusal; nothing if it is one.

    `declared` is `Driver.refusal_types`. `unknown_keys` are those of the call that the store was never given.
    With `sound_data` only the call's moment is wrong, so numpy has no shape to object to.
    """
    kind = type(error)
    if declared and not isinstance(error, tuple(declared)):
        return f"the driver's `refusal_types` are {', '.join(each.__name__ for each in declared)}"
    if kind not in declared and _is_a_bug(error, unknown_keys, sound_data):
        return f"it is what a bug raises. If the target refuses with {kind.__name__}, list it in `refusal_types`"
    return ""
