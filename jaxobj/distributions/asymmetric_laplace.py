"""The asymmetric Laplace distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import Range
from jaxobj._core.derivatives import divide
from jaxobj._core.types import ArrayLike
from jaxobj._special.deviance import deviance, exp_excess, log_ratio, magnitude
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import Kink, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_entropy, register_kl

_LEVEL = Range("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))


class AsymmetricLaplace(LocationScale):
    """The likelihood of quantile regression: its NLL is the pinball loss.

    With z = (x − loc)/scale, the density is
    level·(1 − level)/scale · exp(−max(level·z, (level − 1)·z)).
    At the kink, x = loc, the gradient is the mean of those on its two sides.

    Args:
        loc: The quantile at `level`, which is also the mode.
        scale: The mean pinball loss of a draw.
        log_scale: Its logarithm, in place of `scale`.
        level: The probability below `loc`. At 0.5 this is `Laplace(loc, 2 * scale)`.

    Examples:
        >>> q = AsymmetricLaplace(3.0, 1.0, level=0.9)
        >>> print(q.quantile(0.9), f"{q.log_prob(3.0) - q.log_prob(5.0):.1f}")
        3.0 1.8
    """

    cheap_density = True

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        log_scale: ArrayLike | None = None,
        level: ArrayLike,
    ) -> None:
        self.level = _LEVEL.parameter(level, "level")
        super().__init__(loc, scale, log_scale=log_scale)

    @property
    def kink(self) -> Kink:
        q = self.aligned()
        level, scale = _LEVEL.or_nan(q.level), q.checked_scale.value
        return Kink(q.loc, divide(1 - level, scale), divide(level, scale))

    def noise_log_density(self, z: Array) -> Array:
        level = _LEVEL.or_nan(self.level)
        rate = level - jnp.where(z > 0, 0, jnp.where(z < 0, 1, 0.5)).astype(z.dtype)
        return jnp.log(level * (1 - level)) - rate * z

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        level, lower = _LEVEL.or_nan(self.level), z < 0
        rate, side = jnp.where(lower, 1 - level, -level), jnp.where(lower, level, 1 - level)
        log_side = jnp.where(lower, jnp.log(level), jnp.log1p(-level))
        mass = side * exp(rate * z) * (1 + rate * lost)
        return Tails.from_one(lower, log_side + rate * z, mass)

    def noise_quantile(self, level: Level) -> Array:
        own = _LEVEL.or_nan(self.level)
        wanted, at_loc = level.tails(), Level.of(own).tails()
        left, right = wanted.below - at_loc.below, at_loc.above - wanted.above
        return jnp.where(left < 0, divide(left, 1 - own), divide(right, own))

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        level = _LEVEL.or_nan(self.level)
        return self.loc + self.checked_scale.value * divide(1 - 2 * level, level * (1 - level))

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        level, scale = _LEVEL.or_nan(self.level), self.checked_scale.value
        return unless_invalid(divide(scale, level) ** 2 + divide(scale, 1 - level) ** 2, self.loc)


@register_entropy(AsymmetricLaplace)
def _entropy(p: AsymmetricLaplace) -> Array:
    return 1 + p.checked_scale.log - p.noise_log_density(jnp.zeros_like(p.loc))


@register_kl(AsymmetricLaplace, AsymmetricLaplace)
def _kl_divergence(p: AsymmetricLaplace, q: AsymmetricLaplace) -> Array:
    a, b = _LEVEL.or_nan(p.level), _LEVEL.or_nan(q.level)
    own, other = p.checked_scale, q.checked_scale
    left, right = (
        log_ratio(magnitude(b), magnitude(a)),
        log_ratio(magnitude(1 - b), magnitude(1 - a), a - b),
    )
    stretch = log_ratio(own, other)
    # With equal locations: the KL of the side that a draw is on, and of each side's exponential.
    value = deviance(a, b, left) + deviance(1 - a, 1 - b, right)
    value += a * exp_excess(stretch + right) + (1 - a) * exp_excess(stretch + left)
    # The shift, mirrored so that q lies to the right of p.
    mirrored = q.loc < p.loc
    shift = jnp.where(mirrored, p.loc - q.loc, q.loc - p.loc)
    rate, beyond = jnp.where(mirrored, 1 - a, a), jnp.where(mirrored, a, 1 - a)
    tail_scale = divide(own.value, rate)
    t = divide(shift, tail_scale)
    near = shift * jnp.where(mirrored, b - a, a - b) + beyond * tail_scale * exp_excess(-t)
    far = shift * jnp.where(mirrored, b, 1 - b) + beyond * tail_scale * expm1(-t)
    return value + divide(jnp.where(t < 1, near, far), other.value)
