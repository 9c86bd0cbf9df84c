"""Reads how long the script means to train, from its loops and variables, since it is stopped well before that."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import source_lines

_LENGTH_NAME = re.compile(r"step|iter|total|t_max|update", re.I)
_PURE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.expr_context)
_PLAIN_WRAPPERS = ("enumerate", "tqdm")


@functools.lru_cache(maxsize=None)
def _loops(file: str) -> list[ast.For]:
    try:
        return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.For)]
    except (SyntaxError, ValueError):
        return []


def _is_call_of(node: ast.AST, names: tuple[str, ...]) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in names


def _turns(iterated: Any, frame: FrameType) -> int:
    """Return the length of a `range(...)` whose arguments can be read without calling anything, or 0."""
    while _is_call_of(iterated, _PLAIN_WRAPPERS) and iterated.args:
        iterated = iterated.args[0]
    if _is_call_of(iterated, ("range", "trange")):
        with contextlib.suppress(Exception):
            if all(isinstance(node, _PURE) for argument in iterated.args for node in ast.walk(argument)):
                codes = [compile(ast.Expression(argument), "<range>", "eval") for argument in iterated.args]
                return len(range(*(eval(code, frame.f_globals, frame.f_locals) for code in codes)))
    return 0


def loop_turns() -> int:
    """Return the turns of the innermost `for` around the running line, or 0 if they cannot be read."""
    for frame in source_lines.users_frames():
        loops = _loops(frame.f_code.co_filename)
        around = [loop for loop in loops if loop.body[0].lineno <= frame.f_lineno <= getattr(loop, "end_lineno", 0)]
        if around:
            return _turns(around[-1].iter, frame)
    return 0


def in_plain_loop() -> bool:
    """Say whether the running line starts a `for` that can only end when its loader does."""
    frame = next(source_lines.users_frames(), None)
    for loop in _loops(frame.f_code.co_filename) if frame else ():
        if frame and loop.lineno == frame.f_lineno:
            calls = [node for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
            leaves = any(isinstance(node, (ast.Break, ast.Return)) for node in ast.walk(loop))
            return not leaves and all(_is_call_of(call, _PLAIN_WRAPPERS) for call in calls)
    return False


def _counts(names: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in list(names.items()):
        if type(value) is int and value > 1 and isinstance(name, str) and _LENGTH_NAME.search(name):
            yield name, value


def script_lengths() -> dict[str, int]:
    """Return the script's variables that may hold a number of steps, such as `total_steps` or `args.max_iters`."""
    found: dict[str, int] = {}
    for frame in source_lines.users_frames():
        for names in (frame.f_globals, frame.f_locals):
            found.update(_counts(names))
            for owner, value in list(names.items()):
                if type(value).__name__ in ("Namespace", "SimpleNamespace"):
                    found.update((f"{owner}.{name}", count) for name, count in _counts(vars(value)))
    return found


def scheduler_lengths(scheduler: Any) -> dict[str, int]:
    """Return the numbers of steps that a scheduler was built with."""
    found = {name: count for name, count in _counts(vars(scheduler)) if not name.startswith("_")}
    for function in getattr(scheduler, "lr_lambdas", ()):
        found.update(_counts(getattr(function, "keywords", {})))
    return found
