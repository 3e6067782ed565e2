"""Polynomials, cut to the precision of their argument."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

SERIES_RADIUS = 0.5
"""Below this, eᵘ − 1 − u needs its series. Above it, cancellation costs less than one digit."""


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Σ coefficients[k]·xᵏ, by Horner's rule."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp_tail(u: Array, start: int = 2) -> Array:
    """The terms of eᵘ's Taylor series from u^start on, for |u| ≤ `SERIES_RADIUS`."""
    stop = 16 if u.dtype == jnp.float64 else 9
    return u**start * polynomial([1 / math.factorial(k) for k in range(start, stop)], u)
