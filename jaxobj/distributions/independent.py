"""Independent coordinates as one event."""

from collections.abc import Mapping
from typing import Any

from jax import Array, lax

from jaxobj._core.checks import whole_number
from jaxobj._core.derivatives import refined
from jaxobj._core.types import Shape
from jaxobj._kernels.platform import stored_on_cpu
from jaxobj.distributions.base import (
    Distribution,
    Kink,
    as_distribution,
    flat_unless_finite,
)
from jaxobj.distributions.registry import CROSS_ENTROPY, ENTROPY, KL, Registry


class Independent(Distribution):
    """A vector or array of independent coordinates, as one observation.

    log_prob(x) = Σ q.log_prob(x), summed over the last `ndims` batch axes of `q`

    Entropies, cross-entropies and KLs are summed over the same axes. If `q` has the batch shape
    `(n, d)`, then `Independent(q)` has the batch shape `(n,)` and the event shape `(d,)`.

    Args:
        q: The distribution of the coordinates.
        ndims: How many batch axes become the event.

    Examples:
        >>> from jaxobj import Normal
        >>> image = Independent(Normal([[0.0, 0.0], [0.0, 0.0]], 1.0), ndims=2)
        >>> print(f"{image.log_prob([[0.0, 1.0], [1.0, 0.0]]):.4f}")
        -4.6758
    """

    static_fields = ("ndims",)

    def __init__(self, q: Distribution, ndims: int = 1) -> None:
        q, ndims = as_distribution(q, "q"), whole_number(ndims, "ndims", 0)
        if ndims > len(q.batch_shape):
            raise ValueError(
                f"ndims is {ndims}, but q's batch has shape {q.batch_shape}. Give one of its "
                "parameters the event's shape, as in Normal(jnp.zeros(d), 1.0)."
            )
        self.q: Any = q.q if isinstance(q, Independent) else q
        self.ndims: int = ndims + (q.ndims if isinstance(q, Independent) else 0)

    @property
    def event_ndims(self) -> Mapping[str, int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return {"q": self.ndims}

    @property
    def event_shape(self) -> Shape:
        batch = self.q.batch_shape
        return batch[len(batch) - self.ndims :] + self.q.event_shape

    @property
    def discrete(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.q.discrete

    @property
    def kink(self) -> Kink | None:
        return self.q.kink

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        return self.q.point_masses

    def log_density(self, x: Array) -> Array:
        values = self.q._apply("log_density", x)
        if not self.q.cheap_density:
            return flat_unless_finite(self._total(values))
        # The gradient has to wait for the total, to see whether that is finite. A short formula is
        # faster to repeat than to store, so a barrier stops XLA from sharing it between the two.
        # On a CPU, storing the cotangent lets the gradient's loop over a short event vectorise.
        again = self.q.log_density(lax.optimization_barrier(x))
        return flat_unless_finite(refined(self._total(stored_on_cpu(values)), self._total(again)))

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        return self.q.exact_draw(key, shape + self.event_shape[: self.ndims])

    def exact_log_density(self, *draw: Array) -> Array:
        return flat_unless_finite(self._total(self.q.exact_log_density(*draw)))

    @property
    def mean(self) -> Array:
        """The mean of each coordinate."""
        return self.q.mean

    @property
    def variance(self) -> Array:
        """The variance of each coordinate."""
        return self.q.variance

    @property
    def mode(self) -> Array:
        """The likeliest event."""
        return self.q.mode

    def _total(self, values: Array) -> Array:
        return values.sum(tuple(range(-self.ndims, 0)))


def _add_up(quantity: Registry, *operands: Independent) -> Array | None:
    if any(x.ndims != operands[0].ndims for x in operands):
        return None
    each = quantity(*(x.q for x in operands))
    return None if each is None else operands[0]._total(each)


ENTROPY.register(Independent)(lambda p: _add_up(ENTROPY, p))
CROSS_ENTROPY.register(Independent, Independent)(lambda p, q: _add_up(CROSS_ENTROPY, p, q))
KL.register(Independent, Independent)(lambda p, q: _add_up(KL, p, q))
