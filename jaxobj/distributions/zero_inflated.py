"""Counts with extra zeros."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, divide, reciprocal, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.elementary import exp
from jaxobj._special.exact import stored
from jaxobj._special.series import exp_minus_one, log1p_of_fraction
from jaxobj.distributions.base import (
    Distribution,
    as_distribution,
    independent_draws,
    statistic,
    unless_invalid,
)
from jaxobj.distributions.bernoulli import Bernoulli, Trials
from jaxobj.distributions.mixture import LARGEST_EXPONENT


class ZeroInflated(Trials):
    """A count that is 0 with some probability, and otherwise a draw from `q`.

    Args:
        q: A count family.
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
        if q.discrete is False or q.event_shape:
            raise TypeError(
                f"ZeroInflated needs a family of single counts, but got {type(q).__name__}. For "
                "zeros among continuous values, add a Bernoulli log-probability of y == 0 to that "
                "of the other values."
            )
        super().__init__(logits=logits, probs=probs)

    def log_density(self, x: Array) -> Array:
        extra, own, zero = self._coin, stored(self.q.log_density(x)), x == 0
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
            slope = jnp.where(gap > 0, smaller, larger) * others
            slope = jnp.where(zero, slope, -extra.success.value)
        else:
            # Without logarithms, so that the derivatives hold at a share of exactly 0 or 1.
            p, shift = extra.parameter, constant(jnp.where(extra.parameter == 0, at_zero, 0))
            shift = jnp.where(shift == -jnp.inf, 0, shift)
            spike = exp(jnp.minimum(-shift, LARGEST_EXPONENT))
            mass = (1 - p) * exp(at_zero - shift)
            total = jnp.where(value == -jnp.inf, 1, p * spike + mass)
            share = divide(mass, total)
            slope = divide(nonzero * spike, total)
            slope = jnp.where(zero, slope, -reciprocal(jnp.where(p == 1, 1, 1 - p)))
        live = jnp.isfinite(value) | jnp.isnan(extra.parameter)
        terms = (own, jnp.where(zero, share, 1)), (extra.parameter, slope)
        return with_slopes(value, *terms, where=live)

    def draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        gate = Bernoulli(logits=self._given("logits"), probs=self._given("probs"))
        kept = 1 - gate.draw(first, shape)
        return kept * independent_draws(self.q, second, shape).astype(kept.dtype)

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
        """The likeliest count."""
        peak = self.q.mode
        lead = self.log_density(0 * peak) - self.log_density(peak)
        return unless_invalid(jnp.where(lead >= 0, 0, peak), lead)
