"""Draws of classes, by a search of each row's cumulative probabilities.

That takes one random number for each draw. The Gumbel-max trick takes one for each class, which is
ten times slower on a CPU, and in float32 it misses the rare classes of a large vocabulary.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._kernels.platform import is_sharded, pick, stored_on_cpu
from jaxobj._kernels.simplex import ClassWeights, class_index, row_sum

_FEW = 32  # Up to this many classes, it is fastest to compare with all of them.


def search_classes(q: ClassWeights, level: Array) -> Array:
    """The first class whose cumulative probability reaches a level in (0, 1].

    It is never an impossible class, and is −1 if the row is invalid or has no possible class.
    """
    top, level = q.top(), level[..., None]
    compare_all = is_sharded(q, level) or q.values.shape[-1] <= _FEW
    if not compare_all and level.shape == top.shape:
        return _search_blocks(q, top, level)[..., 0]
    weights = q.weights(top)
    running = weights.cumsum(-1)
    # A parallel sum may grow by a rounding error at an impossible class.
    sums = jnp.where(weights > 0, running, 0)
    target = level * sums.max(-1, keepdims=True)
    if compare_all:
        found = _first_to_reach(weights, sums, target)
    else:
        bisect = jnp.vectorize(jnp.searchsorted, signature="(k),(1)->(1)")
        found = bisect(lax.cummax(sums, sums.ndim - 1), target)
    # The total shows a NaN, which the maximum of a long row may drop.
    return jnp.where(running[..., -1:] > 0, found, -1)[..., 0]


def _search_blocks(q: ClassWeights, top: Array, level: Array) -> Array:
    """Finds a block of about √classes, and then the class in it."""
    *batch, classes = q.values.shape
    width = math.isqrt(classes)
    count = -(-classes // width)
    padding = [(0, 0)] * len(batch) + [(0, count * width - classes)]
    blocks = jnp.pad(q.values, padding, constant_values=q.impossible).reshape(*batch, count, width)
    totals = row_sum(stored_on_cpu(type(q)(blocks).weights(top[..., None])))[..., 0]
    sums = _short_cumsum(totals)
    target = level * sums[..., -1:]
    block = _first_to_reach(totals, sums, target).clip(0)

    index = block * width + class_index(blocks)[..., 0, :]
    weights = type(q)(pick(q.values, index.clip(max=classes - 1))).weights(top)
    weights = jnp.where(index < classes, weights, 0)
    rest = target - pick(sums - totals, block)
    found = block * width + _first_to_reach(weights, _short_cumsum(weights), rest)
    return jnp.where(sums[..., -1:] > 0, found, -1)


def _short_cumsum(x: Array) -> Array:
    """`cumsum` as a masked sum, which is one GPU kernel where `cumsum` is several."""
    index = class_index(x)
    return jnp.where(index[..., None, :] <= index[..., None], x[..., None, :], 0).sum(-1)


def _first_to_reach(weights: Array, sums: Array, target: Array) -> Array:
    """The first positive weight whose cumulative sum reaches the target; −1 if there is none.

    If rounding leaves every sum short of the target, it is the last positive weight.
    """
    index, size = class_index(weights), weights.shape[-1]
    priority = jnp.where(weights > 0, jnp.where(sums >= target, 2 * size - index, index), -1)
    best = priority.max(-1, keepdims=True)
    return jnp.where(best > size, 2 * size - best, best)
