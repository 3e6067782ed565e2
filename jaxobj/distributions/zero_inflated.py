"""Counts or amounts with extra zeros."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, divide, reciprocal, refuse_derivative, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.elementary import exp
from jaxobj._special.exact import stored
from jaxobj._special.mixing import LARGEST_EXPONENT, log_mix
from jaxobj._special.series import exp_minus_one, log1p_of_fraction
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import (
    Distribution,
    as_distribution,
    is_point_mass,
    statistic,
    unless_invalid,
)
from jaxobj.distributions.bernoulli import Bernoulli, Trials

_NO_DERIVATIVE = (
    "A ZeroInflated draw has no derivative in the share of zeros. Weight a draw from its q by "
    "1 - probs, or use jax.lax.stop_gradient on the share or on the draw."
)


class ZeroInflated(Trials):
    """0 with the probability π, and otherwise a draw from `q`.

    log_prob(0) = log(π + (1 − π)·P_q(0)), and elsewhere log_prob(x) = log(1 − π) + q.log_prob(x).

    P_q(0) is 0 for a continuous `q`, and for `Truncated(Poisson(...), lower=1)`. The result is then
    a hurdle model, in which π is the whole probability of a zero.

    Args:
        q: A scalar distribution, either of counts or continuous.
        logits: The log-odds of an extra zero.
        probs: The share of extra zeros, in place of `logits`.

    Examples:
        >>> from jaxobj import Poisson
        >>> print(f"{ZeroInflated(Poisson(rate=1e-9), probs=0.75).log_prob(0):.3e}")
        -2.500e-10
    """

    def __init__(
        self, q: Distribution, *, logits: ArrayLike | None = None, probs: ArrayLike | None = None
    ) -> None:
        self.q: Any = as_distribution(q, "q")
        if q.event_shape:
            raise TypeError(
                f"ZeroInflated needs a distribution of single numbers, but this {type(q).__name__} "
                f"has events of shape {q.event_shape}. Put Independent around the ZeroInflated."
            )
        super().__init__(logits=logits, probs=probs)

    @property
    def discrete(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.q.discrete is not False

    @property
    def has_tails(self) -> bool:
        return self.q.has_tails

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        return self.q.point_masses if self.discrete else (0.0, *self.q.point_masses)

    @property
    def endpoints(self) -> tuple[Array, Array]:
        (first, last), extra = self.q.endpoints, self._coin
        never, always = extra.success.log == -jnp.inf, extra.failure.log == -jnp.inf
        first, last = (jnp.where(always, 0, x) for x in (first, last))
        return jnp.where(never, first, first.clip(max=0)), jnp.where(never, last, last.clip(0))

    def log_density(self, x: Array) -> Array:
        return self._score(x, self.q.log_density(x))

    def exact_log_density(self, *draw: Array) -> Array:
        x, *details = draw
        own = self.q.exact_log_density(*details)
        if self.discrete or self.q.point_masses:
            own = jnp.where(x == 0, self.q.log_density(jnp.zeros_like(x)), own)
        return self._score(x, own)

    def log_tails(self, x: Array) -> Tails:
        below, above = self.q.log_tails(x)
        return Tails(self._mix(x >= 0, below), self._mix(x < 0, above))

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        return self._mix((lower < 0) & (upper >= 0), self.q.log_mass_between(lower, upper))

    def _mix(self, holds_zero: Array, own: Array) -> Array:
        """The log-probability of a set, given its log-probability under q and whether it has 0."""
        extra = self._coin
        each = jnp.broadcast_arrays(jnp.where(holds_zero, 0, -jnp.inf).astype(own.dtype), own)
        if extra.is_logit:
            weights = jnp.stack([extra.success.log, extra.failure.log], -1), None
        else:
            weights = None, jnp.stack([extra.success.value, extra.failure.value], -1)
        return log_mix(jnp.stack(each, -1), *weights)

    def _score(self, x: Array, own: Array) -> Array:
        extra, zero = self._coin, x == 0
        if not self.discrete:  # A density at 0 is not a probability mass.
            has_mass = is_point_mass(self.q, self._as_float(x)) | jnp.isnan(own)
            own = jnp.where(zero & ~has_mass, -jnp.inf, own)
        own = stored(own)
        at_zero = jnp.where(zero, own, 0)
        nonzero = -exp_minus_one(at_zero, exp(at_zero))  # q's mass on the other counts
        others, usual = extra.failure.value * nonzero, extra.failure.log + own

        # A zero's log-probability is log(1 − others) near 0, and a sum of two masses elsewhere.
        gap = jnp.where(zero & (usual != -jnp.inf), usual - extra.success.log, -jnp.inf)
        odds, near = exp(jnp.where(gap > 0, -gap, gap)), others < 0.5
        series = log1p_of_fraction(jnp.where(near, others / (1 - others), odds))
        summed = jnp.maximum(usual, extra.success.log) + series
        value = jnp.where(zero, jnp.where(near, -series, summed), usual)

        if extra.is_logit:
            smaller, larger = odds / (1 + odds), 1 / (1 + odds)
            share = jnp.where(gap > 0, larger, smaller)
            grad = jnp.where(gap > 0, smaller, larger) * others
            grad = jnp.where(zero, grad, -extra.success.value)
        else:
            # Without logarithms, so that the derivatives hold at a share of exactly 0 or 1.
            p, shift = extra.parameter, constant(jnp.where(extra.parameter == 0, at_zero, 0))
            shift = jnp.where(shift == -jnp.inf, 0, shift)
            spike = exp(jnp.minimum(-shift, LARGEST_EXPONENT))
            mass = (1 - p) * exp(at_zero - shift)
            total = jnp.where(value == -jnp.inf, 1, p * spike + mass)
            share = divide(mass, total)
            grad = divide(nonzero * spike, total)
            grad = jnp.where(zero, grad, -reciprocal(jnp.where(p == 1, 1, 1 - p)))
        has_gradient = jnp.isfinite(value) | jnp.isnan(extra.parameter)
        terms = (own, jnp.where(zero, share, 1)), (extra.parameter, grad)
        return with_slopes(value, *terms, where=has_gradient)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        first, second = jax.random.split(key)
        gate = Bernoulli(logits=self.given("logits"), probs=self.given("probs"))
        kept, draw = 1 - gate.draw(first, shape), self.q.exact_draw(second, shape)
        if not self.discrete:
            kept += 0 * refuse_derivative(self._coin.success.value, _NO_DERIVATIVE)
        return kept * draw[0].astype(kept.dtype), *draw

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._coin.failure.value * self.q.mean

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        extra = self._coin
        return extra.failure.value * (self.q.variance + extra.success.value * self.q.mean**2)

    @property
    @statistic
    def mode(self) -> Array:
        """The most likely value. For a continuous `q` it is 0, unless there are no extra zeros."""
        peak = self.q.mode
        if not self.discrete:
            log_share = self._coin.success.log
            return unless_invalid(jnp.where(log_share == -jnp.inf, peak, 0 * peak), log_share)
        lead = self.log_density(0 * peak) - self.log_density(peak)
        return unless_invalid(jnp.where(lead >= 0, 0, peak), lead)
