"""The parameters that the Normal, Laplace and Student-t families share."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import value_or_log
from jaxobj._core.derivatives import reciprocal, with_slopes
from jaxobj._core.types import ArrayLike
from jaxobj._special.deviance import Magnitude, given_magnitude
from jaxobj.distributions.base import Distribution, on_support


class LocationScale(Distribution):
    """A family of the form loc + scale·noise."""

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike | None = None, *, log_scale: ArrayLike | None = None
    ) -> None:
        self.loc = as_float(loc, "loc")
        self.scale, self.log_scale = value_or_log(type(self).__name__, "scale", scale, log_scale)

    @property
    def _scale(self) -> Magnitude:
        scale, log_scale = self.scale, self.log_scale
        if all(x is None or x.size == 1 for x in (scale, log_scale)):
            # XLA would turn (x / constant)² into x² times a constant, and either may overflow.
            scale, log_scale = lax.optimization_barrier((scale, log_scale))
        return given_magnitude(scale, log_scale)

    def _residual(self, x: Array) -> tuple[Array, Array, Array]:
        """x − loc, with 0 for an `x` that is not finite, and `on_support`'s two masks."""
        x = self._as_float(x)
        inside = jnp.isfinite(x)
        return jnp.where(inside, x - self.loc, 0), inside, jnp.isnan(x)

    def _standardized(self, x: Array, log_density: Callable[[Array], Array]) -> Array:
        """The log-density of `x`, given that of the noise."""
        scale = self._scale
        residual, inside, missing = self._residual(x)
        # XLA stores a quotient that has two uses, but repeats a product in place.
        inverse = reciprocal(scale.value)
        # A fill value such as 3e38 may overflow, and must then have zero gradient as inf does.
        inside &= ~jnp.isinf(residual * inverse)
        residual = jnp.where(inside, residual, 0)
        # Both uses of the scale go through one array, so that its gradient is one sum.
        log_scale = jnp.where(inside, scale.log, 0)
        z = with_slopes(residual * inverse, (residual, inverse), (log_scale, -residual * inverse))
        return on_support(log_density(z) - log_scale, inside, missing)
