"""Generates store scenarios: a few keys, and rounds on them in any order and manner."""

from collections.abc import Sequence

from hypothesis import strategies as st

from kvproof.checks.check import CheckContext
from kvproof.checks.generation import choices
from kvproof.checks.store_plan import StorePlan, keys_of
from kvproof.checks.training_plan import OPTIMIZERS
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec, Delay
from kvproof.guest.protocol.scenarios import Scenario

_ROWS = st.lists(st.integers(0, 6), max_size=4).map(sorted)
_KEY_ORDER = st.lists(st.integers(0, 3), min_size=1, max_size=4)  # taken modulo the number of keys
_LAG_S = 0.02


def _manners(context: CheckContext, *, sums_plainly: bool) -> list[str]:
    offered = {
        "push": True,
        "pushpull": context.offers("pushpull"),
        "in-place": True,
        "overwritten": True,
        "twice": not context.offer.asynchronous,
        "average": context.offers("average") and sums_plainly,
        "long-list": context.offers("long_lists") and sums_plainly,
        "late-rank": True,
    }
    return [manner for manner, is_offered in offered.items() if is_offered]


def _round(plan: StorePlan, keys: Sequence[ops.Key], manner: str, number: int) -> None:
    """Add one round. `number` is the length of a long list, or the rank that is late."""
    if manner in ("pushpull", "average"):
        plan.round(keys, manner)  # type: ignore[arg-type]
        return
    if manner == "late-rank" and len(plan.ranks) > 1:
        plan.everyone(Delay(number % len(plan.ranks), _LAG_S))
    for rank in plan.turns():
        if manner == "long-list":
            devices = [index % plan.context.rank_devices for index in range(1 + number % 5)]
            pushed = tuple(tuple(plan.buffer(rank, plan.like(key), device) for device in devices) for key in keys)
            plan.add(rank, ops.Call("push", tuple(keys), pushed))
        else:
            pushed = plan.push(rank, keys)
        if manner == "twice":
            plan.push(rank, keys)
        if manner == "overwritten":
            for key, names in zip(keys, pushed, strict=True):
                plan.add(rank, *(ops.Overwrite(name, plan.like(key)) for name in names))
        if manner == "in-place":
            plan.add(rank, ops.Call("pull", tuple(keys), outs=pushed))
            plan.read(rank, pushed)
        else:
            plan.pull(rank, keys)


def _dense(draw: st.DrawFn, context: CheckContext, kind: str) -> Scenario:
    dtype, name = choices.dtype(draw, context), choices.optimizer_name(draw, context)
    updates = choices.uses(draw, context, "set_optimizer") and dtype == "float32"
    compresses = choices.uses(draw, context, "compress") and dtype == "float32"
    plan = StorePlan(context, dtype=dtype, optimizer=OPTIMIZERS[name] if updates else None)
    shapes = keys_of(kind, draw(st.lists(st.composite(choices.shape)(), min_size=1, max_size=4)))
    manners = _manners(context, sums_plainly=not (compresses or context.offer.asynchronous))
    rounds = draw(st.lists(st.tuples(_KEY_ORDER, st.sampled_from(manners), choices.REPLICA), min_size=1, max_size=5))
    if compresses:
        plan.everyone(ops.Compress(400.5))  # about a third of the values reach it at once
    # A key is initialised just before its first round, so most come while others are in use.
    names, known = list(shapes), set[ops.Key]()
    for order, manner, number in rounds:
        keys = list(dict.fromkeys(names[place % len(names)] for place in order))
        if new := {key: shapes[key] for key in keys if key not in known}:
            plan.init(new)
            known.update(new)
        _round(plan, keys, manner, number)
    return plan.scenario()


def _sparse(draw: st.DrawFn, context: CheckContext, kind: str) -> Scenario:
    lazy = choices.uses(draw, context, "set_optimizer")
    plan = StorePlan(context, optimizer=OPTIMIZERS["momentum"] if lazy else None)
    (key,) = keys_of(kind, [(1,)])
    plan.init({key: ArraySpec((7, draw(st.integers(1, 3))), rows=tuple(range(7)))})
    row_sets = st.lists(_ROWS.map(lambda rows: tuple(sorted(set(rows)))), min_size=1, max_size=4)
    for pushed, wanted in draw(st.lists(st.tuples(row_sets, _ROWS.filter(bool)), min_size=1, max_size=3)):

        def values(replica: int, key: ops.Key, pushed: Sequence[tuple[int, ...]] = pushed) -> ArraySpec:
            return plan.like(key, rows=pushed[replica % len(pushed)])

        for rank in plan.turns():
            plan.push(rank, [key], values)
            outs = plan.buffers(rank, [key], lambda _, key: plan.like(key, rows=()))
            plan.add(rank, ops.Call("row_sparse_pull", (key,), outs=outs, rows=tuple(wanted[::-1])))
            plan.read(rank, outs)
    return plan.scenario()


@st.composite
def store_scenario(draw: st.DrawFn, context: CheckContext) -> Scenario:
    kind = draw(st.sampled_from([kind for kind in ("int", "str") if context.offers(f"{kind}_keys")]))
    by_rows = choices.uses(draw, context, "row_sparse_pull") and context.offers("sparse_array")
    return (_sparse if by_rows else _dense)(draw, context, kind)
