"""Observations that are only known to lie past a bound."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.elementary import log_add_exp
from jaxobj.distributions.base import Distribution, as_distribution, independent_draws, on_support


class Censored(Distribution):
    """A draw from `q`, clipped to the bounds. At or past a bound it scores the tail's whole mass.

    The bounds may differ by row, and be infinite. For survival times pass
    `upper=jnp.where(ended, jnp.inf, time)`. A row whose `lower` is not below its `upper` is NaN.

    Args:
        q: A scalar family with `log_cdf` (for `lower`) and `log_survival` (for `upper`).
        lower: The bound below which values are not seen.
        upper: The bound above which they are not.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{Censored(Normal(30.0, 1.0), lower=0.0).log_prob(0.0):.3f}")
        -454.321
    """

    def __init__(
        self, q: Distribution, *, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> None:
        self.q: Any = as_distribution(q, "q")
        self.lower = None if lower is None else as_float(lower, "lower")
        self.upper = None if upper is None else as_float(upper, "upper")
        for bound, method in ((lower, "log_cdf"), (upper, "log_survival")):
            if bound is not None and (q.event_shape or not hasattr(q, method)):
                raise TypeError(
                    f"Censored needs a scalar family with a {method}, which {type(q).__name__} "
                    "lacks. Normal, Laplace, LogNormal, Weibull and their mixtures have one."
                )
        numbers = [x for x in (lower, upper) if isinstance(x, int | float | np.number)]
        if len(numbers) == 2 and not numbers[0] < numbers[1]:
            raise ValueError(f"lower must be below upper, but they are {lower} and {upper}.")

    @property
    def discrete(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.q.discrete

    def log_density(self, x: Array) -> Array:
        x, (lower, upper) = self._as_float(x), self._bounds()
        below, above = x <= lower, x >= upper
        point = jnp.where(below, lower, jnp.where(above, upper, x))
        # One finite point serves every branch, so that the unused ones have finite gradients.
        known = ~jnp.isnan(x) & (lower < upper)
        inside = known & jnp.isfinite(point)
        shape = jnp.broadcast_shapes(point.shape, self.batch_shape)
        point = jnp.broadcast_to(jnp.where(inside, point, 1), shape)
        value = density = self.q.log_density(point)
        if self.lower is not None:
            value = jnp.where(below, self.q.log_cdf(point), value)
        if self.upper is not None:
            tail = self.q.log_survival(point)
            value = jnp.where(above, log_add_exp(tail, density) if self.discrete else tail, value)
        return on_support(value, inside, ~known)

    def draw(self, key: Array, shape: Shape) -> Array:
        x, (lower, upper) = self._as_float(independent_draws(self.q, key, shape)), self._bounds()
        return jnp.where(lower < upper, jnp.clip(x, lower, upper), jnp.nan)

    def _bounds(self) -> tuple[Array | float, Array | float]:
        lower, upper = self.lower, self.upper
        return -np.inf if lower is None else lower, np.inf if upper is None else upper
