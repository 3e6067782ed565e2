"""The Gaussian distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import Shape
from jaxobj._special.deviance import Magnitude, divide_by, exp_excess, log_ratio, ratio
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj._special.tails import normal_log_cdf
from jaxobj.distributions.base import direct_unless_close, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale, Tails
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Normal(LocationScale, Tails):
    """N(loc, scale²). Its negative log-density is the squared error, ½((x − loc)/scale)² + const.

    Args:
        loc: The mean.
        scale: The standard deviation.
        log_scale: Its logarithm, in place of `scale`: the form to learn.

    Examples:
        >>> print(f"{Normal(0.0, 2.0).log_prob(1.0):.4f}")
        -1.7371
    """

    _short_formulas = ("log_density",)

    def log_density(self, x: Array) -> Array:
        return self._standardized(x, lambda z: -0.5 * z * z - HALF_LOG_2PI)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self._scale.value * jax.random.normal(key, shape, self.loc.dtype)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return unless_invalid(self._scale.value**2, self.loc)

    def _log_cdf(self, x: Array) -> Array:
        return self._tail(x, 1, normal_log_cdf)

    def _log_survival(self, x: Array) -> Array:
        return self._tail(x, -1, normal_log_cdf)


@register_entropy(Normal)
def _entropy(p: Normal) -> Array:
    return p._scale.log + (0.5 + HALF_LOG_2PI) + jnp.zeros_like(p.loc)


@register_cross_entropy(Normal, Normal)
def _cross_entropy(p: Normal, q: Normal) -> Array:
    spread = ratio(p._scale, q._scale)
    return direct_unless_close(
        0.5 * spread * spread - q.log_density(p.loc), _entropy(p), _kl_divergence(p, q)
    )


@register_kl(Normal, Normal)
def _kl_divergence(p: Normal, q: Normal) -> Array:
    z = divide_by(p.loc - q.loc, q._scale)
    return 0.5 * z * z + scale_divergence(p._scale, q._scale)


def scale_divergence(p: Magnitude, q: Magnitude) -> Array:
    """The KL between Gaussians of one mean and these scales."""
    spread = ratio(p, q)
    return 0.5 * exp_excess(2 * log_ratio(p, q), spread * spread)
