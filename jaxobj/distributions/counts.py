"""The pieces that the count families share."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.derivatives import constant, reciprocal, refined
from jaxobj._special.deviance import Magnitude
from jaxobj._special.elementary import exp
from jaxobj._special.exact import Pair, as_pair, exp_pair
from jaxobj._special.stirling import HALF_LOG_2PI


def as_counts(x: Array, dtype: np.dtype) -> tuple[Pair, Array]:
    """The counts, with 0 for those outside the support, and the mask of those inside.

    A fill value near the largest float counts as infinite, since its slopes would overflow.
    """
    high, low = as_pair(x, dtype)
    inside = (high >= 0) & (high < jnp.finfo(dtype).max / 1024)
    return Pair(jnp.where(inside, high, 0), jnp.where(inside, low, 0)), inside


def count_residual(count: Pair, mean: Magnitude) -> Array:
    """count − mean, without the rounding of a mean that was given as its logarithm."""
    plain = count.high - mean.value
    if not mean.given_as_log:
        return plain + count.low
    high, low = exp_pair(constant(mean.log))
    return refined(plain, (count.high - high) + (count.low - low))


def count_entropy(
    log_mass: Callable[[Array], Array], mean: Array, variance: Array, chance: Array | float
) -> Array:
    """The entropy of a binomial with this chance of at most ½, or with 0 of a Poisson.

    `log_mass` scores counts that have one more axis, in front.
    """
    # Past `wide` the series is exact to rounding. Below it, −p·log p is so smooth that every
    # stride-th count gives the whole sum, while a stride is at most 1/`fineness` of the spread.
    wide, fineness, nodes, below = (
        (1e4, 3, 120, 56) if mean.dtype == jnp.float64 else (1e2, 2, 56, 26)
    )
    narrow = ~(variance > wide)
    stride = jnp.maximum(jnp.floor(jnp.sqrt(jnp.where(narrow, variance, 0)) / fineness), 1)
    first = jnp.maximum(jnp.floor(jnp.where(narrow, mean, 0)) - below * stride, 0)
    steps = jnp.arange(nodes, dtype=mean.dtype).reshape(-1, *(1,) * mean.ndim)
    logs = log_mass(constant(first[None] + stride[None] * steps))
    logs = jnp.where(logs == -jnp.inf, 0, logs)
    summed = constant(stride) * (exp(logs) * -logs).sum(0)

    spread = jnp.where(narrow, 1, variance)
    inverse, fourth_powers = reciprocal(spread), chance**4 + (1 - chance) ** 4
    series = inverse * ((1 - 2 * chance) ** 2 / 12 + inverse * fourth_powers / 24)
    entropy = jnp.where(narrow, summed, 0.5 * jnp.log(spread) + (0.5 + HALF_LOG_2PI) - series)
    return jnp.where(variance == 0, 0, entropy)
