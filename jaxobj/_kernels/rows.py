"""Row-wise work on large arrays, laid out for the machine that runs it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Result = TypeVar("Result")

_TILE_ENTRIES = 2**19  # A few temporaries of this size stay in a CPU's cache.


def on_one_cpu() -> bool:
    """Whether arrays live on a single CPU device, where nothing can be sharded."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def map_rows(function: Callable[..., Result], *arguments: Any) -> Result:
    """Applies a function of rows (the last axis) to pytrees of arrays.

    Arguments and results share the first argument's other axes, and have a last axis of any size.

    XLA's CPU backend stores every intermediate that two reductions share, so there the rows go
    through in tiles that fit the cache. Elsewhere a loop would idle a GPU or gather a sharded
    array, and the function is applied whole.
    """
    shape = jax.tree.leaves(arguments)[0].shape
    if math.prod(shape) <= 2 * _TILE_ENTRIES or not on_one_cpu():
        return function(*arguments)
    tile, room = [], _TILE_ENTRIES // shape[-1]
    for size in reversed(shape[:-1]):
        tile.insert(0, max(1, min(size, room)))
        room //= size
    counts = [-(-size // part) for size, part in zip(shape, tile, strict=False)]

    def one_tile(index: Array, results: Result) -> Result:
        # Slices are clamped, so a last tile overlaps its neighbour and nothing is padded.
        place = jnp.unravel_index(index, counts)
        start = [*(i * part for i, part in zip(place, tile, strict=True)), jnp.zeros_like(index)]
        cut = jax.tree.map(lambda x: lax.dynamic_slice(x, start, (*tile, x.shape[-1])), arguments)
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice(x, y, start), results, function(*cut)
        )

    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
    return lax.fori_loop(0, math.prod(counts), one_tile, results)


def window(index: Array, size: int, length: int) -> tuple[Array, Array]:
    """Where a tile starts, and which of its entries no earlier tile holds.

    The last tile overlaps its neighbour, so that nothing is padded.
    """
    start = jnp.minimum(index * size, length - size)
    return start, start + jnp.arange(size, dtype=start.dtype) >= index * size


def class_index(values: Array) -> Array:
    """The index along the last axis, with the rank of `values`."""
    shape = (1,) * (values.ndim - 1) + values.shape[-1:]
    return lax.broadcasted_iota(jnp.int32, shape, values.ndim - 1)


def pick(values: Array, index: Array) -> Array:
    """The entry of each row at `index`, which has a last axis of size 1 and is in range."""
    if jax.device_count() == 1:
        return jnp.take_along_axis(values, index, axis=-1, mode="promise_in_bounds")
    # A comparison, unlike a gather, leaves a sharded class axis where it is.
    return row_sum(jnp.where(class_index(values) == index, values, 0))


def row_sum(values: Array) -> Array:
    """The sum over the last axis, which is kept."""
    return values.sum(-1, keepdims=True)


def row_max(values: Array) -> Array:
    """The maximum over the last axis, which is kept."""
    return values.max(-1, keepdims=True)
