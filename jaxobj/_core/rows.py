"""The one check that a function treats its rows independently, and ways to pick rows.

Whatever works a batch or a tile at a time relies on that. The check scores some rows together,
then scores each half of them apart, and compares the results.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float, promote
from jaxobj._core.derivatives import jacobian
from jaxobj._core.programs import Jaxpr, coarsest_eps_of_rows, draws_by_position
from jaxobj._core.pseudo_random import irregular
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree

_MOST_ROUNDING = 0.05  # relative; bfloat16 rounds by less, even through several layers


def couples_rows(score: Callable[[Array], PyTree], count: int, *, random: bool = False) -> Array:
    """Whether a row's result depends on the other rows, on their number or on its position.

    Args:
        score: Takes row numbers below `count`, and returns arrays with an entry for each.
        count: The number of rows.
        random: Whether `score` draws random numbers for each position, so that rows must not move.

    Raises:
        ValueError: If `score` takes no other number of rows than `count`.
    """
    score, size = jax.jit(score), 3 * count // 4 if count > 6 else count + 1
    program = _traced(score, size, count)
    if not random and draws_by_position(program, size):
        return jnp.array(True)  # A rare event might not show in the values.
    tolerance = min(3 * coarsest_eps_of_rows(program, size) ** 0.5, _MOST_ROUNDING)
    # Each pair of neighbours is separated, but not so regularly that a lag of two is kept.
    flips = np.random.default_rng(0).integers(2, size=count).repeat(2)[:count]
    side = (np.arange(count) + flips) % 2
    halves = [np.flatnonzero(side == i)[::-1] for i in np.unique(side)]
    # Copies of one row fill each half up, and so move its mean even if the data are symmetric.
    spare = count if random else size
    chosen = np.stack([np.pad(half, (0, spare - len(half)), "edge") for half in halves])
    compared = np.ones(chosen.shape, bool)
    if random:
        compared = side == np.unique(side)[:, None]
        chosen = np.where(compared, np.arange(count), chosen)

    def differs(together: Array, apart: Array) -> Array:
        expected = take_rows(together, chosen.ravel()).reshape(apart.shape)
        same = expected == apart
        if is_float(apart):
            typical = jnp.where(jnp.isfinite(together), jnp.abs(together), 0).mean()
            same = jnp.isclose(apart, expected, tolerance, tolerance * typical, equal_nan=True)
        return jnp.any(compared & ~same.all(tuple(range(2, same.ndim))))

    results = score(np.arange(count, dtype=np.int32)), lax.map(score, chosen.astype(np.int32))
    flags = jax.tree.map(differs, *lax.stop_gradient(results))
    return jnp.stack(jax.tree.leaves(flags)).any()


def model_couples_rows(
    model: Callable[..., PyTree],
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    most: int | None = None,
) -> Array:
    """`couples_rows` of `model(params, *data)`, which returns float arrays with rows first.

    It compares derivatives in the parameters too, since at a zero start the values read no data.
    It uses the rows that have weight, or `most` of them.
    """
    start = jax.tree.map(promote, trainable(params))
    direction = jax.tree.map(lambda x: irregular(x.shape, x.dtype), start)
    total = len(jax.tree.leaves(jax.eval_shape(lambda: model(params, *data)))[0])
    kept = None if weights is None else weights.astype(bool).any(tuple(range(1, weights.ndim)))
    kept = None if kept is None else jnp.broadcast_to(kept, total)
    rows = spread_rows(kept, total, total if most is None else min(max(most, 2), total))

    def score(chosen: Array) -> PyTree:
        batch = rows_of(data, total, rows[chosen])
        found = jacobian(lambda x: model(merged(x, params), *batch), start)
        return found.value, found.push(direction)

    return couples_rows(score, len(rows))


def spread_rows(kept: Array | None, total: int, count: int) -> Array:
    """`count` of the rows that are `kept`, as pairs of neighbours from the first to the last."""
    number, slots = total if kept is None else jnp.maximum(kept.sum(), 1), jnp.arange(count)
    stride = jnp.maximum(jnp.asarray(number - 2) // max((count - 1) // 2, 1), 2)
    places = (slots // 2 * stride + slots % 2) % number
    return places if kept is None else jnp.argsort(~replicated(kept))[places]


def rows_of(tree: PyTree, count: int, chosen: Array) -> PyTree:
    """The chosen rows of each array that has `count` rows. Other leaves stay whole."""
    return jax.tree.map(lambda x: take_rows(x, chosen) if np.shape(x)[:1] == (count,) else x, tree)


def take_rows(x: Array, chosen: Any) -> Array:
    """x[chosen]. On an explicit mesh the rows stay sharded, if the shards divide them."""
    layout = jax.typeof(x).sharding
    if not any(layout.spec):
        return jnp.asarray(x)[chosen]
    if len(chosen) % (len(x) // layout.shard_shape(x.shape)[0]):
        layout = layout.update(spec=jax.sharding.PartitionSpec(None, *tuple(layout.spec)[1:]))
    return x.at[chosen].get(out_sharding=layout)


def replicated(x: Array) -> Array:
    """The same array, whole on each device of an explicit mesh."""
    layout = jax.typeof(x).sharding
    if not any(layout.spec):
        return x
    return jax.sharding.reshard(x, layout.update(spec=jax.sharding.PartitionSpec()))


def _traced(score: Callable[[Array], PyTree], size: int, count: int) -> Jaxpr:
    """The program of `score` on `size` rows."""
    try:
        program, found = jax.make_jaxpr(score, return_shape=True)(np.zeros(size, np.int32))
    except (TypeError, ValueError, IndexError) as error:
        raise _closed_over(size, count, error) from error
    if wrong := [x.shape for x in jax.tree.leaves(found) if x.shape[:1] != (size,)]:
        raise _closed_over(size, count, f"it gave shape {wrong[0]}")
    return program.jaxpr


def _closed_over(size: int, count: int, cause: Any) -> ValueError:
    return ValueError(
        f"The function must treat its rows independently, but it does not take {size} rows in "
        f"place of {count} ({cause}). Pass every array that has an entry for each row as data, "
        "among the arguments, and close over only what all rows share."
    )
