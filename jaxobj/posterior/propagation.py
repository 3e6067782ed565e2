"""The delta method: a Gaussian's spread, carried through a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxobj._core import compilation
from jaxobj._core.arrays import as_float, working_dtype
from jaxobj._core.compilation import Trace
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._core.value import as_pytree
from jaxobj._curvature.krylov import scatter
from jaxobj._curvature.precision import narrowed, precisely
from jaxobj._curvature.products import exact_products

_MOST_NOISE = 0.01  # of a standard deviation, beyond which it is NaN


def propagate(
    function: Callable[[PyTree], Any], mean: PyTree, root: Any, dtype: Any
) -> tuple[PyTree, PyTree]:
    """`function(mean)` and its standard deviation, under the flat covariance rootᵀ·root."""
    given = mean, root, as_pytree(function, "function")

    def compute(arguments: tuple[Any, ...], seen: Trace | None) -> tuple[PyTree, PyTree]:
        found = compilation.run(_propagate, (arguments,), {}, None)
        return found if seen is None else jax.tree.map(lambda x: narrowed(x, dtype), found)

    return precisely(given, lambda: given, lambda x: x[2](x[0]), compute, lambda _: False)


def _propagate(arguments: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
    mean, root, function = arguments
    with jax.numpy_dtype_promotion("standard"):
        x, unravel = ravel_pytree(trainable(mean))
    root, eps = root.astype(x.dtype), jnp.finfo(working_dtype(x)).eps

    def outputs(x: Array) -> PyTree:
        found = function(merged(unravel(x), mean))
        return jax.tree.map(lambda leaf: as_float(leaf, "function's result"), found)

    with exact_products():
        value, pull = jax.vjp(outputs, x)
        push = jax.linear_transpose(pull, value)

        def add(total: PyTree, row: Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.hypot, total, push((row,))[0]), None

        std = lax.scan(add, jax.tree.map(jnp.zeros_like, value), root)[0]
        # Raw columns have huge errors that cancel in a prediction, and their rounding does not.
        noise = push((eps * scatter(x, 0) * jnp.linalg.norm(root, axis=0),))[0]
    return value, jax.tree.map(
        lambda std, noise: jnp.where(jnp.abs(noise) <= _MOST_NOISE * std, std, jnp.nan), std, noise
    )
