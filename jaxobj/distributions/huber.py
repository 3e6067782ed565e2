"""Huber's distribution: Gaussian in the middle, with exponential tails."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import divide, reciprocal
from jaxobj._core.types import ArrayLike
from jaxobj._special.elementary import exp, softplus
from jaxobj._special.tails import Level, Tails, mills_ratio, normal_log_cdf, normal_quantile
from jaxobj.distributions.base import statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_entropy

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


class Huber(LocationScale):
    """The normalised density whose NLL is Huber's loss of z = (x − loc)/scale.

    That loss is z²/2 for |z| ≤ delta, and delta·(|z| − delta/2) beyond. Since the density is
    normalised, `scale` and `delta` can be learned.

    Args:
        loc: The mean.
        scale: The standard deviation of the Gaussian middle.
        log_scale: Its logarithm, in place of `scale`.
        delta: Where the tails start, in units of the scale. At the default, estimates of `loc`
            from Gaussian data are 95% efficient.

    Examples:
        >>> q = Huber(0.0, 1.0, delta=1.0)
        >>> print(f"{q.log_prob(0.0) - q.log_prob(3.0):.1f}")
        2.5
    """

    cheap_density = True

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        log_scale: ArrayLike | None = None,
        delta: ArrayLike = 1.345,
    ) -> None:
        self.delta = POSITIVE.parameter(delta, "delta")
        super().__init__(loc, scale, log_scale=log_scale)

    @property
    def breakpoints(self) -> tuple[Array, ...]:
        half_width = self.checked_scale.value * self.delta
        return self.loc - half_width, self.loc + half_width

    def noise_log_density(self, z: Array) -> Array:
        delta, _, log_total = _constants(self)
        clipped = jnp.where(z < -delta, -delta, jnp.where(z > delta, delta, z))
        return -clipped * (z - clipped / 2) - (log_total + _LOG_ROOT_2PI)

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        (delta, log_extra, log_total), lower = _constants(self), z < 0
        t, lost = jnp.where(lower, -z, z), jnp.where(lower, -lost, lost)
        outer = t > delta
        gaussian = normal_log_cdf(-jnp.where(outer, delta, t), -lost)
        inner = gaussian + softplus(log_extra - gaussian) - log_total
        loss, start = delta * (t - delta / 2), -jnp.log(delta) - log_total - _LOG_ROOT_2PI
        mass = jnp.where(
            outer, exp(-loss) / exp(delta * lost.clip(-1, 1) - start).clip(1), exp(inner)
        )
        return Tails.from_one(lower, jnp.where(outer, start - loss, inner), mass, at_most_half=True)

    def noise_quantile(self, level: Level) -> Array:
        delta, log_extra, log_total = _constants(self)
        log_mass = level.log_mass + log_total  # as a multiple of the standard normal's total
        t = delta / 2 - divide(log_mass + _LOG_ROOT_2PI + jnp.log(delta), delta)
        outer = t > delta
        log_mass += jnp.log1p(-exp(jnp.where(outer, -1, log_extra - log_mass)))
        mass = level.mass - (1 - 2 * level.mass) * exp(log_extra)
        middle = Level(
            jnp.zeros_like(outer), jnp.where(outer, 0.5, mass), jnp.where(outer, -1, log_mass)
        )
        t = jnp.where(outer, t, normal_quantile(middle))
        return t * jnp.where(level.lower, -1, 1).astype(t.dtype)

    def fisher_form(self) -> Callable[[Any], Array]:
        q = self.aligned()
        delta, outer, inner_square = _moments(q)

        def half_square(change: Self) -> Array:
            change = change.aligned()
            (shift, stretch), step = q.standardized_change(change), change.delta / delta
            total = (1 - outer) * shift**2 + (1 + inner_square) * stretch**2
            return (total + outer * step * ((2 - outer) * step - 2 * (delta**2 + 1) * stretch)) / 2

        return half_square

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        delta, outer, inner_square = _moments(self)
        standard = inner_square + outer * (delta**2 + 2 + 2 * reciprocal(delta) ** 2)
        return unless_invalid(self.checked_scale.value**2 * standard, self.loc)


@register_entropy(Huber)
def _entropy(p: Huber) -> Array:
    delta, outer, inner_square = _moments(p)
    mean_loss = inner_square / 2 + outer * (delta**2 / 2 + 1)
    return mean_loss + p.checked_scale.log - p.noise_log_density(jnp.zeros_like(p.loc))


class _Constants(NamedTuple):
    """Masses under exp(−loss)/√(2π), which in the middle is the standard normal density."""

    delta: Array
    log_extra: Array  # The mass of one tail, minus that of the normal's tail.
    log_total: Array


def _constants(q: Huber) -> _Constants:
    delta = POSITIVE.or_nan(q.delta)
    # For a large delta the difference cancels, and the extra mass is e^(−delta²/2) anyway.
    extra = (reciprocal(delta) - mills_ratio(delta)).clip(1e-12)
    log_extra = jnp.log(extra) - delta**2 / 2 - _LOG_ROOT_2PI
    return _Constants(delta, log_extra, softplus(log_extra + math.log(2)))


def _moments(q: Huber) -> tuple[Array, Array, Array]:
    """delta, P(|z| > delta), and E[z²·1(|z| ≤ delta)]."""
    delta, _, log_total = _constants(q)
    outer = divide(2 * exp(-(delta**2) / 2 - log_total - _LOG_ROOT_2PI), delta)
    return delta, outer, 1 - outer * (1 + delta**2)
