"""Observations that are only known to lie past a bound."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import Shape
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import just_below, on_support
from jaxobj.distributions.bounded import Bounded


class Censored(Bounded):
    """A draw from `q`, clipped to the bounds. Each bound gets the probability of the tail past it.

    `log_prob(x)` is log P(X ≤ lower) for x ≤ lower, log P(X ≥ upper) for x ≥ upper, and
    `q.log_prob(x)` in between.

    If you know only that a value lies between two numbers (interval censoring), use
    `q.log_prob_between(lower, upper)` instead. If values beyond a bound are missing from the data
    altogether, use `Truncated`.

    The bounds broadcast with q's batch, and may be infinite. For survival times pass
    `upper=jnp.where(ended, jnp.inf, time)`. A row whose `lower` is not below its `upper` gives NaN.

    Args:
        q: A scalar distribution that has a `log_cdf`.
        lower: Values below this bound are recorded as the bound.
        upper: Values above this bound are recorded as the bound.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{Censored(Normal(30.0, 1.0), lower=0.0).log_prob(0.0):.3f}")
        -454.321
    """

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        return *(x for x in (self.lower, self.upper) if x is not None), *self.q.point_masses

    def log_density(self, x: Array) -> Array:
        return self._score(x, ())

    def exact_log_density(self, *draw: Array) -> Array:
        return self._score(draw[0], draw[1:])

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        x, *details = self.q.exact_draw(key, shape)
        return self._clip(self._as_float(x)), *details

    def inverse_cdf(self, level: Level) -> Array:
        return self._clip(self.q.inverse_cdf(level))

    def log_tails(self, x: Array) -> Tails:
        lower, upper = self._bounds()
        tails = self.q.log_tails(x).at_ends(x, x < lower, x >= upper)
        return Tails(*(jnp.where(lower < upper, tail, jnp.nan) for tail in tails))

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        first, last = self._bounds()
        ends = (
            jnp.where(x < first, -jnp.inf, jnp.where(x >= last, jnp.inf, self._as_float(x)))
            for x in (lower, upper)
        )
        return jnp.where(first < last, self.q.log_mass_between(*ends), jnp.nan)

    def _score(self, given: Array, details: tuple[Array, ...]) -> Array:
        x, (lower, upper) = self._as_float(given), self._bounds()
        below, above = x <= lower, x >= upper
        point = jnp.where(below, lower, jnp.where(above, just_below(self.q, upper), x))
        # Use one finite point for every branch, so that the unused ones have finite gradients.
        known = ~jnp.isnan(x) & (lower < upper)
        inside = known & jnp.isfinite(point)
        point = jnp.where(inside, point, 1)
        own = given if jnp.issubdtype(given.dtype, jnp.integer) else point  # Integers stay exact.
        value = self.q.exact_log_density(own, *details) if details else self.q.log_density(own)
        if self.lower is not None:
            value = jnp.where(below, self.q.log_tails(point).below, value)
        if self.upper is not None:
            value = jnp.where(above, self.q.log_tails(point).above, value)
        return on_support(value, inside, ~known)

    def _clip(self, x: Array) -> Array:
        lower, upper = self._bounds()
        return jnp.where(lower < upper, jnp.clip(x, lower, upper), jnp.nan)
