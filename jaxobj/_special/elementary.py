"""Elementary functions that some devices get wrong by default.

By default a TPU's float32 `exp` may have an error of 116 ulps, and its `expm1` of 1,772. So every
exponential in jaxobj comes from here. Also, when they are fused with a large sum, the CPU kernels
of JAX 0.10 drop a NaN from `jnp.maximum` and `jnp.minimum`. An invalid parameter would then give a
plausible result, so use `larger` and `smaller` instead.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._special.series import log1p_of_fraction


def exp(x: Array) -> Array:
    """eˣ, in the device's most accurate mode.

    Args:
        x: Floats, of any shape.

    Returns:
        An array with the shape and dtype of `x`.
    """
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def expm1(x: Array) -> Array:
    """eˣ − 1, accurate near 0, in the device's most accurate mode.

    Args:
        x: Floats, of any shape.

    Returns:
        An array with the shape and dtype of `x`.
    """
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)


def softplus(x: Array) -> Array:
    """log(1 + eˣ), without overflow.

    Args:
        x: Floats, of any shape.

    Returns:
        An array with the shape and dtype of `x`.
    """
    # `where` picks one smooth branch at 0, where abs and maximum have a kink.
    return jnp.where(x > 0, x, 0) + log1p_of_fraction(exp(jnp.where(x > 0, -x, x)))


def log_add_exp(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ)."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + softplus(jnp.where(jnp.isinf(high) & ~jnp.isnan(low), -jnp.inf, low - high))


def flushed(x: Array) -> Array:
    """`x`, with subnormal numbers set to 0. Devices, and even CPU operations, differ on those."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)


def larger(x: Array, bound: Array | float) -> Array:
    """max(x, bound), which is NaN if `x` is."""
    return jnp.where(x < bound, bound, x)


def smaller(x: Array, bound: Array | float) -> Array:
    """min(x, bound), which is NaN if `x` is."""
    return jnp.where(x > bound, bound, x)
