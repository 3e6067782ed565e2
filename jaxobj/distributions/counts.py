"""The pieces that the count families share."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.derivatives import constant, refined
from jaxobj._special.deviance import Magnitude
from jaxobj._special.exact import Pair, as_pair, exp_pair


def as_counts(x: Array, dtype: np.dtype) -> tuple[Pair, Array]:
    """The counts, with 0 for those outside the support, and the mask of those inside."""
    high, low = as_pair(x, dtype)
    inside = (high >= 0) & (high < jnp.inf)
    return Pair(jnp.where(inside, high, 0), jnp.where(inside, low, 0)), inside


def count_residual(count: Pair, mean: Magnitude) -> Array:
    """count − mean, without the rounding of a mean that was given as its logarithm."""
    plain = count.high - mean.value
    if not mean.given_as_log:
        return plain + count.low
    high, low = exp_pair(constant(mean.log))
    return refined(plain, (count.high - high) + (count.low - low))
