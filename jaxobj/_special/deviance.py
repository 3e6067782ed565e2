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
    """A non-negative number and its logarithm, which survives when the number underflows."""

    value: Array
    log: Array
    given_as_log: bool = False


def exact_value(x: Magnitude) -> Pair:
    """The number, without the rounding of one that was given as its logarithm."""
    return (
        exp_pair(constant(x.log)) if x.given_as_log else as_pair(constant(x.value), x.value.dtype)
    )


def magnitude(value: Array) -> Magnitude:
    """Pairs a number with its logarithm. That of 0 is −inf, with zero gradient."""
    zero = value == 0
    return Magnitude(value, jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, value))))


def given_magnitude(value: Array | None, log: Array | None, allowed: Range = POSITIVE) -> Magnitude:
    """A parameter given in either form; NaN if it is out of range."""
    if log is not None:
        return Magnitude(exp(log), log, given_as_log=True)
    assert value is not None
    return magnitude(allowed.or_nan(value))


def divide_by(x: Array, b: Magnitude) -> Array:
    """x / b. The gradient in a given logarithm skips that in `b`, which can overflow on the way."""
    value = divide(x, b.value)
    if not b.given_as_log:
        return value
    return with_slopes(value, (x, reciprocal(b.value)), (b.log, -value))


def ratio(a: Magnitude, b: Magnitude) -> Array:
    """a / b, with the care of `divide_by` on both sides."""
    value = divide_by(a.value, b)
    return with_slopes(value, (a.log, value), (b.log, -value)) if a.given_as_log else value


def log_ratio(a: Magnitude, b: Magnitude, gap: Array | None = None) -> Array:
    """log(a / b), to a few units of rounding however close the two are.

    Pass `gap`, which is a − b, if it is known more precisely than `a` and `b` are.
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
    """p·log(p/q) − p + q, given u = log(q/p). It is never negative, and is q when p is 0.

    Summed over outcomes it is a KL with no terms to cancel. With a count for `p` and its mean
    for `q` it is the part of a count's log-probability that depends on the mean.
    """
    near = jnp.abs(u) < SERIES_RADIUS
    return jnp.where(near, p * exp_tail(jnp.where(near, u, 0)), q - p - times(p, u))


def exp_excess(u: Array, exp_u: Array | None = None) -> Array:
    """eᵘ − 1 − u. Pass `exp_u` if it is at hand: exp would magnify the rounding of a large u."""
    near = jnp.abs(u) < SERIES_RADIUS
    far = (exp(u) if exp_u is None else exp_u) - 1 - u
    return jnp.where(near, exp_tail(jnp.where(near, u, 0)), far)
