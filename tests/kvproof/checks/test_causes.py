"""The registry has every cause and check that either flow can report."""

import ast
from pathlib import Path

import kvproof
from kvproof.checks.causes import CAUSES, SCRIPT_FAILURES
from kvproof.checks.registry import INVARIANTS, SCRIPT_CHECKS
from kvproof.script.verdicts import JUDGES

ROOT = Path(kvproof.__file__).parent


def positions_of_cause(trees):
    """Map each function and class that takes a `cause` to that argument's position."""
    positions = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names = [each.arg for each in node.args.args if each.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            names = [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        else:
            continue
        if "cause" in names:
            positions[node.name] = names.index("cause")
    return positions


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def literals(node):
    match node:
        case ast.Constant(str(text)) if text:
            yield text
        case ast.IfExp(_, one, other):
            yield from (*literals(one), *literals(other))
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            yield from (text for item in items for text in literals(item))


def causes_in(tree, positions):
    """Yield each literal that is passed as, assigned to, or compared with something called `cause`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(function, [first, *_]) if last_name(function) == "unjudged":
                yield from (f"{what}-not-judged" for what in literals(first))
            case ast.Call(function, arguments) if len(arguments) > positions.get(last_name(function), len(arguments)):
                yield from literals(arguments[positions[last_name(function)]])
            case ast.keyword("cause", value):
                yield from literals(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from literals(dict(zip(map(last_name, targets), values, strict=False)).get("cause"))
            case ast.Assign([target], value) | ast.Compare(target, _, [value]) if last_name(target) == "cause":
                yield from literals(value)
            case ast.Dict(keys, values):
                yield from literals(
                    dict(zip((getattr(key, "value", None) for key in keys), values, strict=True)).get("cause")
                )


def test_the_search_finds_a_cause_however_it_is_written():
    tree = ast.parse(
        "def lost(cell, cause): ...\n"
        "lost(cell, 'a'); replace(cause='b' if x else 'c'); cause, what = 'd', 'no'; cause = 'e'\n"
        "found = {'cause': 'f', 'verdict': 'no'}; result.cause in ('g',); unjudged('h', 'no')"
    )
    assert set(causes_in(tree, positions_of_cause([tree]))) == {*"abcdefg", "h-not-judged"}


def test_every_cause_in_the_source_is_registered_for_its_flow():
    trees = {path: ast.parse(path.read_text()) for path in ROOT.rglob("*.py") if ROOT / "guest" not in path.parents}
    found = set()
    for flow in ("matrix", "script"):
        own = {path: tree for path, tree in trees.items() if (ROOT / "script" in path.parents) == (flow == "script")}
        positions = positions_of_cause([trees[ROOT / "model" / "finding.py"], *own.values()])
        found |= {(flow, name) for tree in own.values() for name in causes_in(tree, positions)}
    assert {("matrix", "wrong-sum"), ("matrix", "stale-shard"), ("script", "own-fault")} <= found
    assert sorted(found - {(cause.flow, cause.name) for cause in CAUSES}) == []


def test_each_cause_has_a_meaning_of_one_sentence():
    assert [cause.name for cause in CAUSES if not cause.meaning.endswith(".") or "\n" in cause.meaning] == []


def test_every_check_of_a_script_is_registered():
    assert set(JUDGES) == set(SCRIPT_CHECKS) == set(SCRIPT_FAILURES)
    assert {invariant for entry in SCRIPT_CHECKS.values() for invariant in entry.invariants} <= set(INVARIANTS)
