"""Minibatches inside a compiled loop, with the rows shuffled again in each epoch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.rows import rows_of


class Shuffle(NamedTuple):
    """The key that determines the order of the rows in every epoch, and the current position."""

    key: Array
    epoch: Array
    place: Array


def count_rows(data: Any) -> int:
    """The length that the arrays of a data set share."""
    sizes = [len(x) for x in jax.tree.leaves(data) if jnp.ndim(x)]
    if len(set(sizes)) != 1:
        raise ValueError(
            f"batch_size needs data whose arrays all have one number of rows, but they have "
            f"{sizes}. Pass the rows as data, and close over any other array."
        )
    return sizes[0]


def scan_batches(
    advance: Callable[[Any, Array, Any], tuple[Any, Any]],
    state: Any,
    data: Any,
    shuffle: Shuffle,
    steps: int,
    size: int,
) -> tuple[Any, Any]:
    """`lax.scan` of `advance(state, step, batch)` over consecutive batches of `size` rows.

    The loops are nested, and of fixed length, so that reverse mode works and a shuffle is never
    inside a `cond`, which `vmap` would run at every step.
    """
    rows = count_rows(data)
    slots = jnp.arange(min(-(-rows // size), steps))

    def order(epoch: Array | int) -> Array:
        return jax.random.permutation(jax.random.fold_in(shuffle.key, shuffle.epoch + epoch), rows)

    def one_epoch(carry: Any, epoch: Array) -> tuple[Any, Any]:
        state, done, first, current = carry
        following = order(epoch + 1)
        queue = jnp.concatenate([current, following[:size]])
        starts = first + slots * size
        taken = (starts < rows) & (done + slots < steps)

        def one_batch(state: Any, slot: Array) -> tuple[Any, Any]:
            def take() -> tuple[Any, Any]:
                chosen = lax.dynamic_slice_in_dim(queue, starts[slot], size)
                batch = rows_of(data, rows, chosen)
                return advance(state, done + slot, batch)

            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(take)[1])
            return lax.cond(taken[slot], take, lambda: (state, blank))

        state, records = lax.scan(one_batch, state, slots)
        count = taken.sum()
        return (state, done + count, first + count * size - rows, following), (records, taken)

    # Enough epochs to reach the last batch, wherever in the first epoch the run resumes.
    epochs = jnp.arange(((steps - 1) * size + rows - 1) // rows + 1)
    start = state, 0, shuffle.place.astype(slots.dtype), order(0)
    (state, *_), (records, taken) = lax.scan(one_epoch, start, epochs)
    places = jnp.nonzero(taken, size=steps)
    return state, jax.tree.map(lambda x: x[places], records)
