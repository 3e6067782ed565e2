"""The steps that every loss over rows of classes follows.

Reductions find a few statistics of each row, and the value comes from those. The gradient is one
more elementwise pass, which repeats the exponentials and so stores nothing. Rows stay as they were
given, in their own dtype and unmasked, until a pass reads them.

Each gradient is written twice: in an accurate form that uses the statistics, and in a plain form
from which JAX derives the higher derivatives. XLA drops the plain form from a first derivative.

A row with no possible class is NaN, and like an infinite row has zero gradient. A probability that
underflows counts as 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined, with_slopes
from jaxobj._kernels.platform import Result, map_rows
from jaxobj._kernels.simplex import ClassWeights, Scale, row_sum

Rows = Callable[[], ClassWeights]
"""Rows that are not yet read: a `jax.tree_util.Partial` of arrays that all have the rows' rank."""

Gradient = tuple[Array, Array]


def statistics(function: Callable[..., Result], *arguments: Rows | Array | None) -> Result:
    """Applies a function of rows and arrays, that returns columns. They have no gradient."""
    read = jax.eval_shape(lambda: [x() if callable(x) else x for x in arguments])
    shape: Any = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(read)))
    return map_rows(function, shape, *constant(arguments))


def mean_of(costs: Array, p: ClassWeights, scale: Scale) -> Array:
    """The mean under `p` of the finite costs."""
    return row_sum(jnp.where(jnp.isfinite(costs), p.weights(scale.top) * costs, 0)) / scale.total


def gradient_of_mean(p: ClassWeights, scale: Scale, plain_costs: Array, centred: Array) -> Gradient:
    """The gradient in `p` of Σ p·costs at fixed costs. It is 0 at a class whose cost is infinite.

    `centred` is the costs minus their mean. For that to be accurate in a confident row, the caller
    shifts the costs to be 0 at the likeliest class, so that the mean is a sum of small terms.
    """
    finite, plain_probs = jnp.isfinite(centred), p.normalized()[0]
    plain = jnp.where(finite, plain_costs, 0)
    plain -= row_sum(plain_probs * plain)
    probs = refined(plain_probs, constant(p).weights(scale.top) * scale.inverse)
    return p.values, p.mean_gradient(probs, jnp.where(finite, refined(plain, centred), 0), scale)


def finish(value: Array, empty: Array, infinite: Array | bool, *gradients: Gradient) -> Array:
    """Attaches the gradients, which must be finite in every row, to a column of values."""
    value = jnp.where(empty, jnp.nan, jnp.where(infinite, jnp.inf, value))
    value = with_slopes(value[..., 0], *gradients)
    return jnp.where((empty | infinite)[..., 0], constant(value), value)
