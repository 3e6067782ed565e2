"""A fit's data, from what users pass to JAX arrays."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from jaxobj._core.arrays import as_array, is_float
from jaxobj._core.checks import require_one_index
from jaxobj._core.types import ArrayLike

Dataset = tuple[tuple[Any, ...], Array | None]
"""The data, and the weights of their observations."""

_FAR = 4  # An entry this many of its column's ranges outside that range is taken for a sentinel.


def as_data(data: tuple[Any, ...], sample_weight: ArrayLike | None) -> Dataset:
    """Turns NumPy arrays, pandas objects and lists of numbers into JAX arrays, at any depth."""
    found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_numbers)
    named = [(f"data{keystr(path)}", leaf) for path, leaf in found]
    require_one_index({**dict(named), "sample_weight": sample_weight})

    def convert(name: str, leaf: Any) -> Any:
        wanted = _is_numbers(leaf) or (hasattr(leaf, "__array__") and not isinstance(leaf, Array))
        return as_array(leaf, name) if wanted else leaf

    weights = None if sample_weight is None else as_array(sample_weight, "sample_weight")
    return structure.unflatten(convert(*entry) for entry in named), weights


@contextlib.contextmanager
def explaining_frames(data: tuple[Any, ...]) -> Iterator[None]:
    """Says what to do when a model asks for a column of a frame that has become an array."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        frames = [x for x in jax.tree.leaves(data) if hasattr(x, "columns")]
        missing, text = getattr(error, "name", None), str(error)
        by_attribute = isinstance(getattr(error, "obj", None), Array) and any(
            hasattr(frame, missing or "") for frame in frames
        )
        if by_attribute or (frames and re.search("string index|non-tuple sequence", text)):
            raise TypeError(
                "A DataFrame reaches the model as one array, without its names. To use columns "
                'by name, as in x["age"], pass dict(frame) in place of the frame.'
            ) from error
        raise


def without_padding(
    value: Callable[[tuple[Any, ...]], Array], data: tuple[Any, ...], weights: Array | None
) -> tuple[Any, ...]:
    """The data, with ordinary numbers for the NaNs and sentinels in rows of zero weight.

    A zero weight removes a row's value, but its gradient would still be 0·NaN. `value(data)` is
    the weighted objective at any valid parameters. If a NaN put in those entries reaches it, then
    other rows read them, as in a time series, and the data stay as they are.
    """
    if weights is None or not weights.ndim or not weights.size:
        return data
    leaves, structure = jax.tree.flatten(data)
    padding = {i: found for i, x in enumerate(leaves) if (found := _padding(x, weights))}
    if not padding:
        return data

    def filled(fill: Callable[[Array, Array, Array], Array]) -> tuple[Any, ...]:
        return structure.unflatten(
            fill(x, *padding[i]) if i in padding else x for i, x in enumerate(leaves)
        )

    marked = filled(lambda x, wild, usual: jnp.where(wild, jnp.nan if is_float(x) else usual, x))
    unread = ~jnp.isnan(lax.stop_gradient(value(marked)))
    return filled(lambda x, wild, usual: jnp.where(wild & unread, usual, x))


def _padding(x: Any, weights: Array) -> tuple[Array, Array] | None:
    """The entries of zero weight that are unlike the rest of their column, and a usual value."""
    if not isinstance(x, Array) or not jnp.issubdtype(x.dtype, jnp.number) or not x.size:
        return None
    same = [a == b for a, b in zip(x.shape, weights.shape, strict=False)]
    rank = [*same, False].index(False)
    if not rank:
        return None
    kept = (weights != 0).any(tuple(range(rank, weights.ndim)))
    kept, rows = jnp.expand_dims(kept, tuple(range(rank, x.ndim))), tuple(range(rank))
    fixed, limits = lax.stop_gradient(x), (jnp.finfo if is_float(x) else jnp.iinfo)(x.dtype)
    high = jnp.where(kept, fixed, limits.min).max(rows, keepdims=True)
    low = jnp.where(kept, fixed, limits.max).min(rows, keepdims=True)
    entry, top, bottom = (a if is_float(a) else a.astype(float) for a in (fixed, high, low))
    margin = _FAR * (top - bottom)
    usual = (entry >= bottom - margin) & (entry <= top + margin)
    return ~kept & ~usual & (low <= high), high


def _is_numbers(node: Any) -> bool:
    return (
        isinstance(node, list)
        and bool(node)
        and (isinstance(node[0], int | float | np.generic) or _is_numbers(node[0]))
    )
