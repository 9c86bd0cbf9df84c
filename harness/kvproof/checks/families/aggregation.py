"""What a store returns for what was pushed."""

import random

from kvproof.checks.check import CheckContext, check, require
from kvproof.checks.store_plan import SUBTRACT, StorePlan, keys_of, some_keys
from kvproof.checks.training_plan import OPTIMIZERS
from kvproof.guest.protocol import store_scenario as ops
from kvproof.guest.protocol.operations import ArraySpec, DType
from kvproof.guest.protocol.scenarios import Scenario

_ODD_SHAPES = ((1,), (2,), (3,), (7,), (5, 3), (2, 3, 5), (257,))
_BOUNDARY_SIZES = (4095, 4097, 65_537, 1_048_579)


@check("aggregation.sum", "A1", ("int", "str"), ("push", "pushpull"))
def sums(context: CheckContext, kind: str, verb: ops.Verb) -> Scenario:
    """Each element that comes back is the sum of what the replicas pushed.

    Keys of odd shapes, some smaller than the replica count, go together and then one to a call. Values are whole
    numbers that differ by replica, element and round, so the comparison is exact. An asynchronous store must subtract
    each push from the stored value, once.
    """
    plan, keys = StorePlan(context), keys_of(kind, _ODD_SHAPES)
    plan.init(keys)
    plan.round(list(keys), verb)
    for key in list(keys)[::-3]:
        plan.round([key], verb)
    return plan.scenario()


@check("aggregation.large", "A1")
def large(context: CheckContext) -> Scenario:
    """Arrays that cross chunk, bucket and shard boundaries are summed to their last element.

    Lengths lie just beside powers of two, up to past a million, where stores split an array among threads or servers.
    """
    plan, keys = StorePlan(context), some_keys(context, *((size,) for size in _BOUNDARY_SIZES))
    plan.init(keys)
    plan.round(list(keys))
    return plan.scenario()


@check("aggregation.keys", "A4", ("reordered", "by-rank", "repeated"))
def key_identity(context: CheckContext, order: str) -> Scenario:
    """A value reaches the key that it was pushed to, and no other.

    All keys have one shape. They are pushed in another order than they were initialised in (`reordered`), initialised
    in another order on each rank (`by-rank`), or named twice in one call (`repeated`).
    """
    plan = StorePlan(context)
    shapes = keys_of("str" if context.offers("str_keys") else "int", [(4,)] * 12)
    keys, rng = list(shapes), random.Random(context.seed)
    if order == "by-rank":
        plan.declare(shapes)
        for rank in plan.ranks:
            own = tuple(keys[rank % len(keys) :] + keys[: rank % len(keys)])
            plan.add(rank, ops.Call("init", own, plan.starts(rank, own)))
        plan.set_optimizer()
    else:
        plan.init(shapes)
    if order == "repeated":
        for rank in plan.turns():
            plan.push(rank, [keys[0], keys[1], keys[0]])
            plan.pull(rank, keys[:3])
    else:
        plan.round(keys[::-1])
        # Ranks that mix their keys up would wait for each other for ever in a round of only some keys.
        plan.round(rng.sample(keys, len(keys) if order == "by-rank" else 5))
    return plan.scenario()


@check("aggregation.updater", "A1 D1")
def updater(context: CheckContext) -> Scenario:
    """An updater is called once for each push, with the sum on the device of the stored value.

    A list of one array is no exception: it too goes through the merge, which moves it to the right device.
    """
    plan, keys = StorePlan(context), some_keys(context, (2, 3), (5,))
    plan.init(keys)
    plan.everyone(ops.SetUpdater())
    for _ in range(2):
        plan.round(list(keys))
    return plan.scenario()


@check("aggregation.average", "A1")
def average(context: CheckContext) -> Scenario:
    """A mean is the sum divided by the number of replicas, once."""
    plan, keys = StorePlan(context), some_keys(context, (1,), (5, 3), (257,))
    plan.init(keys)
    plan.round(list(keys), "average")
    plan.round(list(keys))
    return plan.scenario()


@check("aggregation.dtypes", "A1 A3", ("float16", "bfloat16", "float64"))
def dtypes(context: CheckContext, dtype: DType) -> Scenario:
    """Sums are right in every dtype.

    Values are small enough for the type to hold each partial sum exactly.
    """
    plan, keys = StorePlan(context, dtype=dtype), some_keys(context, (1,), (5, 3), (4099,))
    plan.init(keys)
    for _ in range(2):
        plan.round(list(keys))
    return plan.scenario()


@check("aggregation.overflow", "A3")
def overflow(context: CheckContext) -> Scenario:
    """A mean that float16 can hold does not overflow on the way.

    Every value is close to the largest float16, so any two add up to more than the type holds.
    """
    plan, keys = StorePlan(context, dtype="float16"), some_keys(context, (9,))
    plan.init(keys)
    plan.round(list(keys), "average", lambda _, key: plan.like(key, low=25, high=30, scale=2048.0))
    return plan.scenario()


def _precisions(context: CheckContext) -> tuple[str, ...]:
    three_terms_in_one_place = context.ranks == 1 and context.devices >= 3
    return ("float32", "float64", "float16", "bfloat16") if three_terms_in_one_place else ("float32", "float64")


@check("aggregation.precision", "A3", _precisions)
def precision(context: CheckContext, dtype: DType) -> Scenario:
    """Small values survive beside a large one, as far as the declared accumulation type allows.

    The sum needs nearly all the bits of its type, so a narrower dtype anywhere on the way loses some. For 16-bit types
    that a store says it adds up in float32, two large values cancel and leave the small ones.
    """
    narrow = dtype in ("float16", "bfloat16")
    require(not narrow or context.offer.conventions.accumulation == "float32", "the target adds up in the input's type")
    plan, keys = StorePlan(context, dtype=dtype), some_keys(context, (33,))
    plan.init(keys)
    wide = {"low": 1 << 22, "high": 1 << 23, "scale": 1024.0 if dtype == "float64" else 1.0}

    def values(replica: int, key: ops.Key) -> ArraySpec:
        if narrow and replica in (0, context.replicas - 1):
            return plan.like(key, low=1, high=1, scale=-16384.0 if replica else 16384.0)
        return plan.like(key, low=1, high=3) if narrow else plan.like(key, **({} if replica else wide))

    plan.round(list(keys), values=values)
    return plan.scenario()


@check("aggregation.sparse", "A2", ("sum", "lazy", "in-place", "far-rows", "repeated-row"))
def sparse(context: CheckContext, variant: str) -> Scenario:
    """Row-sparse pushes and pulls give the rows of their dense forms.

    Row sets overlap, are disjoint, or are empty. `lazy` updates only the rows that were pushed, `in-place` pulls
    into the pushed array, `far-rows` uses row numbers that float32 cannot hold, and `repeated-row` names a row twice.
    """
    first = (1 << 24) + 1 if variant == "far-rows" else 0
    rows = tuple(range(first, first + 12))
    plan = StorePlan(context, optimizer=OPTIMIZERS["momentum"] if variant == "lazy" else None)
    (key,) = some_keys(context, (1,))
    plan.init({key: ArraySpec((first + 12, 1 if first else 3), rows=rows)})
    for number in range(1 if first else 2):

        def values(replica: int, key: ops.Key, number: int = number) -> ArraySpec:
            own = [number, 2 + (replica + 3 * number) % 9]
            if variant == "repeated-row":
                own.append(number)
            return plan.like(key, rows=() if replica == 1 and number else tuple(rows[row] for row in sorted(own)))

        for rank in plan.turns():
            outs = plan.push(rank, [key], values)
            if variant != "in-place":
                outs = plan.buffers(rank, [key], lambda _, key: plan.like(key, rows=()))
            wanted = (*rows[: 10 - rank % 2][::-1], rows[-1], rows[0])
            plan.add(rank, ops.Call("row_sparse_pull", (key,), outs=outs, rows=wanted))
            plan.read(rank, outs)
            if variant == "in-place" and context.replicas == 1:  # its own rows are the sum, whatever the store does
                fresh = plan.buffers(rank, [key], lambda _, key: plan.like(key, rows=()))
                plan.add(rank, ops.Call("row_sparse_pull", (key,), outs=fresh, rows=wanted))
                plan.read(rank, fresh)
    return plan.scenario()


def _aliasings(context: CheckContext) -> tuple[str, ...]:
    always = ("initialised", "pushed", "pulled", "in-place")
    return (*always, "then-optimizer") if not context.offer.asynchronous else always


@check("aggregation.aliasing", "A5", _aliasings)
def aliasing(context: CheckContext, variant: str) -> Scenario:
    """A store keeps no hold on a caller's buffers, and shares none of its own.

    Once a call is complete, the buffers that were `initialised`, `pushed` or `pulled` are overwritten, and the key is
    read again. `in-place` pulls into what it pushed. `then-optimizer` updates a value that a plain push left.
    """
    plan, shapes = StorePlan(context), some_keys(context, (2, 3))
    keys = tuple(shapes)
    spent = plan.init(shapes)
    for _ in range(0 if variant == "initialised" else 2):
        for rank in plan.turns():
            spent[rank] = pushed = plan.push(rank, keys)
            if variant == "in-place":
                plan.add(rank, ops.Call("pull", keys, outs=pushed))
            else:
                pulled = plan.pull(rank, keys)
                spent[rank] = pulled if variant == "pulled" else pushed
            plan.read(rank, spent[rank])
    if variant == "then-optimizer":
        plan.meet()
        plan.set_optimizer(SUBTRACT)
        plan.round(keys)
    else:
        for rank in plan.ranks:
            for name in spent[rank][0]:  # it is read back, since a write that did nothing would prove nothing
                plan.add(rank, ops.Overwrite(name, plan.like(keys[0])), ops.Read(name))
        plan.meet()
        plan.all_pull(keys)
    return plan.scenario()


@check("aggregation.lengths", "A1")
def lengths(context: CheckContext) -> Scenario:
    """A push may hold more or fewer arrays than the one before.

    Lists of 2, 4, 1 and 3 arrays go to one key, on the devices in turn.
    """
    plan, shapes = StorePlan(context), some_keys(context, (2, 3))
    (key,) = shapes
    plan.init(shapes)
    for length in (2, 4, 1, 3):
        for rank in plan.turns():
            pushed = tuple(plan.buffer(rank, plan.like(key), index % context.rank_devices) for index in range(length))
            plan.add(rank, ops.Call("push", (key,), (pushed,)))
            plan.pull(rank, [key])
    return plan.scenario()
