"""The parameters and formulas that the families with a scale share."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_float, is_float
from jaxobj._core.checks import is_concrete, value_or_log
from jaxobj._core.derivatives import constant, reciprocal, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import Magnitude, exact_value, given_magnitude
from jaxobj._special.exact import (
    Pair,
    as_pair,
    difference,
    lost_to_rounding,
    rounded_here,
)
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid
from jaxobj.distributions.quantiles import solve_quantile


class Scaled(Distribution):
    """A density with a scale, given as itself or as its logarithm."""

    discrete = False

    def __init__(self, scale: ArrayLike | None, log_scale: ArrayLike | None) -> None:
        value, log = value_or_log(type(self).__name__, "scale", scale, log_scale)
        self.store(scale=value, log_scale=log)

    @property
    def scale(self) -> Array:
        """The scale."""
        return self.read("scale", lambda q: q.checked_scale.value)

    @property
    def log_scale(self) -> Array:
        """The logarithm of the scale."""
        return self.read("log_scale", lambda q: q.checked_scale.log)

    @property
    def checked_scale(self) -> Magnitude:
        """The scale and its logarithm, for formulas. Both are NaN for an invalid scale."""
        scale, log_scale = self.given("scale"), self.given("log_scale")
        if all(x is None or x.size == 1 for x in (scale, log_scale)):
            # XLA would turn (x / constant)² into x² times a constant, and either may overflow.
            scale, log_scale = lax.optimization_barrier((scale, log_scale))
        return given_magnitude(scale, log_scale)


class LocationScale(Scaled):
    """A family of the form loc + scale·noise, where the noise has a fixed distribution.

    log_prob(x) = noise_log_density((x − loc)/scale) − log(scale)

    A subclass describes the noise, by the methods whose names start with `noise`. This class
    standardises the observations accurately, and handles NaN and infinite ones.

    Args:
        loc: The location. It broadcasts with the scale, to the batch shape.
        scale: The scale, which is positive.
        log_scale: Its logarithm, in place of `scale`.
    """

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike | None = None, *, log_scale: ArrayLike | None = None
    ) -> None:
        super().__init__(scale, log_scale)
        self.loc = as_loc(loc, lambda: self.scale.min(initial=jnp.inf))

    def noise_log_density(self, z: Array) -> Array:
        """The log-density of the noise.

        Args:
            z: Standardised observations, which are finite.

        Returns:
            An array of the shape of `z`.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a noise_log_density(self, z).")

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        """The log-probabilities that the noise is at most, and above, z + lost.

        Args:
            z: Standardised observations, which are finite.
            lost: The rounding error of `z`, of the same shape. It matters far out in a tail.

        Returns:
            The `Tails`: two arrays of the shape of `z`.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a noise_tails(self, z, lost).")

    def noise_quantile(self, level: Level) -> Array:
        """The quantile function of the noise. The default inverts `noise_tails` numerically.

        Returns:
            An array of the level's shape.
        """
        zero = jnp.zeros((1,) * self.loc.ndim, self.loc.dtype)
        standard = self._replace({"loc": zero, "scale": zero + 1, "log_scale": None})
        return solve_quantile(standard, level)

    def noise(self, key: Array, shape: Shape) -> Array:
        """Draws of the noise. The default takes its quantiles at uniform random levels.

        Returns:
            An array of this `shape`.
        """
        return self.noise_quantile(Level.random(key, shape, self.loc.dtype))

    def standardized_change(self, change: Self) -> tuple[Array, Array]:
        """Expresses a small change of the parameters in units of the scale.

        Returns:
            The change of `loc` divided by the scale, and the change of log(scale).
        """
        scale, in_log = self.checked_scale.value, change.given("log_scale")
        return change.loc / scale, change.given("scale") / scale if in_log is None else in_log

    def log_density(self, x: Array) -> Array:
        residual, inside, missing = self._residual(x)
        z, log_scale, inside = self._in_scales(residual, inside)
        return on_support(self.noise_log_density(z) - log_scale, inside, missing)

    def log_tails(self, x: Array) -> Tails:
        residual, inside, _ = self._residual(x)
        z, _, inside = self._in_scales(residual, inside)
        high, low = (
            constant(self)._exact_residual(constant(x)).over(exact_value(self.checked_scale))
        )
        exact = inside & jnp.isfinite(low)
        tails = self.noise_tails(refined(z, jnp.where(exact, high, z)), jnp.where(exact, low, 0))
        x = self._as_float(x)
        tails = Tails(*(unless_invalid(tail, self.loc) for tail in tails))
        return tails.at_ends(x, ~inside & ~self._is_above(x), ~inside & self._is_above(x))

    def inverse_cdf(self, level: Level) -> Array:
        return self.loc + self.checked_scale.value * self.noise_quantile(level)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        offset = self.checked_scale.value * self.noise(key, shape)
        return self.loc + offset, self.loc + jnp.zeros_like(offset), offset

    def exact_log_density(self, *draw: Array) -> Array:
        _, origin, offset = draw
        return self._replace({"loc": rounded_here(self.loc - origin)}).log_density(offset)

    @property
    def has_tails(self) -> bool:
        return type(self).noise_tails is not LocationScale.noise_tails

    @property
    def mean(self) -> Array:
        """The mean."""
        return self.mode

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return unless_invalid(self.loc, self.log_density(self.loc))

    def _residual(self, x: Array) -> tuple[Array, Array, Array]:
        """x − loc, with 0 for an `x` that is not finite, and `on_support`'s two masks."""
        high, low = as_pair(x, self.loc.dtype)
        inside = jnp.isfinite(high)
        residual = high - self.loc if is_float(x) else rounded_here(high - self.loc) + low
        return jnp.where(inside, residual, 0), inside, jnp.isnan(high)

    def _exact_residual(self, x: Array) -> Pair:
        given = as_pair(x, self.loc.dtype)
        high, low = difference(given.high, self.loc)
        return Pair(high, low + given.low)

    def _in_scales(self, residual: Array, inside: Array) -> tuple[Array, Array, Array]:
        """residual/scale and log scale, both 0 outside the support, and the mask of that."""
        # No barrier hides a constant scale here: a CPU does not vectorise a loop of odd length that
        # has to load a scalar. `rounded_here` keeps XLA from moving the constant out of z².
        scale = given_magnitude(self.given("scale"), self.given("log_scale"))
        # XLA stores a quotient that has two uses, but repeats a product in place.
        inverse = reciprocal(scale.value)
        # A fill value such as 3e38 may overflow, and must then have zero gradient as inf does.
        inside &= ~jnp.isinf(residual * inverse)
        residual = jnp.where(inside, residual, 0)
        # Both uses of the scale go through one array, so that its gradient is one sum.
        log_scale = jnp.where(inside, scale.log, 0)
        z = refined(residual * inverse, rounded_here(residual * inverse))
        return with_slopes(z, (residual, inverse), (log_scale, -z)), log_scale, inside

    def _is_above(self, x: Array) -> Array:
        """For an `x` too far out to standardise, on which side it is."""
        return x > self.loc


def as_loc(given: ArrayLike, width: Callable[[], Array]) -> Array:
    """Converts a location. Integers, such as timestamps, are refused if rounding would matter."""
    loc = as_float(given, "loc")
    whole = not all(map(is_float, jax.tree.leaves(given)))
    if not whole or (lost := lost_to_rounding(given, loc, "loc")) is None:
        return loc
    shows = jnp.abs(lost) > 1e-6 * width()
    if is_concrete(shows) and shows.any():
        raise ValueError(
            "loc holds integers that float32 would round by more than a millionth of the scale. "
            'Subtract an origin, or turn on x64 with jax.config.update("jax_enable_x64", True).'
        )
    return jnp.where(shows, jnp.nan, loc)
