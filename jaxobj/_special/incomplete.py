"""The regularised incomplete gamma and beta functions, as the logarithms of both tails.

As a function of log x (gamma) or logit x (beta), the density is log-concave. The tail on the side
away from the mode is the density at x times ∫ exp(−φ(u)) du, where φ is convex and rises from 0.
A single Gauss-Legendre rule gives that integral for every shape, in a fixed number of steps.
Derivatives of every order come from differentiating under the integral sign. Only a shape below 1
needs a power series instead, near the end of the support where the density is infinite.

Arguments that are a `Pair` are differentiable in their high part, unless said otherwise.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.derivatives import constant, divide, refined, with_slopes
from jaxobj._special.coin import coin
from jaxobj._special.deviance import exp_excess
from jaxobj._special.elementary import exp
from jaxobj._special.exact import Pair, as_pair, rounded_here
from jaxobj._special.series import gauss_rule
from jaxobj._special.stirling import HALF_LOG_2PI, stirling_error
from jaxobj._special.tails import Tails

_NODES = {"float32": 16, "float64": 48}
_TERMS = {"float32": 20, "float64": 48}  # Enough for a series in x ≤ ½.
_DEPTH = {"float32": 17.0, "float64": 38.0}  # The integral ends where φ reaches this.


@jax.jit(static_argnames="small_shapes")
def gamma_tails(shape: Pair, x: Pair, log_x: Array, small_shapes: bool = True) -> Tails:
    """The tails at x > 0 of the gamma distribution of this shape and rate 1.

    `x` has no derivative and may have underflowed; `log_x` carries the derivative. Without
    `small_shapes`, the shape must be at least 1.
    """
    x = constant(x).stored()
    deviance, log_ratio = _deviance(shape, x, log_x - jnp.log(shape.high))
    excess = constant(shape).minus(x).high
    a, point = shape.high, refined(exp(log_x), x.high)
    series = (a < 1) & (point < 1) & small_shapes
    lower = series | (excess > 0)
    side = jnp.where(lower, -1, 1).astype(a.dtype)

    def exponent(u: Array, rate: Array, point: Array, side: Array) -> Array:
        return rate * u + point * exp_excess(side * u)

    log_series = by_series = None
    if small_shapes:
        small, near = jnp.where(a < 1, a, 0.5), jnp.where(series, point, 0)
        factor = small * _series(small, jnp.zeros_like(near), near)
        log_series = small * log_x - _log_factorial(small) + jnp.log1p(factor)
        by_series = divide(1 + factor, small) * exp(near)

    def remainder(a: Array) -> tuple[Array, Array]:
        rate = jnp.where(series, 1, -side * refined(a - point, excess))
        integral = _integral(exponent, rate, point, point, side)
        integral = integral if by_series is None else jnp.where(series, by_series, integral)
        return jnp.log(integral * jnp.sqrt(a)) - stirling_error(a), integral

    # Reverse mode would underflow inside the integral when a tail is near the smallest float.
    rest, in_shape, integral = jax.jvp(remainder, (a,), (jnp.ones_like(a),), has_aux=True)
    terms = (a, log_ratio + in_shape), (log_x, divide(-side, integral))
    leading = with_slopes(-deviance.high, *terms)
    return _tails(lower, leading, deviance, constant(rest), series, log_series)


@jax.jit(static_argnames="small_shapes")
def beta_tails(
    shapes: tuple[Pair, Pair], odds: tuple[Pair, Pair], logit: Array, small_shapes: bool = True
) -> Tails:
    """The tails of the beta distribution at the x whose odds x/(1 − x) are odds[0]/odds[1].

    The `odds` have no derivative and one may have underflowed; their logarithm `logit` carries the
    derivative. Without `small_shapes`, both shapes must be at least 1.
    """
    fixed_a, fixed_b, own, other = (x.stored() for x in constant((*shapes, *odds)))
    split = coin(logit, None)
    total, size = own.plus(other).stored(), fixed_a.plus(fixed_b)
    shares = own.over(total).stored(), other.over(total).stored()
    wins, losses = (size.times(share).stored() for share in shares)
    a, b = (shape.high for shape in shapes)
    n = a + b
    log_x, log_y = split.success.log, split.failure.log
    first, up = _deviance(fixed_a, wins, jnp.log(n) + log_x - jnp.log(a))
    second, down = _deviance(fixed_b, losses, jnp.log(n) + log_y - jnp.log(b))
    x, y = (
        refined(split.success.value, shares[0].high),
        refined(split.failure.value, shares[1].high),
    )
    excess = jnp.where(a < b, fixed_a.minus(wins).high, losses.minus(fixed_b).high)
    excess = refined(a * y - b * x, excess)
    deviance = first.plus(second)
    log_mass = with_slopes(-(first.high + second.high), (a, up), (b, down), (logit, excess))
    spread = jnp.sqrt(jnp.where(a < b, a, b) * divide(jnp.where(a < b, b, a), n))
    errors = stirling_error(n) - stirling_error(a) - stirling_error(b)

    starts = (a < 1) & (logit <= 0) & (b * x < 1) & small_shapes
    ends = (b < 1) & (logit > 0) & (a * y < 1) & small_shapes
    series, lower = starts | ends, starts | (~ends & (excess > 0))
    # From here on the tail is a lower one, of the mirrored distribution if need be.
    pairs = (a, b), (x, y), (log_x, log_y), (excess, -excess)
    (a, b), (x, y), (log_x, log_y), (rate, _) = (
        (jnp.where(lower, one, two), jnp.where(lower, two, one)) for one, two in pairs
    )

    def exponent(u: Array, rate: Array, n: Array, x: Array, y: Array) -> Array:
        w = y * exp_excess(x * u) + x * exp_excess(-y * u)
        whole = rounded_here(1 + w)  # Its log, plus its rounding error, is a cheaper log1p.
        return rate * u + n * (jnp.log(whole) + constant((w - (whole - 1)) / whole))

    integral = _integral(exponent, jnp.where(series, 1, rate), n * x * y, n, x, y)
    log_series = None
    if small_shapes:
        a, b, near = jnp.where(series, a, 0.5), jnp.where(series, b, 1), jnp.where(series, x, 0)
        factor = a * _series(a, near, b * near)
        log_scaled = log_x + jnp.log1p(n)  # For a large b its terms cancel.
        log_scaled = refined(log_scaled, jnp.where(x > 1e-30, jnp.log((1 + n) * x), log_scaled))
        log_series = a * log_scaled + _rising_remainder(b + 1, a) - jnp.log1p(divide(a, b))
        log_series += jnp.log1p(factor) - _log_factorial(a)
        by_series = divide(1 + factor, a) * exp(-b * jnp.where(series, log_y, 0))
        integral = jnp.where(series, by_series, integral)
    rest = jnp.log(integral * spread) + errors
    return _tails(lower, log_mass, deviance, rest, series, log_series)


def _tails(
    lower: Array,
    leading: Array,
    deviance: Pair,
    rest: Array,
    series: Array,
    by_series: Array | None,
) -> Tails:
    """Both tails, given that one is exp(−deviance + rest)/√(2π). `leading` is −deviance."""
    rest -= HALF_LOG_2PI
    # The other tail's logarithm is about −mass, so the exponent must not be rounded.
    mass = rounded_here(exp(-deviance.high)) * exp(rest - deviance.low)
    log_mass = leading + rest
    mass = jnp.where(deviance.high < 1e3, mass, 0 * rest)
    if by_series is not None:
        log_mass = jnp.where(series, by_series, log_mass)
    return Tails.from_one(lower, log_mass, mass)


def _deviance(k: Pair, mean: Pair, log_ratio: Array) -> tuple[Pair, Array]:
    """k·log(k/mean) − k + mean in two floats, and `log_ratio`, log(mean/k), made accurate."""
    k, mean = constant((k, mean))
    ratio = mean.over(k).stored()
    log = ratio.log().stored()
    exact = k.times(ratio.minus(as_pair(jnp.ones_like(ratio.high))).minus(log))
    usable = (ratio.high > 0) & jnp.isfinite(exact.high)
    plain = as_pair(mean.high - k.high - k.high * constant(log_ratio))
    accurate = jnp.where(usable, log.high + log.low, constant(log_ratio))
    return exact.where(usable, plain).stored(), refined(log_ratio, accurate)


def _integral(exponent: Callable[..., Array], rate: Array, curvature: Array, *rest: Array) -> Array:
    """∫ exp(−exponent(u, rate, *rest)) du over u > 0.

    The exponent starts as rate·u + curvature·u²/2.
    """
    depth, fixed = _DEPTH[rate.dtype.name], constant((rate, *rest))

    def improve(end: Array, _: None) -> tuple[Array, None]:
        """A Newton step on log(exponent) = log(depth), in the variable log(end)."""
        value, growth = jax.jvp(lambda u: exponent(u, *fixed), (end,), (end,))
        return end * exp(jnp.log(depth / value) * (value / growth)), None

    half = 0.5 * fixed[0]
    end = depth / (half + jnp.hypot(half, jnp.sqrt(0.5 * depth) * jnp.sqrt(constant(curvature))))
    end = lax.scan(improve, end, length=2)[0]

    def add(total: Array, node: tuple[Array, Array]) -> Array:
        return total + node[1] * exp(-exponent(node[0] * end, rate, *rest))

    rule = tuple(x.astype(end.dtype) for x in gauss_rule(_NODES[end.dtype.name]))
    return end * _loop(add, jnp.zeros_like(end), rule)


def _series(a: Array, x: Array, bx: Array) -> Array:
    """Σ (1 − b)(2 − b)…(n − b)·xⁿ / (n!·(a + n)) over n ≥ 1. The gamma's is the limit of x = 0."""

    def add(state: tuple[Array, Array], n: Array) -> tuple[Array, Array]:
        term = state[0] * (x - bx * (1 / n))
        return term, state[1] + term / (a + n)

    steps = np.arange(1, _TERMS[x.dtype.name] + 1, dtype=x.dtype)
    return _loop(add, (jnp.ones_like(bx), jnp.zeros_like(bx)), steps, unroll=4)[1]


def _loop(step: Callable[[Any, Any], Any], start: Any, inputs: Any, unroll: int = 1) -> Any:
    """A fold whose gradient recomputes each step, and so stores few arrays.

    The step should not use `with_slopes`, which JAX 0.10 keeps in a loop only to second order.
    """
    step = jax.checkpoint(step, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    return lax.scan(lambda *x: (step(*x), None), start, inputs, unroll=unroll)[0]


def _log_factorial(a: Array) -> Array:
    """log Γ(1 + a) for a ≤ 1, with an error that is small relative to `a`."""
    return _rising_remainder(jnp.ones_like(a), a) + a * jnp.log1p(a)


@jax.jit
def _rising_remainder(c: Array, a: Array) -> Array:
    """log Γ(c + a) − log Γ(c) − a·log(c + a) for a ≤ 1 ≤ c. The error is small relative to `a`."""

    def add(total: Array, node: tuple[Array, Array]) -> Array:
        return total + node[1] * stirling_error(c + node[0] * a, 1)

    rule = tuple(x.astype(a.dtype) for x in gauss_rule(12 if a.dtype == jnp.float64 else 4))
    errors = _loop(add, jnp.zeros_like(c + a), rule)
    return (c - 0.5) * jnp.log1p(divide(a, c)) - a + a * errors
