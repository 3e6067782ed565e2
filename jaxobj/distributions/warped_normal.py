"""The base class for increasing functions of a normal variable."""

import abc

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined
from jaxobj._core.types import Shape
from jaxobj._special.exact import Pair, as_pair, rounded_here, stored
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import on_support
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.normal import Normal


class WarpedNormal(LocationScale):
    """The distribution of warp(y), for y from N(loc, scale²)."""

    @abc.abstractmethod
    def _warp(self, y: Array) -> Array:
        """warp(y), kept inside the support where it would round to an end."""

    @abc.abstractmethod
    def _log_stretch(self, y: Array) -> Array:
        """The logarithm of the warp's derivative."""

    @abc.abstractmethod
    def _unwarp(self, x: Array) -> tuple[Array, Pair, Array]:
        """The y with warp(y) = x, the same y as a `Pair`, and whether `x` is in the support."""

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        return self._normal.noise_tails(z, lost)

    def log_density(self, x: Array) -> Array:
        residual, inside, missing = self._residual(x)
        z, log_scale, inside = self._in_scales(residual, inside)
        y = jnp.where(inside, refined(self._unwarp(x)[0], residual + self.loc), 0)
        value = -0.5 * z * z - HALF_LOG_2PI - log_scale - self._log_stretch(y)
        return on_support(value, inside, missing)

    def inverse_cdf(self, level: Level) -> Array:
        return self._warp(self._normal.inverse_cdf(level))

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        y, origin, offset = self._normal.exact_draw(key, shape)
        return self._warp(y), origin, offset

    def exact_log_density(self, *draw: Array) -> Array:
        _, origin, offset = draw
        return self._normal.exact_log_density(*draw) - self._log_stretch(origin + offset)

    @property
    def _normal(self) -> Normal:
        return Normal(self.loc, self.given("scale"), log_scale=self.given("log_scale"))

    def _residual(self, x: Array) -> tuple[Array, Array, Array]:
        y, exact, inside = self._unwarp(x)
        residual = jnp.where(inside, rounded_here(y - self.loc) + exact.low, 0)
        return stored(residual), inside, jnp.isnan(x)

    def _exact_residual(self, x: Array) -> Pair:
        return self._unwarp(x)[1].minus(as_pair(self.loc))

    def _is_above(self, x: Array) -> Array:
        return (x > self._warp(constant(self.loc))) | (x >= self.endpoints[1])
