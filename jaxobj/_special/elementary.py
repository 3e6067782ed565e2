"""The exponentials, at the highest accuracy that the device offers.

By default a TPU's float32 `exp` may be 116 units of rounding off, and its `expm1` 1,772. Every
exponential in jaxobj comes from here.
"""

import jax.numpy as jnp
from jax import Array, lax


def exp(x: Array) -> Array:
    """eˣ, of a floating-point array."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def expm1(x: Array) -> Array:
    """eˣ − 1, of a floating-point array."""
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)


def softplus(x: Array) -> Array:
    """log(1 + eˣ)."""
    # `where` picks one smooth branch at 0, where abs and maximum have a kink.
    return jnp.where(x > 0, x, 0) + jnp.log1p(exp(jnp.where(x > 0, -x, x)))


def log_add_exp(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ)."""
    larger, smaller = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return larger + softplus(jnp.where(jnp.isinf(larger), -jnp.inf, smaller - larger))
