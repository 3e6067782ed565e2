"""The base class of `Censored` and `Truncated`: an inner distribution, and two bounds."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.types import ArrayLike
from jaxobj.distributions.base import Distribution, as_distribution


class Bounded(Distribution):
    """A distribution `q` with tails, and the bounds `lower` and `upper`, which may be `None`."""

    def __init__(
        self, q: Distribution, *, lower: ArrayLike | None = None, upper: ArrayLike | None = None
    ) -> None:
        self.q: Any = as_distribution(q, "q")
        if lower is not None or upper is not None:
            q.require_tails(type(self).__name__)
        self.lower = None if lower is None else as_float(lower, "lower")
        self.upper = None if upper is None else as_float(upper, "upper")
        numbers = [x for x in (lower, upper) if isinstance(x, int | float | np.number)]
        if len(numbers) == 2 and not self._in_order(*numbers):
            raise ValueError(f"lower must be below upper, but they are {lower} and {upper}.")

    @property
    def discrete(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.q.discrete

    @property
    def has_tails(self) -> bool:
        return self.q.has_tails

    @property
    def endpoints(self) -> tuple[Array, Array]:
        first, last = (
            jnp.clip(self._as_float(jnp.asarray(x)), *self._bounds()) for x in self.q.endpoints
        )
        return first, last

    def _in_order(self, lower: Any, upper: Any) -> Any:
        return lower < upper

    def _bounds(self) -> tuple[Array, Array]:
        """The bounds of an aligned distribution, with infinite ones for those not given."""
        far = self._as_float(jnp.full((1,) * len(self.batch_shape), jnp.inf))
        return -far if self.lower is None else self.lower, far if self.upper is None else self.upper
