"""The log-normal distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined
from jaxobj._core.types import Shape
from jaxobj._special.draws import positive
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.exact import Pair, difference, log_pair, rounded_here, stored
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj._special.tails import normal_log_cdf
from jaxobj.distributions.base import on_support, statistic
from jaxobj.distributions.location_scale import LocationScale, Tails
from jaxobj.distributions.normal import Normal
from jaxobj.distributions.registry import (
    CROSS_ENTROPY,
    KL,
    register_cross_entropy,
    register_entropy,
    register_kl,
)


class LogNormal(LocationScale, Tails):
    """A positive number whose logarithm is N(loc, scale²).

    Args:
        loc: The mean of the logarithm.
        scale: Its standard deviation.
        log_scale: The logarithm of that, in place of `scale`.

    Examples:
        >>> print(f"{LogNormal(0.0, 1.0).log_survival(1e10):.3f}")
        -269.152
    """

    def log_density(self, x: Array) -> Array:
        residual, inside, missing = self._residual(x)
        z, log_scale, inside = self._in_scales(residual, inside)
        log_x = jnp.where(inside, refined(self._log(x)[0], residual + self.loc), 0)
        return on_support(-0.5 * z * z - HALF_LOG_2PI - log_scale - log_x, inside, missing)

    def draw(self, key: Array, shape: Shape) -> Array:
        return positive(exp(self._normal.draw(key, shape)))

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return exp(self.loc + 0.5 * self._scale.value**2)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        square = self._scale.value**2
        return -expm1(-square) * exp(2 * (self.loc + square))

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return exp(self.loc - self._scale.value**2)

    @property
    def _normal(self) -> Normal:
        return Normal(self.loc, self._given("scale"), log_scale=self._given("log_scale"))

    def _log(self, x: Array) -> tuple[Array, Pair, Array]:
        """log x, the same with the digits that a small scale needs, and the support's mask."""
        x = self._as_float(x)
        inside = (x > 0) & (x < jnp.inf)
        x = jnp.where(inside, x, 1)
        exact = log_pair(constant(x))
        return refined(jnp.log(x), exact.high), exact, inside

    def _residual(self, x: Array) -> tuple[Array, Array, Array]:
        log_x, exact, inside = self._log(x)
        residual = jnp.where(inside, rounded_here(log_x - self.loc) + exact.low, 0)
        return stored(residual), inside, jnp.isnan(x)

    def _exact_residual(self, x: Array) -> Pair:
        exact = self._log(x)[1]
        high, low = difference(exact.high, self.loc)
        return difference(high, -low - exact.low)

    def _is_above(self, x: Array) -> Array:
        return x > exp(self.loc)

    def _log_cdf(self, x: Array) -> Array:
        return self._tail(x, 1, normal_log_cdf)

    def _log_survival(self, x: Array) -> Array:
        return self._tail(x, -1, normal_log_cdf)


@register_entropy(LogNormal)
def _entropy(p: LogNormal) -> Array:
    return p.loc + p._scale.log + (0.5 + HALF_LOG_2PI)


@register_cross_entropy(LogNormal, LogNormal)
def _cross_entropy(p: LogNormal, q: LogNormal) -> Array | None:
    of_logs = CROSS_ENTROPY(p._normal, q._normal)
    return None if of_logs is None else of_logs + p.loc


@register_kl(LogNormal, LogNormal)
def _kl_divergence(p: LogNormal, q: LogNormal) -> Array | None:
    return KL(p._normal, q._normal)
