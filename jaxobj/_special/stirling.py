"""The remainders of log Γ after the large terms of Stirling's formula are subtracted.

At k = 1e8, `log k!` and `k log λ` are both about 2e9, and differ by about 10. Loader's saddle-point
form (2000) cancels the large terms algebraically. That leaves a deviance and these remainders.
"""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import polynomial as algebra

from jaxobj._core.derivatives import divide, reciprocal
from jaxobj._special.series import polynomial

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# 12x·stirling_error(x) for x ≥ 1, as a ratio of polynomials in 1/x². They interpolate it at
# Chebyshev points of 1/x in (0, 1.1), and match its first three derivatives to about 1e-6
# (float32) and 1e-13 (float64).
# fmt: off
_RATIONAL = {
    "float32": (
        (1.0, 4.764611595642742, 5.41136408873002, 1.4832734848212525, 0.050886571073707844),
        (1.0, 4.797944928897096, 5.561771840239638, 1.6301094231871558, 0.07652974680114343),
    ),
    "float64": (
        (1.0, 27.54059053361659, 269.6384315191241, 1209.8050441189664, 2678.858900817512,
         2941.484690663059, 1528.2463875566298, 335.05488588368405, 24.050156049873237,
         0.26605759769260134),
        (1.0, 27.573923866949926, 270.54803850516527, 1218.5678461275465, 2717.0880366255874,
         3022.125855575623, 1609.635701736599, 371.4849762655657, 30.101960792567414,
         0.5038958629022561),
    ),
}
# fmt: on


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def stirling_error(x: Array, order: int = 0) -> Array:
    """The error of Stirling's formula: log Γ(x) − [(x − ½)·log x − x + ½·log 2π].

    For a large x it is about 1/(12x). Every derivative has a closed form, because the Hessian of a
    gamma KL needs the fourth, and XLA takes minutes to compile that from nested autodiff.

    Args:
        x: Positive floats, of any shape.
        order: Which derivative to return, as a Python int. 0 is the function itself.

    Returns:
        An array with the shape of `x`.
    """
    small = x < 1
    one_step = (x + 0.5) * _log_step(x, order) + (order * _log_step(x, order - 1) if order else -1)
    return _error_above_one(jnp.where(small, x + 1, x), order) + jnp.where(small, one_step, 0)


@stirling_error.defjvp
def _stirling_error_jvp(
    order: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return stirling_error(*primals, order), stirling_error(*primals, order + 1) * tangents[0]


def gamma_remainder(x: Array) -> Array:
    """log Γ(x) − (x·log x − x), for x > 0."""
    return stirling_error(x) + HALF_LOG_2PI - 0.5 * jnp.log(x)


def digamma_remainder(x: Array) -> Array:
    """log x − ψ(x), for x > 0."""
    return divide(jnp.full_like(x, 0.5), x) - stirling_error(x, 1)


def factorial_remainder(k: Array) -> Array:
    """log k! − (k·log k − k), for k ≥ 0. It is exactly 0 at 0, and grows as ½·log 2πk."""
    return 0.5 * jnp.log1p(k) + _bounded_remainder(k)


def remainder_derivative(k: Array) -> Array:
    """ψ(k + 1) − log k, the gradient of `factorial_remainder`. At 0 it is ψ(1) alone."""
    growth = jnp.log1p(reciprocal(jnp.where(k == 0, 1, k)))
    return jnp.where(k == 0, jnp.log1p(k), growth) - digamma_remainder(k + 1)


def binomial_remainder(a: Array, b: Array) -> Array:
    """The factorial remainders of `a` and `b`, minus that of their sum. 0 if either is 0."""
    small, large = jnp.minimum(a, b), jnp.maximum(a, b)
    growth = 0.5 * jnp.log1p(small / (1 + large))
    growth += _bounded_remainder(a + b) - _bounded_remainder(large)
    return jnp.where(small == 0, 0, factorial_remainder(small) - growth)


def _log_step(x: Array, order: int) -> Array:
    """A derivative of log(1 + x) − log x."""
    if order == 0:
        return jnp.log1p(x) - jnp.log(x)
    return math.factorial(order - 1) * ((-1 / x) ** order - (-1 / (1 + x)) ** order)


def _error_above_one(x: Array, order: int = 0) -> Array:
    t = 1 / x
    numerator = [float(c) / 12 for c in _numerator(x.dtype.name, order)]
    denominator = polynomial(_RATIONAL[x.dtype.name][1], t * t)
    return polynomial(numerator, t * t) * (t / denominator) ** (order + 1)


@functools.cache
def _numerator(dtype: str, order: int) -> np.ndarray:
    """The N of a derivative N(1/x²) / (12·(x·D(1/x²))^(order + 1)), by the quotient rule."""
    first, d = (np.array([Fraction(c) for c in part]) for part in _RATIONAL[dtype])
    if order == 0:
        return first
    n = _numerator(dtype, order - 1)
    return algebra.polysub(
        algebra.polymul(n, 2 * order * np.arange(len(d)).astype(object) * d),
        algebra.polymul((order + 2 * np.arange(len(n))).astype(object) * n, d),
    )


def _bounded_remainder(k: Array) -> Array:
    """`factorial_remainder(k)` − ½·log(1 + k), which lies in [0, 1)."""
    # stirling_error(1 + k) − stirling_error(1) cancels near 0, so there use its Taylor series.
    taylor = k * (0.5 - np.euler_gamma + k * (math.pi**2 / 12 - 0.75))
    direct = _error_above_one(1 + k) - (1 - HALF_LOG_2PI)
    change = jnp.where(k < float(jnp.finfo(k.dtype).eps) ** (1 / 3), taylor, direct)
    return k * jnp.log1p(1 / jnp.where(k == 0, 1, k)) + change
