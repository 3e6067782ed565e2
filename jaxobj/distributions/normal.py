"""The Gaussian distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import Shape
from jaxobj._special.deviance import Magnitude, divide_by, exp_excess, log_ratio, ratio
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj._special.tails import Level, Tails, mills_ratio, normal_log_cdf, normal_quantile
from jaxobj.distributions.base import direct_unless_close, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Normal(LocationScale):
    """The Gaussian distribution, N(loc, scale²). Its NLL is the squared error.

    log_prob(x) = −½·((x − loc)/scale)² − log(scale) − ½·log(2π)

    Args:
        loc: The mean.
        scale: The standard deviation.
        log_scale: Its logarithm, in place of `scale`. Use this form to learn the scale.

    Examples:
        >>> print(f"{Normal(0.0, 2.0).log_prob(1.0):.4f}")
        -1.7371
    """

    cheap_density = True

    def noise_log_density(self, z: Array) -> Array:
        return -0.5 * z * z - HALF_LOG_2PI

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        return Tails(normal_log_cdf(z, lost), normal_log_cdf(-z, -lost))

    def noise_quantile(self, level: Level) -> Array:
        return normal_quantile(level)

    def noise(self, key: Array, shape: Shape) -> Array:
        return jax.random.normal(key, shape, self.loc.dtype)

    def log_density_within(self, x: Array, lower: Array, upper: Array, plain: Array) -> Array:
        scale, right = self.checked_scale, lower > self.loc
        nearest, side = jnp.where(right, lower, upper), jnp.where(right, 1, -1).astype(x.dtype)
        far = (side * (nearest - self.loc) > 3 * scale.value) & jnp.isfinite(plain)
        far &= (lower <= x) & (x <= upper) & (lower < upper)
        bounded = far & jnp.isfinite(upper - lower)
        # In units of the scale: the distance to the nearest bound, and those from there onwards.
        depth = divide_by(jnp.where(far, side * (nearest - self.loc), scale.value), scale)
        step = divide_by(jnp.where(far, side * (x - nearest), 0), scale)
        width = divide_by(jnp.where(bounded, upper - lower, scale.value), scale)
        # The drop in log_survival across the interval, which is the integral of the hazard.
        fall = width * (depth + width / 2) - jnp.log(
            mills_ratio(depth + width) / mills_ratio(depth)
        )
        nodes = (depth + width * (0.5 + offset / 12**0.5) for offset in (-1, 1))
        short = width * sum(0.5 / mills_ratio(node) for node in nodes)
        fall = jnp.where(width < 50 * float(jnp.finfo(x.dtype).eps) ** 0.35, short, fall)
        kept = Tails.from_one(far, -jnp.where(bounded, fall, jnp.inf)).above
        value = -step * (depth + step / 2) - jnp.log(mills_ratio(depth)) - kept - scale.log
        return jnp.where(far, value, plain)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return unless_invalid(self.checked_scale.value**2, self.loc)


@register_entropy(Normal)
def _entropy(p: Normal) -> Array:
    return p.checked_scale.log + (0.5 + HALF_LOG_2PI) + jnp.zeros_like(p.loc)


@register_cross_entropy(Normal, Normal)
def _cross_entropy(p: Normal, q: Normal) -> Array:
    spread = ratio(p.checked_scale, q.checked_scale)
    return direct_unless_close(
        0.5 * spread * spread - q.log_density(p.loc), _entropy(p), _kl_divergence(p, q)
    )


@register_kl(Normal, Normal)
def _kl_divergence(p: Normal, q: Normal) -> Array:
    z = divide_by(p.loc - q.loc, q.checked_scale)
    return 0.5 * z * z + scale_divergence(p.checked_scale, q.checked_scale)


def scale_divergence(p: Magnitude, q: Magnitude) -> Array:
    """The KL between Gaussians of one mean and these scales."""
    spread = ratio(p, q)
    return 0.5 * exp_excess(2 * log_ratio(p, q), spread * spread)
