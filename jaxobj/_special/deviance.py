"""The logarithm of a ratio, and the deviance: the two pieces that every KL is made of."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE, Range
from jaxobj._core.derivatives import constant, divide, reciprocal, refined, times, with_slopes
from jaxobj._special.elementary import exp, flushed
from jaxobj._special.exact import Pair, as_pair, exp_pair, log_pair, rounded_here
from jaxobj._special.series import SERIES_RADIUS, exp_tail


class Magnitude(NamedTuple):
    """A non-negative number with its logarithm, which stays finite when the number underflows.

    Attributes:
        value: The number, an array of any shape.
        log: Its logarithm, of the same shape.
        given_as_log: Whether `log` is the exact input, and `value` was computed from it.
    """

    value: Array
    log: Array
    given_as_log: bool = False


def exact_value(x: Magnitude) -> Pair:
    """The number as a `Pair`, without the rounding error of exp if it was given as a logarithm."""
    return (
        exp_pair(constant(x.log)) if x.given_as_log else as_pair(constant(x.value), x.value.dtype)
    )


def magnitude(value: Array) -> Magnitude:
    """Pairs a number with its logarithm.

    Args:
        value: Non-negative floats, of any shape.

    Returns:
        `Magnitude(value, log(value))`. The logarithm of 0 is −inf, with zero gradient.
    """
    zero = value == 0
    return Magnitude(value, jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value))))


def given_magnitude(value: Array | None, log: Array | None, allowed: Range = POSITIVE) -> Magnitude:
    """The `Magnitude` of a parameter that was given either directly or as its logarithm.

    Args:
        value: The parameter, of any shape, or `None`.
        log: Its logarithm, or `None`. Give exactly one of the two, as `value_or_log` returns them.
        allowed: The valid range of `value`.

    Returns:
        A `Magnitude` of that shape. It is NaN where `value` is out of range.
    """
    if log is not None:
        return Magnitude(exp(log), log, given_as_log=True)
    assert value is not None
    return magnitude(allowed.or_nan(value))


def divide_by(x: Array, b: Magnitude) -> Array:
    """x / b. If b was given as a logarithm, the gradient avoids −x/b², which can overflow."""
    value = divide(x, b.value)
    if not b.given_as_log:
        return value
    return with_slopes(value, (x, reciprocal(b.value)), (b.log, -value))


def ratio(a: Magnitude, b: Magnitude) -> Array:
    """a / b, with gradients as in `divide_by` for both arguments."""
    value = divide_by(a.value, b)
    return with_slopes(value, (a.log, value), (b.log, -value)) if a.given_as_log else value


def log_ratio(a: Magnitude, b: Magnitude, gap: Array | None = None) -> Array:
    """log(a / b), accurate to a few ulps however close `a` and `b` are.

    Args:
        a: The numerator.
        b: The denominator, which broadcasts with `a`.
        gap: a − b, if you know it more accurately than subtraction would give it.

    Returns:
        An array of the broadcast shape.
    """
    by_logs = a.log - b.log
    if gap is None and a.given_as_log and b.given_as_log:
        return by_logs
    if gap is None and (a.given_as_log or b.given_as_log):
        log, plain, sign = (a, b, 1) if a.given_as_log else (b, a, -1)
        if plain.value.size == 1 != log.log.size:  # One logarithm, not many exponentials.
            high, low = log_pair(constant(plain.value))
            accurate = sign * (rounded_here(log.log - high) - low)
            usable = jnp.isfinite(plain.log) & (flushed(plain.value) != 0)
            return refined(by_logs, jnp.where(usable, accurate, by_logs))
        gap = exact_value(a).minus(exact_value(b)).high
    gap = constant(a.value - b.value if gap is None else gap)
    excess = jnp.abs(gap) / constant(jnp.minimum(a.value, b.value))
    by_gap = jnp.where(gap < 0, -1, 1).astype(gap.dtype) * jnp.log1p(excess)
    return refined(by_logs, jnp.where(jnp.isfinite(excess), by_gap, by_logs))


def deviance(p: Array, q: Array, u: Array) -> Array:
    """p·log(p/q) − p + q, accurate also when p is close to q.

    Its sum over the outcomes is a KL whose terms cannot cancel. If `p` is a count and `q` its mean,
    it is the part of the negative Poisson log-probability that depends on the mean.

    Args:
        p: Non-negative floats.
        q: Non-negative floats.
        u: log(q/p), as from `log_ratio`. The three arguments broadcast together.

    Returns:
        An array of the broadcast shape. It is never negative, and equals q where p is 0.
    """
    near = jnp.abs(u) < SERIES_RADIUS
    return jnp.where(near, p * exp_tail(jnp.where(near, u, 0)), q - p - times(p, u))


def exp_excess(u: Array, exp_u: Array | None = None) -> Array:
    """eᵘ − 1 − u, accurate also near u = 0.

    Args:
        u: Floats, of any shape.
        exp_u: eᵘ, if you already have it. Computing it here magnifies the error of a large `u`.

    Returns:
        An array with the shape of `u`. It is never negative.
    """
    near = jnp.abs(u) < SERIES_RADIUS
    far = (exp(u) if exp_u is None else exp_u) - 1 - u
    return jnp.where(near, exp_tail(jnp.where(near, u, 0)), far)
