"""Finite mixtures."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import NON_NEGATIVE, exactly_one
from jaxobj._core.derivatives import constant, divide, refined, times, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import magnitude
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.series import exp_minus_one
from jaxobj.distributions.base import Distribution, as_distribution, independent_draws, statistic
from jaxobj.distributions.location_scale import Tails

LARGEST_EXPONENT = 80
"""Slopes stop at e to this power, since a zero weight cannot remove an infinite one."""


class Mixture(Tails):
    """One of several components, chosen at random.

    A component of weight 0 has no part in the value, and the slope in its weight is the true one.
    `log_cdf` and `log_survival` need components that have them. Those also make a draw
    differentiable in the weights; without them that derivative is NaN.

    Args:
        components: A distribution whose last batch axis counts the components.
        logits: The logarithms of the weights up to a constant, on the last axis.
        probs: The weights, in place of `logits`. They are normalised by their sum.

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
        self._store(
            logits=None if logits is None else as_float(logits, "logits"),
            probs=None if probs is None else as_float(probs, "probs"),
        )
        shape = self._given("probs" if logits is None else "logits").shape
        if not shape or not shape[-1] or shape[-1:] != components.batch_shape[-1:]:
            raise ValueError(
                f"The weights have shape {shape} and the components' batch has shape "
                f"{components.batch_shape}, but both must count the components on their last "
                "axis. For components over vectors use Independent(q)."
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
        return self._read("logits", lambda q: magnitude(q.probs).log)

    @property
    def probs(self) -> Array:
        """The weights, normalised."""
        logits, weights = self._given("logits"), self._given("probs")
        if logits is None:
            weights = NON_NEGATIVE.or_nan(self._as_float(weights))
        else:
            weights = exp(self._as_float(logits) - constant(logits.max(-1, keepdims=True)))
        return divide(weights, weights.sum(-1, keepdims=True))

    def log_density(self, x: Array) -> Array:
        each = self.components._apply("log_density", jnp.expand_dims(x, -1 - len(self.event_shape)))
        return self._mix(each, masses=self.discrete is not False)

    def draw(self, key: Array, shape: Shape) -> Array:
        (first, second), weights = jax.random.split(key), self.probs
        chosen = jax.random.categorical(first, constant(self.logits), shape=shape)
        each = independent_draws(self.components, second, shape + weights.shape[-1:])
        index = self._over_events(chosen[..., None])
        x = jnp.take_along_axis(each, index, len(shape)).squeeze(len(shape))
        invalid = self._over_events(jnp.isnan(weights[..., 0]))
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.where(invalid, -1, x)
        x = jnp.where(invalid, jnp.nan, x)
        if self.discrete:
            return x
        if hasattr(self.components, "log_cdf"):
            return _at_fixed_quantile(self, constant(x))
        return x + self._over_events(_no_derivative(weights)[..., 0])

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

    def _log_cdf(self, x: Array) -> Array:
        return self._mix(self.components.log_cdf(self._for_each(x)), masses=True)

    def _log_survival(self, x: Array) -> Array:
        return self._mix(self.components.log_survival(self._for_each(x)), masses=True)

    def _for_each(self, x: Array) -> Array:
        x = x[..., None]
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.components.batch_shape))

    def _mix(self, each: Array, masses: bool) -> Array:
        """log Σ weights·exp(each). `masses` are probabilities, whose sum may be close to 1."""
        weights, logits = self.probs, self._given("logits")
        present = weights != 0 if logits is None else logits != -jnp.inf
        counted = constant(jnp.where(present, each, -jnp.inf))
        invalid = jnp.isnan(counted).any(-1, keepdims=True)  # A long `max` may drop a NaN.
        shift = jnp.where(invalid, jnp.nan, counted.max(-1, keepdims=True))
        finite = jnp.isfinite(shift)
        offsets = jnp.where(finite, jnp.where(jnp.isnan(each), -jnp.inf, each - shift), 0)
        if logits is None:
            ratios = exp(jnp.minimum(offsets, LARGEST_EXPONENT))
            total = _sum(weights * ratios)
            ratios, value = divide(ratios, total), shift + jnp.log(total)
            shares, excess = weights * ratios, ratios - 1
        else:
            # Shifted apart, neither a huge logit nor a far observation swamps the other's digits.
            scores = logits - constant(logits).max(-1, keepdims=True)
            joint = jnp.where(present, scores + offsets, -jnp.inf)
            top = constant(joint).max(-1, keepdims=True)
            terms = exp(joint - top)
            value = shift + top + jnp.log(_sum(terms) / _sum(exp(scores)))
            shares = terms / _sum(terms)
            excess = shares - weights
        if masses:
            lost = _sum(times(weights, exp_minus_one(each, exp(each))))
            value = jnp.where(jnp.abs(lost) < 0.5, jnp.log1p(lost), value)
            close = expm1(each - value) * (1 if logits is None else weights)
            excess = refined(excess, jnp.where(jnp.abs(each - value) < 0.5, close, excess))
        if logits is None:
            given = self._given("probs")
            in_weights = given, divide(_top_from_rest(excess, weights, weights), _sum(given))
        else:
            in_weights = logits, _top_from_rest(excess, weights, 1)
        # Invalid weights have a NaN gradient. A component's own slopes say whether it is invalid.
        live = finite | jnp.isnan(_sum(weights))
        return with_slopes(value[..., 0], (each, shares), in_weights, where=live)


def _sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def _top_from_rest(slopes: Array, weights: Array, scale: Array | int) -> Array:
    """Takes the slope of a weight near 1, which cancels, from Σ scale·slopes being 0."""
    dominant = weights > 0.75
    rest = _sum(jnp.where(dominant, 0, scale * slopes))
    return jnp.where(dominant, -rest / jnp.where(dominant, scale, 1), slopes)


@jax.custom_jvp
def _at_fixed_quantile(q: Mixture, x: Array) -> Array:
    """A draw, which moves with the parameters so that the mass below it stays the same."""
    return x


@_at_fixed_quantile.defjvp
def _at_fixed_quantile_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    q, x = primals[0], _at_fixed_quantile(*primals)
    tails = jax.jvp(lambda q: (q._log_cdf(x), q._log_survival(x)), (q,), tangents[:1])
    (below, above), (more_below, more_above) = tails
    lower = below < above
    width = exp(jnp.where(lower, below, above) - q.log_density(x))
    return x, width * jnp.where(lower, -more_below, more_above)


@jax.custom_jvp
def _no_derivative(x: Array) -> Array:
    """Zeros, with the derivative NaN, which `stop_gradient` can still discard."""
    return jnp.zeros_like(x)


_no_derivative.defjvps(lambda tangent, zeros, x: tangent * jnp.nan)
