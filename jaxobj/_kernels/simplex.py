"""Rows of class weights, held as logits or as unnormalised probabilities.

Everything is measured against a row's largest entry, its top. The top then has weight exactly 1,
and the sum of the other weights keeps its digits however small it is.
"""

import abc

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import divide, divide_or_zero, refined
from jaxobj._core.value import Value
from jaxobj._kernels.rows import class_index, row_max, row_sum
from jaxobj._special.deviance import log_ratio, magnitude
from jaxobj._special.exact import cross_difference, difference


class ClassWeights(Value, abc.ABC):
    """The two forms differ only in the methods below."""

    def __init__(self, values: Array) -> None:
        self.values = values

    @abc.abstractmethod
    def top(self) -> Array:
        """Each row's largest entry; a harmless number if no class is possible."""

    @abc.abstractmethod
    def weights(self, top: Array) -> Array:
        """Each probability over the top's."""

    @abc.abstractmethod
    def log_weights(self, top: Array) -> Array:
        """The logarithms of `weights`."""

    @abc.abstractmethod
    def compare(
        self, top: Array, other: "ClassWeights", other_top: Array
    ) -> tuple[Array, Array, Array]:
        """The weights of both and log(other's / own), which is accurate when they are close."""

    @abc.abstractmethod
    def loss_slope(self, target: Array, gap: Array) -> Array:
        """The slope of −Σ target·log(probs), given an accurate gap, probs − target."""

    @abc.abstractmethod
    def mean_slope(self, probs: Array, centred: Array) -> Array:
        """The slope of Σ probs·costs at fixed costs, given the costs less their mean."""

    def normalized(self) -> tuple[Array, Array]:
        """Probabilities and their logarithms, in a form that is safe to differentiate.

        One top is held at the constant weight 1, so that its derivative is the negative sum of
        the others' and not a difference of two numbers near 1.
        """
        index, top = class_index(self.values), self.top()
        first = jnp.where(self.values == top, index, index.shape[-1]).min(-1, keepdims=True)
        pivot = index == first % index.shape[-1]
        top = refined(row_sum(jnp.where(pivot, self.values, 0)), top)
        others = jnp.where(pivot, 0, self.weights(top))
        rest = row_sum(others)
        log_probs = jnp.where(pivot, 0, self.log_weights(top)) - jnp.log1p(rest)
        return jnp.where(pivot, 1, others) / (1 + rest), log_probs


class Logits(ClassWeights):
    """Log-probabilities up to a constant in each row."""

    def top(self) -> Array:
        top = row_max(self.values)
        return jnp.where(top == -jnp.inf, 0, top)

    def weights(self, top: Array) -> Array:
        return jnp.exp(self.values - top)

    def log_weights(self, top: Array) -> Array:
        return self.values - top

    def compare(
        self, top: Array, other: ClassWeights, other_top: Array
    ) -> tuple[Array, Array, Array]:
        high, low = difference(other.values, self.values)
        offset = difference(other_top, top)
        log_ratio = (high - offset.high) + (low - offset.low)
        # Subtracting a distant top rounds, and a difference of two weights would magnify that.
        own, others = difference(self.values, top), difference(other.values, other_top)
        return jnp.exp(own.high) * (1 + own.low), jnp.exp(others.high) * (1 + others.low), log_ratio

    def loss_slope(self, target: Array, gap: Array) -> Array:
        return refined(self.normalized()[0] - target, gap)

    def mean_slope(self, probs: Array, centred: Array) -> Array:
        return probs * centred


class Probs(ClassWeights):
    """Probabilities up to a factor in each row."""

    def top(self) -> Array:
        top = row_max(self.values)
        return jnp.where(top == 0, 1, top)

    def weights(self, top: Array) -> Array:
        ratio = divide(self.values, top)  # An accelerator's x / x need not be exactly 1.
        return refined(ratio, jnp.where(self.values == top, 1, ratio))

    def log_weights(self, top: Array) -> Array:
        return log_ratio(magnitude(self.values), magnitude(top))

    def compare(
        self, top: Array, other: ClassWeights, other_top: Array
    ) -> tuple[Array, Array, Array]:
        # Scaling by a power of 2 is exact, and keeps the cross products in range.
        (x_top, x_power), (y_top, y_power) = jnp.frexp(top), jnp.frexp(other_top)
        x = self.values * jnp.ldexp(jnp.ones_like(top), -x_power)
        y = other.values * jnp.ldexp(jnp.ones_like(top), -y_power)
        gap = cross_difference(y, x_top, x, y_top)
        return x / x_top, y / y_top, log_ratio(magnitude(y * x_top), magnitude(x * y_top), gap)

    def loss_slope(self, target: Array, gap: Array) -> Array:
        at_zero = divide_or_zero(jnp.ones_like(gap), row_sum(self.values))
        plain = at_zero - divide_or_zero(target, self.values)
        return refined(plain, jnp.where(self.values == 0, at_zero, gap / self.values))

    def mean_slope(self, probs: Array, centred: Array) -> Array:
        return divide_or_zero(centred, row_sum(self.values))
