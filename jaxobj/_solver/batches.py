"""Sums over the rows of the data, a batch at a time. All of this is traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.reduction import as_weights, contributes
from jaxobj._core.rows import rows_of
from jaxobj._core.types import Shape
from jaxobj._solver.flat import FlatObjective


def sum_over_batches(
    function: Callable[[FlatObjective, Array], Any],
    flat: FlatObjective,
    shape: Shape,
    size: int,
    stride: Array | None = None,
) -> Any:
    """The sum of `function(batch, its number)`, over all batches or every `stride`th.

    `shape` is that of all the observations. A batch has `size` rows, and a weight for each of its
    observations. The rows that fill up the last batch have a weight of 0.
    """
    rows, weights = shape[0], as_weights(flat.weights, shape)
    used = None if weights is None else contributes(weights).reshape(rows, -1).any(-1)

    @jax.checkpoint
    @jax.jit
    def of_batch(index: Array) -> Any:
        chosen = index * size + jnp.arange(size)
        own = lax.broadcast_in_dim(chosen < rows, (size, *shape[1:]), (0,))
        chosen = jnp.minimum(chosen, rows - 1)
        if weights is not None and used is not None:
            own = jnp.where(own, weights[chosen], jnp.zeros((), weights.dtype))
            chosen = jnp.where(used[chosen], chosen, used.argmax())  # The others may hold NaN.
        return function(flat._replace(data=rows_of(flat.data, rows, chosen), weights=own), index)

    def add(total: Any, index: Array) -> tuple[Any, None]:
        def added() -> Any:
            return jax.tree.map(jnp.add, total, of_batch(index))

        return added() if stride is None else lax.cond(index % stride, lambda: total, added), None

    indices = jnp.arange(-(-rows // size))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_batch, indices[0]))
    return lax.scan(add, zeros, indices)[0]
