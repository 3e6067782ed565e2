"""Finite mixtures."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import exactly_one, is_concrete
from jaxobj._core.derivatives import refuse_derivative, times
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import magnitude
from jaxobj._special.mixing import log_mix, normalized_weights
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, as_distribution, statistic
from jaxobj.distributions.categorical import Categorical

# A change in the weights affects a draw only by moving it to another component. If the components
# are far apart, that happens too rarely to be sampled, and the gradient would be silently wrong.
_NO_DERIVATIVE = (
    "A Mixture's draw has no derivative in the weights. Sum over the components, as in "
    "(q.probs * f(q.components.sample(key))).sum(-1), or use jax.lax.stop_gradient on the "
    "weights or on the draw."
)


class Mixture(Distribution):
    """One of several components, chosen at random.

    log_prob(x) = log Σₖ probsₖ·exp(componentsₖ.log_prob(x)).

    A component of weight 0 does not affect the value, but its weight gets the true gradient. The
    mixture has tails and quantiles if its components do. Censored components need equal bounds.

    A continuous draw is differentiable in the components' parameters. Differentiating it in the
    weights raises an error. To learn the weights from draws, sum over the components:
    `(q.probs * f(q.components.sample(key))).sum(-1)`.

    Args:
        components: A distribution with batch shape (..., k), for k components.
        logits: The logarithms of the weights up to a constant, of shape (..., k).
        probs: The weights, in place of `logits`. They are divided by their sum.

    Examples:
        >>> from jaxobj import Normal
        >>> q = Mixture(Normal([-1.0, 3.0], 1.0), probs=[1, 3])
        >>> print(q.mean, f"{q.log_prob(100.0):.2f}")
        2.0 -4705.71
    """

    event_ndims = {"components": 1, "logits": 1, "probs": 1}

    def __init__(
        self,
        components: Distribution,
        *,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
    ) -> None:
        exactly_one("Mixture", logits=logits, probs=probs)
        self.components: Any = as_distribution(components, "components")
        self.store(
            logits=None if logits is None else as_float(logits, "logits"),
            probs=None if probs is None else as_float(probs, "probs"),
        )
        shape = self.given("probs" if logits is None else "logits").shape
        if not shape or not shape[-1] or shape[-1:] != components.batch_shape[-1:]:
            raise ValueError(
                f"The weights have shape {shape} and the components' batch has shape "
                f"{components.batch_shape}, but both must count the components on their last "
                "axis. For components over vectors use Independent(q)."
            )
        if (
            components.point_masses
            and is_concrete(unequal := self.aligned()._unequal_masses())
            and jnp.any(unequal)
        ):
            raise ValueError(
                "The components are censored at different bounds, so one's probability would be "
                "added to another's density. Censor the mixture: Censored(Mixture(...), ...)."
            )

    @property
    def event_shape(self) -> Shape:
        return self.components.event_shape

    @property
    def discrete(self) -> bool | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.components.discrete

    @property
    def logits(self) -> Array:
        """The logits as they were given, or else the logarithms of `probs`."""
        return self.read("logits", lambda q: magnitude(q.probs).log)

    @property
    def probs(self) -> Array:
        """The weights, normalised."""
        return normalized_weights(*self._weights)

    @property
    def has_tails(self) -> bool:
        return self.components.has_tails

    @property
    def endpoints(self) -> tuple[Array, Array]:
        (first, last), present = self.components.endpoints, self.logits > -jnp.inf
        return jnp.where(present, first, jnp.inf).min(-1), jnp.where(present, last, -jnp.inf).max(
            -1
        )

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        axis, points = -1 - len(self.event_shape), self.components.point_masses
        return tuple(x if jnp.ndim(x) < -axis else jnp.take(x, 0, axis) for x in points)

    def log_density(self, x: Array) -> Array:
        return self._mix(self.components._apply("log_density", self._for_each(x)))

    def exact_log_density(self, *draw: Array) -> Array:
        return self._mix(self.components.exact_log_density(*map(self._for_each, draw)))

    def log_tails(self, x: Array) -> Tails:
        return Tails(*(self._mix(each, True) for each in self.components.log_tails(x[..., None])))

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        return self._mix(self.components.log_mass_between(lower[..., None], upper[..., None]), True)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        (first, second), (logits, probs) = jax.random.split(key), self._weights
        chosen = Categorical(logits=logits, probs=probs).draw(first, shape)
        index = self._over_events(chosen.clip(0)[..., None])
        each = self.components.exact_draw(second, shape + self.probs.shape[-1:])
        x, *details = (jnp.take_along_axis(x, index, len(shape)).squeeze(len(shape)) for x in each)
        invalid = self._over_events(jnp.isnan(self.probs[..., 0]))
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.where(invalid, -1, x), *details
        draw = jnp.where(invalid, jnp.nan, x), *details
        if self.discrete:
            return draw
        zero = self._over_events(0 * refuse_derivative(self.probs[..., 0], _NO_DERIVATIVE))
        return tuple(x + zero for x in draw)

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._average(self.components.mean)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance of each coordinate."""
        offsets = self.components.mean - jnp.expand_dims(self.mean, len(self.batch_shape))
        return self._average(self.components.variance + offsets * offsets)

    def _average(self, values: Array) -> Array:
        return times(self._over_events(self.probs), values).sum(len(self.batch_shape))

    def _over_events(self, x: Array) -> Array:
        return jnp.expand_dims(x, tuple(range(-len(self.event_shape), 0)))

    @property
    def _weights(self) -> tuple[Any, Any]:
        """The logits and the probs as given, in the working dtype. One is `None`."""
        return jax.tree.map(self._as_float, (self.given("logits"), self.given("probs")))

    def _for_each(self, x: Array) -> Array:
        return jnp.expand_dims(x, -1 - len(self.event_shape))

    def _mix(self, each: Array, masses: bool = False) -> Array:
        masses = masses or self.discrete is not False or bool(self.point_masses)
        value = log_mix(each, *self._weights, masses)
        return jnp.where(self._unequal_masses(), jnp.nan, value) if self.point_masses else value

    def _unequal_masses(self) -> Array:
        """Where aligned components have their point masses in different places."""
        axes, found = tuple(range(-1 - len(self.event_shape), 0)), jnp.asarray(False)
        for x in self.components.point_masses:
            if jnp.ndim(x):
                found |= (jnp.abs(x - lax.slice_in_dim(x, 0, 1, axis=x.ndim + axes[0])) > 0).any(
                    axes
                )
        return found
