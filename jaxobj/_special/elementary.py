"""The exponentials, at the highest accuracy that the device offers.

By default a TPU's float32 `exp` may be 116 units of rounding off, and its `expm1` 1,772. Every
exponential in jaxobj comes from here.
"""

from jax import Array, lax


def exp(x: Array) -> Array:
    """eˣ, of a floating-point array."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def expm1(x: Array) -> Array:
    """eˣ − 1, of a floating-point array."""
    return lax.expm1(x, accuracy=lax.AccuracyMode.HIGHEST)
