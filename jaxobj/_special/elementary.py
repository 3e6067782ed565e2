"""Elementary functions that some devices get wrong by default.

By default a TPU's float32 `exp` may be 116 units of rounding off, and its `expm1` 1,772. Every
exponential in jaxobj comes from here. And beside a large sum, the CPU kernels of JAX 0.10 drop a
NaN from `jnp.maximum` and `jnp.minimum`, which would give an invalid parameter a plausible result.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._special.series import log1p_of_fraction


def exp(x: Array) -> Array:
    """eˣ, of a floating-point array."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def expm1(x: Array) -> Array:
    """eˣ − 1, of a floating-point array."""
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)


def softplus(x: Array) -> Array:
    """log(1 + eˣ)."""
    # `where` picks one smooth branch at 0, where abs and maximum have a kink.
    return jnp.where(x > 0, x, 0) + log1p_of_fraction(exp(jnp.where(x > 0, -x, x)))


def log_add_exp(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ)."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + softplus(jnp.where(jnp.isinf(high) & ~jnp.isnan(low), -jnp.inf, low - high))


def flushed(x: Array) -> Array:
    """`x`, with 0 for a subnormal number. Devices, and even a CPU's operations, differ on those."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)


def larger(x: Array, bound: Array | float) -> Array:
    """max(x, bound), which is NaN if `x` is."""
    return jnp.where(x < bound, bound, x)


def smaller(x: Array, bound: Array | float) -> Array:
    """min(x, bound), which is NaN if `x` is."""
    return jnp.where(x > bound, bound, x)
