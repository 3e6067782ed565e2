"""The logarithms of standard distribution functions, accurate in both tails.

Each takes the standardised point `z`, and the same as an exact `Pair`. Near 1 a distribution
function is 1 − e^(−big), and the exponential would magnify the rounding of `z`.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import divide, refined, with_slopes
from jaxobj._special.elementary import exp
from jaxobj._special.exact import Pair
from jaxobj._special.series import interpolated, log1p_of_fraction

_ROOT_2PI = math.sqrt(2 * math.pi)
_PIVOT = 4.0  # (t − 4)/(t + 4) maps [0, ∞) to [−1, 1), where Mills's ratio is nearly polynomial.


def normal_log_cdf(z: Array, exact: Pair) -> Array:
    """log Φ(z). The high part of `exact` is short enough to square without rounding."""
    lower = z < 0
    t = jnp.where(lower, -z, z)
    squared = 0.5 * exact.high * exact.high + exact.low * (exact.high + 0.5 * exact.low)
    half_square = refined(0.5 * z * z, jnp.where(t < 100, squared, 0.5 * z * z))
    inverse = divide(jnp.ones_like(t), t + _PIVOT)
    scaled = interpolated(_scaled_mills, -1, 1, (11, 24), 1 - 2 * _PIVOT * inverse)
    density = exp(-jnp.where(t < 100, half_square, 5e3)) / _ROOT_2PI
    beyond = density * scaled * inverse
    # One quotient serves as the slope on either side.
    slope = divide(jnp.where(lower, t + _PIVOT, density), jnp.where(lower, scaled, 1 - beyond))
    value = jnp.where(
        lower,
        jnp.log(scaled * inverse / _ROOT_2PI) - half_square,
        -log1p_of_fraction(slope * scaled * inverse),
    )
    return with_slopes(value, (z, slope), where=value != -jnp.inf)


def laplace_log_cdf(z: Array, exact: Pair) -> Array:
    """The logarithm of the standard Laplace distribution function."""
    lower = z < 0
    beyond = exp(-jnp.where(lower, 0, refined(z, jnp.where(z < 1e3, exact.high + exact.low, z))))
    odds = beyond / (2 - beyond)
    return with_slopes(jnp.where(lower, z - math.log(2), -log1p_of_fraction(odds)), (z, odds))


def _scaled_mills(u: float) -> float:
    """(t + 4)·(1 − Φ(t))/φ(t), at the t that `u` stands for."""
    t = _PIVOT * (1 + u) / (1 - u)
    if t < 2:
        return (t + _PIVOT) * _ROOT_2PI * math.exp(t * t / 2) * math.erfc(t / math.sqrt(2)) / 2
    fraction = t
    for depth in range(200, 0, -1):
        fraction = t + depth / fraction
    return (t + _PIVOT) / fraction
