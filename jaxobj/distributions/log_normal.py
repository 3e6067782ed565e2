"""The log-normal distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined
from jaxobj._special.draws import positive
from jaxobj._special.elementary import exp, expm1, flushed
from jaxobj._special.exact import Pair, log_pair
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.distributions.base import statistic
from jaxobj.distributions.registry import (
    CROSS_ENTROPY,
    KL,
    register_cross_entropy,
    register_entropy,
    register_kl,
)
from jaxobj.distributions.warped_normal import WarpedNormal


class LogNormal(WarpedNormal):
    """A positive number whose logarithm is N(loc, scale²).

    log_prob(x) = Normal(loc, scale).log_prob(log x) − log x.

    Args:
        loc: The mean of the logarithm.
        scale: Its standard deviation.
        log_scale: The logarithm of that, in place of `scale`.

    Examples:
        >>> print(f"{LogNormal(0.0, 1.0).log_survival(1e10):.3f}")
        -269.152
    """

    @property
    def endpoints(self) -> tuple[float, float]:
        return 0.0, jnp.inf

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return exp(self.loc + 0.5 * self.checked_scale.value**2)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        square = self.checked_scale.value**2
        return -expm1(-square) * exp(2 * (self.loc + square))

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return exp(self.loc - self.checked_scale.value**2)

    def _warp(self, y: Array) -> Array:
        return positive(exp(y))

    def _log_stretch(self, y: Array) -> Array:
        return y

    def _unwarp(self, x: Array) -> tuple[Array, Pair, Array]:
        x = self._as_float(x)
        inside = (flushed(x) > 0) & (x < jnp.inf)
        x = jnp.where(inside, x, 1)
        exact = log_pair(constant(x))
        return refined(jnp.log(x), exact.high), exact, inside


@register_entropy(LogNormal)
def _entropy(p: LogNormal) -> Array:
    return p.loc + p.checked_scale.log + (0.5 + HALF_LOG_2PI)


@register_cross_entropy(LogNormal, LogNormal)
def _cross_entropy(p: LogNormal, q: LogNormal) -> Array | None:
    of_logs = CROSS_ENTROPY(p._normal, q._normal)
    return None if of_logs is None else of_logs + p.loc


@register_kl(LogNormal, LogNormal)
def _kl_divergence(p: LogNormal, q: LogNormal) -> Array | None:
    return KL(p._normal, q._normal)
