"""The delta method: a Gaussian's spread, carried through a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.compilation import compiled
from jaxobj._core.derivatives import jacobian
from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._core.value import as_pytree
from jaxobj._kernels.platform import has_float64
from jaxobj._solver.entry import if_it_traces, widened
from jaxobj._solver.flat import Layout
from jaxobj._solver.runner import exact_products

_MOST_NOISE = 0.01  # of a standard deviation, beyond which it is NaN
_ROUNDINGS = 100  # Two precisions agree if they differ by less than this many float32 roundoffs.


def propagate(
    function: Callable[[PyTree], Any], mean: PyTree, root: Any, dtype: Any
) -> tuple[PyTree, PyTree]:
    """`function(mean)` and its standard deviation, under the flat covariance rootᵀ·root.

    A plain call gives the float64 results, if they agree with the caller's precision.
    """
    function = as_pytree(function, "function")
    own = jax.tree.map(lambda x: jnp.asarray(x, dtype), (trainable(mean), root))
    value, std, *roundoffs = _propagate(merged(own[0], mean), own[1], function)
    if is_concrete((value, std)) and dtype != np.float64 and has_float64():
        with jax.enable_x64(True):
            wide = if_it_traces(
                lambda: jax.device_get(_propagate(*widened((mean, root, function))))
            )
        if wide and jax.tree.all(jax.tree.map(_agree, (value, std), wide[:2], tuple(roundoffs))):
            value, std, *roundoffs = wide
    std = jax.tree.map(
        lambda x, noise: jnp.where(noise <= _MOST_NOISE * x, x, np.nan), std, roundoffs[1]
    )
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), (value, std))


def _agree(own: Any, wide: Any, roundoff: Any) -> bool:
    allowed = _ROUNDINGS * (np.asarray(roundoff) + np.finfo(np.float32).eps * abs(wide))
    return not (abs(np.asarray(own) - wide) > allowed).any()


@compiled
def _propagate(mean: PyTree, root: jax.Array, function: Callable[[PyTree], Any]) -> tuple[Any, ...]:
    """The value and the standard deviation, and about how much roundoff each has."""
    layout = Layout(mean)
    x, root = layout.ravel(trainable(mean)), root.astype(layout.dtype)

    def outputs(x: jax.Array) -> PyTree:
        found = function(merged(layout.unravel(x), mean))
        return jax.tree.map(lambda leaf: as_float(leaf, "function's result"), found)

    with exact_products():
        value, push, *_ = jacobian(outputs, x)

        def spread(rows: jax.Array) -> PyTree:
            zeros = jax.tree.map(jnp.zeros_like, value)
            return lax.scan(
                lambda total, row: (jax.tree.map(jnp.hypot, total, push(row)), None), zeros, rows
            )[0]

        # Raw columns have huge terms that cancel in a prediction, and their roundoff does not.
        noise = float(np.finfo(x.dtype).eps) * jnp.stack([pseudo_random(x, i) for i in range(3)])
        sizes = x, jnp.linalg.norm(root, axis=0)
        return value, spread(root), *(spread(noise * size[None]) for size in sizes)
