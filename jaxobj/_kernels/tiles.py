"""Loops over tiles of rows. The last tile overlaps its neighbour, so that nothing is padded."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.types import Shape

Result = TypeVar("Result")

_ROW_MULTIPLE = 4  # Threads split a tile by rows. On two cores, 3 or 5 rows take 25% longer.


def over_tiles(function: Callable[..., Result], batch: Shape, rows: int, *arguments: Any) -> Result:
    """`function(*arguments)`, on about `rows` rows at a time.

    Every array among the arguments and results has axes that broadcast to `batch`, and one more.
    """
    tile, rows = [], max(rows, _ROW_MULTIPLE)
    for size in reversed(batch):
        part = -(-even_part(size, rows) // _ROW_MULTIPLE) * _ROW_MULTIPLE if rows > 1 else 1
        tile.insert(0, min(part, size))
        rows //= size
    counts = [-(-size // part) for size, part in zip(batch, tile, strict=True)]

    def one_tile(index: Array, results: Result) -> Result:
        place = jnp.unravel_index(index, counts) if counts else ()
        start = [*(i * part for i, part in zip(place, tile, strict=True)), jnp.zeros_like(index)]

        def cut(x: Array) -> Array:  # The start is clamped, to 0 along an axis of size 1.
            return lax.dynamic_slice(x, start, (*map(min, tile, x.shape), x.shape[-1]))

        found = function(*jax.tree.map(cut, arguments))
        return jax.tree.map(lambda x, y: lax.dynamic_update_slice(x, y, start), results, found)

    results = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
    return lax.fori_loop(0, math.prod(counts), one_tile, results)


def even_part(length: int, most: int) -> int:
    """The size of the fewest equal tiles, of at most `most` entries, that cover `length`."""
    return -(-length // -(-length // most))
