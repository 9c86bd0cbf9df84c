"""Bugs planted in JAX, optax and orbax. The file that `FAULT_CHOICE` names holds the name of one, or nothing."""

import os
import pathlib

import jax
import optax
import orbax.checkpoint as ocp
from jax._src import core
from jax._src.interpreters import ad
from jax.experimental import multihost_utils


def backward_pass_averages_over_the_tensor_axis():
    """The loss stays right. Only what flows back into a column-split layer's input is halved."""
    transpose = ad.primitive_transposes[core.pvary_p]

    def averaged(*args, axes, **options):
        summed = transpose(*args, axes=axes, **options)
        return [each / 2 for each in summed] if "tensor" in axes else summed

    ad.primitive_transposes[core.pvary_p] = averaged


def pmean_keeps_each_device_s_own_value():
    jax.lax.pmean = lambda values, axis_name: values


def each_array_is_clipped_by_its_own_norm():
    clip = optax.clip_by_global_norm

    def one_by_one(max_norm):
        return optax.stateless_with_tree_map(lambda each, _: clip(max_norm).update(each, optax.EmptyState())[0])

    optax.clip_by_global_norm = one_by_one


def restoring_swaps_the_shards_of_a_moment():
    restore = ocp.StandardCheckpointer.restore

    def swap(path, array):
        if ".mu" not in jax.tree_util.keystr(path):
            return array
        return jax.device_put(jax.numpy.roll(array, len(array) // 2, axis=0), array.sharding)

    ocp.StandardCheckpointer.restore = lambda *args, **options: jax.tree.map_with_path(swap, restore(*args, **options))


def each_process_keeps_its_own_start():
    multihost_utils.broadcast_one_to_all = lambda values: values


def plant():
    chosen = pathlib.Path(os.environ["FAULT_CHOICE"]).read_text()
    if chosen:
        globals()[chosen]()
