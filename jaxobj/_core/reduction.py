"""The weighted mean over observations, which every loss uses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxobj._core.arrays import as_array, as_float, working_dtype
from jaxobj._core.checks import NON_NEGATIVE, fits, require_one_index
from jaxobj._core.derivatives import divide_or_zero, times
from jaxobj._core.types import ArrayLike, Shape


def weighted_mean(
    values: ArrayLike, *, sample_weight: ArrayLike | None = None, count: ArrayLike | None = None
) -> Array:
    """Σ sample_weight·values / count, the reduction behind every loss in jaxobj.

    Args:
        values: One entry for each observation, of any shape. The mean is over all axes.
        sample_weight: Non-negative frequencies or a boolean mask, of the values' rank. Along an
            axis of size 1 the weight repeats. A zero weight removes an observation, even a NaN or
            infinite one.
        count: The divisor; by default the total weight. If it is 0, the mean and its gradient
            are 0. To split a batch, give each piece the whole batch's count, and add the results.

    Returns:
        A scalar, in float32 at least.

    Examples:
        >>> print(weighted_mean([1.0, 3.0, float("nan")], sample_weight=[1, 3, 0]))
        2.5
    """
    require_one_index({"values": values, "sample_weight": sample_weight})
    values = as_float(values, "values")
    return _mean(values, as_weights(sample_weight, values.shape), as_count(count))


def as_weights(sample_weight: ArrayLike | None, shape: Shape) -> Array | None:
    """Converts weights, and repeats them along their axes of size 1."""
    if sample_weight is None:
        return None
    weights = as_array(sample_weight, "sample_weight")
    if weights.ndim != len(shape) or not fits(weights.shape, shape):
        raise ValueError(
            f"sample_weight has shape {weights.shape} but the observations have shape {shape}. "
            "Give one weight for each observation. To repeat them along an axis give it size 1, "
            "as w[:, None] does."
        )
    if not shape:
        NON_NEGATIVE.parameter(sample_weight, "sample_weight")
    return weights if weights.shape == shape else jnp.broadcast_to(weights, shape)


def as_count(count: ArrayLike | None) -> Array | None:
    """Converts the divisor of a mean."""
    if count is None:
        return None
    count = NON_NEGATIVE.parameter(count, "count")
    if count.ndim:
        raise ValueError(f"count has shape {count.shape}. Pass one number: the total weight.")
    return count


def weighted_sum(values: Array, weights: Array | None, axis: int | None = None) -> Array:
    """Σ weights·values, in the values' working dtype."""
    values = values.astype(working_dtype(values))
    if weights is None:
        return values.sum(axis)
    if weights.dtype == bool:
        return jnp.where(weights, values, 0).sum(axis)
    return times(NON_NEGATIVE.or_nan(weights.astype(values.dtype)), values).sum(axis)


def total_weight(values: Array, weights: Array | None) -> Array:
    """How many observations the values stand for."""
    dtype = working_dtype(values)
    if weights is None:
        return jnp.asarray(values.size, dtype)
    return NON_NEGATIVE.or_nan(weights.astype(dtype)).sum()


def per_count(total: Array, weight: Array, count: Array | None) -> Array:
    """total / count, where the count defaults to the total weight."""
    divisor = weight if count is None else NON_NEGATIVE.or_nan(count.astype(total.dtype))
    return divide_or_zero(total, divisor)


@jax.custom_jvp
def contributes(weights: Array) -> Array:
    """The observations that matter: those with weight, or all if weights are differentiated."""
    return weights.astype(bool)


@contributes.defjvp
def _contributes_jvp(primals: tuple[Array], tangents: Any) -> tuple[Array, Any]:
    every = jnp.ones_like(primals[0], bool)
    return every, zero_from_primal(every)


@jax.jit
def _mean(values: Array, weights: Array | None, count: Array | None) -> Array:
    return per_count(weighted_sum(values, weights), total_weight(values, weights), count)
