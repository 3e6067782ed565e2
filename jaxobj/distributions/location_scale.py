"""The parameters and formulas that the families with a scale share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_float, is_float
from jaxobj._core.checks import is_concrete, value_or_log
from jaxobj._core.derivatives import constant, reciprocal, with_slopes
from jaxobj._core.types import ArrayLike
from jaxobj._special.deviance import Magnitude, exact_value, given_magnitude
from jaxobj._special.exact import (
    Pair,
    as_pair,
    difference,
    lost_to_rounding,
    quotient,
    rounded_here,
)
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid


class Scaled(Distribution):
    """A density with a scale, given as itself or as its logarithm."""

    discrete = False

    def __init__(self, scale: ArrayLike | None, log_scale: ArrayLike | None) -> None:
        value, log = value_or_log(type(self).__name__, "scale", scale, log_scale)
        self._store(scale=value, log_scale=log)

    @property
    def scale(self) -> Array:
        """The scale."""
        return self._read("scale", lambda q: q._scale.value)

    @property
    def log_scale(self) -> Array:
        """The logarithm of the scale."""
        return self._read("log_scale", lambda q: q._scale.log)

    @property
    def _scale(self) -> Magnitude:
        scale, log_scale = self._given("scale"), self._given("log_scale")
        if all(x is None or x.size == 1 for x in (scale, log_scale)):
            # XLA would turn (x / constant)² into x² times a constant, and either may overflow.
            scale, log_scale = lax.optimization_barrier((scale, log_scale))
        return given_magnitude(scale, log_scale)


class Tails(Distribution):
    """A scalar family with a distribution function."""

    def log_cdf(self, x: ArrayLike) -> Array:
        """log P(X ≤ x). It keeps its digits in both tails, and at −inf or NaN has zero gradient."""
        return self._at(x, "_log_cdf")

    def log_survival(self, x: ArrayLike) -> Array:
        """log P(X > x), with the care of `log_cdf`."""
        return self._at(x, "_log_survival")


class LocationScale(Scaled):
    """A family of the form loc + scale·noise."""

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike | None = None, *, log_scale: ArrayLike | None = None
    ) -> None:
        super().__init__(scale, log_scale)
        self.loc = as_loc(loc, lambda: self.scale.min(initial=jnp.inf))

    @property
    def mean(self) -> Array:
        """The mean."""
        return self.mode

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return unless_invalid(self.loc, self._scale.log)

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
        scale = self._scale
        # XLA stores a quotient that has two uses, but repeats a product in place.
        inverse = reciprocal(scale.value)
        # A fill value such as 3e38 may overflow, and must then have zero gradient as inf does.
        inside &= ~jnp.isinf(residual * inverse)
        residual = jnp.where(inside, residual, 0)
        # Both uses of the scale go through one array, so that its gradient is one sum.
        log_scale = jnp.where(inside, scale.log, 0)
        z = with_slopes(residual * inverse, (residual, inverse), (log_scale, -residual * inverse))
        return z, log_scale, inside

    def _standardized(self, x: Array, log_density: Callable[[Array], Array]) -> Array:
        """The log-density of `x`, given that of the noise."""
        residual, inside, missing = self._residual(x)
        z, log_scale, inside = self._in_scales(residual, inside)
        return on_support(log_density(z) - log_scale, inside, missing)

    def _tail(self, x: Array, side: int, log_cdf: Callable[[Array, Pair], Array]) -> Array:
        """The log-mass below `x` (side 1) or above it (side −1), given the noise's `log_cdf`."""
        residual, inside, missing = self._residual(x)
        z, _, inside = self._in_scales(residual, inside)
        exact = quotient(constant(self)._exact_residual(constant(x)), exact_value(self._scale))
        value = log_cdf(side * z, Pair(*(jnp.where(inside, side * part, 0) for part in exact)))
        whole = self._is_above(self._as_float(x)) == (side > 0)
        edge = jnp.where(missing, jnp.nan, jnp.where(whole, 0, -jnp.inf)).astype(value.dtype)
        return jnp.where(inside, value, unless_invalid(edge, z, self.loc))

    def _is_above(self, x: Array) -> Array:
        """For an `x` too far out to standardise, on which side it is."""
        return x > self.loc


def as_loc(given: ArrayLike, width: Callable[[], Array]) -> Array:
    """Converts a location. Integers, such as timestamps, are refused if rounding would show."""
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
