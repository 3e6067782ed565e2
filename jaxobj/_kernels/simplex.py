"""Rows of class weights, held as logits or as unnormalised probabilities.

Everything is measured against a row's largest entry, which is called its top. The top then has
weight exactly 1, and the sum of the other weights is accurate however small it is.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.derivatives import constant, divide, divide_or_zero, refined
from jaxobj._core.value import Value
from jaxobj._kernels.exponential import exp_of_nonpositive, exp_parts
from jaxobj._special.deviance import log_ratio, magnitude
from jaxobj._special.exact import cross_difference, difference, rounded_here


class Scale(NamedTuple):
    """What normalises a row."""

    top: Array
    total: Array  # the sum of the weights

    @property
    def inverse(self) -> Array:
        """1 / total, or 0 if no class is possible."""
        return jnp.where(self.total == 0, 0, 1 / self.total)


class ClassWeights(Value, abc.ABC):
    """Rows of `Logits` or of `Probs`. The two differ only in the abstract methods."""

    impossible: ClassVar[float]
    """The entry of a class of probability 0."""

    def __init__(self, values: Array) -> None:
        self.values = values

    @abc.abstractmethod
    def top(self) -> Array:
        """Each row's largest entry; a harmless number if no class is possible."""

    @abc.abstractmethod
    def weights(self, top: Array) -> Array:
        """Each probability divided by the largest."""

    @abc.abstractmethod
    def log_weights(self, top: Array) -> Array:
        """The logarithms of `weights`."""

    @abc.abstractmethod
    def log_ratio(self, top: Array, other: "ClassWeights", other_top: Array) -> Array:
        """log(other's weights / own), accurate when they are close. Both have the same type."""

    @abc.abstractmethod
    def loss_gradient(self, target: Array, gap: Array, scale: Scale) -> Array:
        """The gradient of −Σ target·log(probs), given an accurate gap, probs − target."""

    @abc.abstractmethod
    def mean_gradient(self, probs: Array, centred: Array, scale: Scale) -> Array:
        """The gradient of Σ probs·costs at fixed costs, given the costs minus their mean."""

    @jax.jit
    def normalized(self) -> tuple[Array, Array]:
        """Probabilities and their logarithms, in a form that is safe to differentiate.

        One top is held at the constant weight 1, so that its derivative is the negative sum of
        the others' and not a difference of two numbers near 1.
        """
        index, top = class_index(self.values), constant(self).top()
        first = jnp.where(self.values == top, index, index.shape[-1]).min(-1, keepdims=True)
        pivot = index == first % index.shape[-1]
        top = refined(row_sum(jnp.where(pivot, self.values, 0)), top)
        others = jnp.where(pivot, 0, self.weights(top))
        rest = row_sum(others)
        log_probs = jnp.where(pivot, 0, self.log_weights(top)) - jnp.log1p(rest)
        return jnp.where(pivot, 1, others) / (1 + rest), log_probs


class Logits(ClassWeights):
    """Log-probabilities up to a constant in each row."""

    impossible = -jnp.inf

    def top(self) -> Array:
        top = self.values.max(-1, keepdims=True)
        return jnp.where(top == -jnp.inf, 0, top)

    def weights(self, top: Array) -> Array:
        return exp_of_nonpositive(self.values - top)

    def log_weights(self, top: Array) -> Array:
        return self.values - top

    def log_ratio(self, top: Array, other: ClassWeights, other_top: Array) -> Array:
        offset = difference(other_top, top)
        moved = difference(other.values, offset.high)
        return (rounded_here(moved.high - self.values) + moved.low) - offset.low

    def loss_gradient(self, target: Array, gap: Array, scale: Scale) -> Array:
        return refined(_softmax(self.values) - target, gap)

    def mean_gradient(self, probs: Array, centred: Array, scale: Scale) -> Array:
        return probs * centred


class Probs(ClassWeights):
    """Probabilities up to a factor in each row."""

    impossible = 0

    def top(self) -> Array:
        """NaN for a row with a negative or infinite entry, which makes every result NaN."""
        top = jnp.where(self.values >= 0, self.values, jnp.inf).max(-1, keepdims=True)
        return jnp.where(top == jnp.inf, jnp.nan, jnp.where(top == 0, 1, top))

    def weights(self, top: Array) -> Array:
        return divide(self.values, top)

    def log_weights(self, top: Array) -> Array:
        return log_ratio(magnitude(self.values), magnitude(top))

    def log_ratio(self, top: Array, other: ClassWeights, other_top: Array) -> Array:
        (x, x_top), (y, y_top) = _rescaled(self, top), _rescaled(other, other_top)
        gap = cross_difference(y, x_top, x, y_top)
        return log_ratio(magnitude(y * x_top), magnitude(x * y_top), gap)

    def loss_gradient(self, target: Array, gap: Array, scale: Scale) -> Array:
        at_zero = self._per_sum(scale)
        plain = at_zero - divide_or_zero(target, self.values)
        return refined(plain, jnp.where(self.values == 0, at_zero, gap / self.values))

    def mean_gradient(self, probs: Array, centred: Array, scale: Scale) -> Array:
        return centred * self._per_sum(scale)

    def _per_sum(self, scale: Scale) -> Array:
        total = refined(row_sum(self.values), scale.top * scale.total)
        return divide_or_zero(jnp.ones_like(total), total)


@jax.custom_jvp
def _softmax(logits: Array) -> Array:
    return Logits(logits).normalized()[0]


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The closed form p·(dz − Σ p·dz), which makes Hessian-vector products faster.

    It would cancel at a probability near 1, so there it is written with the other classes alone.
    """
    probs, (change,) = _softmax(*primals), tangents
    others = jnp.where(probs > 0.5, 0, probs)
    at_top = row_sum(others) * change - row_sum(others * change)
    return probs, probs * jnp.where(probs > 0.5, at_top, change - row_sum(probs * change))


def logits_minus_probs(q: ClassWeights, q_top: Array, p: ClassWeights, p_top: Array) -> Array:
    """The weights of `Logits` minus those of `Probs`. The large terms cancel before rounding."""
    (power, t), (x, x_top) = exp_parts(q.log_weights(q_top)), _rescaled(p, p_top)
    power *= x_top
    return (rounded_here(power - x) + (power + x) * t) / (x_top - x_top * t)


def _rescaled(p: ClassWeights, top: Array) -> tuple[Array, Array]:
    """Probabilities and their top, scaled exactly by a power of 2 that brings the top near 1."""
    info = jnp.finfo(top.dtype)
    power = (top.view(f"int{info.bits}") >> info.nmant << info.nmant).view(top.dtype)
    factor = 1 / power.clip(info.tiny, 1 / info.tiny)
    return p.values * factor, top * factor


def class_index(values: Array) -> Array:
    """The index along the last axis, with the rank of `values`."""
    shape = (1,) * (values.ndim - 1) + values.shape[-1:]
    return lax.broadcasted_iota(jnp.int32, shape, values.ndim - 1)


def row_sum(values: Array) -> Array:
    """The sum over the last axis, which is kept."""
    return values.sum(-1, keepdims=True)
