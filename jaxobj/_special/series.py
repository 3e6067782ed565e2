"""Polynomial approximations, with as many terms as the argument's dtype needs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.derivatives import refined

SERIES_RADIUS = 0.5
"""Below this, eᵘ − 1 − u needs its series. Above it, cancellation costs less than one digit."""


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Σ coefficients[k]·xᵏ, by Horner's rule."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp_tail(u: Array, start: int = 2) -> Array:
    """The terms of eᵘ's Taylor series from u^start on, for |u| ≤ `SERIES_RADIUS`."""
    return u**start * exp_quotient(u, start)


def exp_minus_one(u: Array, exp_u: Array) -> Array:
    """eᵘ − 1, given eᵘ: cheaper than `expm1`."""
    near = jnp.abs(u) < SERIES_RADIUS
    return jnp.where(near, u + exp_tail(jnp.where(near, u, 0)), exp_u - 1)


def exp_quotient(u: Array, start: int = 1) -> Array:
    """`exp_tail` divided by u^start: by default (eᵘ − 1)/u."""
    stop = 16 if u.dtype == jnp.float64 else 9
    return polynomial([1 / math.factorial(k) for k in range(start, stop)], u)


def interpolated(
    function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int], x: Array
) -> Array:
    """`function` on [low, high], as a polynomial of the float32 or the float64 degree."""
    return polynomial(_interpolate(function, low, high, degrees[x.dtype == jnp.float64]), x)


def gauss_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return (1 + nodes) / 2, weights / 2


def log1p_of_fraction(x: Array) -> Array:
    """log(1 + x) for x in [0, 1], as the series of 2·atanh(x/(2 + x)): cheaper than `log1p`."""
    terms = 17 if x.dtype == jnp.float64 else 7
    ratio = x / (1 + 0.5 * x)
    series = polynomial([1 / ((2 * k + 1) * 4**k) for k in range(terms)], ratio * ratio)
    return refined(jnp.log1p(x), ratio * series)


@functools.cache
def _interpolate(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()
