"""The logistic distribution."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import divide, with_slopes
from jaxobj._special.elementary import softplus
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import on_support, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_entropy


class Logistic(LocationScale):
    """The logistic distribution, whose NLL is the log-cosh loss.

    With z = (x − loc)/scale, the density is 1 / (4·scale·cosh²(z/2)), and P(X ≤ x) = sigmoid(z).

    Args:
        loc: The mean.
        scale: The width. The standard deviation is scale·π/√3.
        log_scale: Its logarithm, in place of `scale`.

    Examples:
        >>> print(f"{Logistic(0.0, 1.0).log_prob(2.0):.4f}")
        -2.2539
    """

    def noise_log_density(self, z: Array) -> Array:
        minus_abs = jnp.where(z < 0, z, -z)
        return with_slopes(minus_abs - 2 * softplus(minus_abs), (z, -jnp.tanh(z / 2)))

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        return Tails(-softplus(-z), -softplus(z))

    def noise_quantile(self, level: Level) -> Array:
        below, above = level.tails()
        # Near the median the two logarithms cancel.
        depth = jnp.log1p((1 - 2 * level.mass) / level.mass)
        z = jnp.where(level.mass < 0.25, below - above, jnp.where(level.lower, -depth, depth))
        return with_slopes(z, (below - above, jnp.ones_like(z)))

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        # sigmoid(u) − sigmoid(l) = sigmoid(u)·sigmoid(−l)·(1 − exp(l − u)), and nothing cancels.
        ends = self.log_tails(upper).below + self.log_tails(lower).above
        first, last = lower.astype(ends.dtype), upper.astype(ends.dtype)
        width = last - first
        if lower.dtype == upper.dtype and jnp.issubdtype(lower.dtype, jnp.integer):
            # Large integers that are close differ exactly only as integers.
            close = (lower < upper) & (width < 1e6)
            width = jnp.where(close, (upper - lower).astype(ends.dtype), width)
        bounded = (width > 0) & (width < jnp.inf)
        gap = jnp.where(
            bounded, divide(jnp.where(bounded, width, 1), self.checked_scale.value), jnp.inf
        )
        value = ends + Tails.from_one(True, -gap).above
        missing = jnp.isnan(lower) | jnp.isnan(upper)
        return on_support(jnp.where(missing, 0, value), (width > 0) & (value != -jnp.inf), missing)

    def fisher_form(self) -> Callable[[Any], Array]:
        def half_square(change: Self) -> Array:
            shift, stretch = self.aligned().standardized_change(change.aligned())
            return shift**2 / 6 + stretch**2 * ((math.pi**2 + 3) / 18)

        return half_square

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return unless_invalid(self.checked_scale.value**2 * (math.pi**2 / 3), self.loc)


@register_entropy(Logistic)
def _entropy(p: Logistic) -> Array:
    return p.checked_scale.log + 2 + jnp.zeros_like(p.loc)
