"""Many look-ups in one table, with an accurate gradient."""

import math

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import refined
from jaxobj._kernels.platform import is_sharded, is_static, pick
from jaxobj._kernels.simplex import class_index, row_sum

_MAX_TERMS = 128  # The rounding error of this many terms, added one by one, stays below 1e-5.


def look_up(table: Array, index: Array) -> Array:
    """The entry of each row of `table` at `index`, which is in range and has the rows' rank.

    The gradient of a gather adds one term after another, and a million equal terms lose three
    digits. So each entry is copied several times, and each copy serves only a few look-ups. The
    gradient is then summed as a tree.
    """
    if not is_static((*table.shape, *index.shape)) or is_sharded(table, index):
        return row_sum(jnp.where(class_index(table) == index[..., None], table, 0))[..., 0]
    rows = jnp.arange(math.prod(table.shape[:-1]), dtype=jnp.int32).reshape(table.shape[:-1])
    flat = rows * table.shape[-1] + index
    copied = _through_copies(table.ravel(), flat.ravel(), flat.size // max(rows.size, 1))
    return refined(copied.reshape(flat.shape), pick(table, index[..., None])[..., 0])


def _through_copies(table: Array, index: Array, most: int) -> Array:
    """table[index], where no entry is looked up more than `most` times."""
    if most <= 2 * _MAX_TERMS:
        return table[index]
    copies = jnp.zeros(len(table), jnp.int32).at[index].add(1) // _MAX_TERMS + 1
    size = len(table) + len(index) // _MAX_TERMS
    owner = jnp.repeat(jnp.arange(len(table), dtype=jnp.int32), copies, total_repeat_length=size)
    # Hashed positions spread an entry's look-ups evenly, whatever the pattern of the data.
    turn = jnp.arange(len(index), dtype=jnp.uint32) * jnp.uint32(0x9E3779B1)
    turn = ((turn ^ turn >> 15) * jnp.uint32(0x85EBCA6B) >> 1).astype(jnp.int32)
    first = jnp.cumsum(copies, dtype=jnp.int32) - copies
    return _through_copies(table, owner, most // _MAX_TERMS + 1)[
        first[index] + turn % copies[index]
    ]
