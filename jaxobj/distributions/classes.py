"""The base class of the distributions over class numbers."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import promote, with_rank, working_dtype
from jaxobj._core.derivatives import constant
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels import divergences, softmax
from jaxobj._kernels.lookup import look_up
from jaxobj._kernels.rows import Rows
from jaxobj._kernels.search import search_classes
from jaxobj._kernels.simplex import class_index, row_sum
from jaxobj._special.mixing import log_mix
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, on_support
from jaxobj.distributions.registry import JS, register_cross_entropy, register_entropy, register_kl


class Classes(Distribution):
    """A distribution over the class numbers 0, 1, ..., num_classes − 1."""

    discrete = True

    @property
    @abc.abstractmethod
    def num_classes(self) -> int:
        """The number of classes."""

    @property
    def probs(self) -> Array:
        """The normalised probabilities, of shape `(..., classes)`. An impossible class has 0."""
        return self._normalized()[0]

    @property
    def mode(self) -> Array:
        """The likeliest class, or the first of several that tie. It is −1 if none is possible."""
        return _mode(self)

    @property
    def mean(self) -> Array:
        """The mean of the class numbers."""
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        """The variance of the class numbers."""
        return self._moments()[1]

    def draw(self, key: Array, shape: Shape) -> Array:
        """Class numbers, as integers; −1 where no class is possible."""
        return self._quantile(1 - jax.random.uniform(key, shape, working_dtype(self)))

    def log_prob(self, x: ArrayLike) -> Array:
        # The dtype of float labels must not change the dtype of the result.
        return super().log_prob(x).astype(working_dtype(self))

    def log_density(self, x: Array) -> Array:
        rows, labels = self._rows(working_dtype(self)), class_numbers(x, self.num_classes)
        batch = jnp.broadcast_shapes(self.batch_shape, x.shape)
        if batch == self.batch_shape:
            log_prob = -softmax.label_cross_entropy(rows, labels[..., None])
            return jnp.where(jnp.isnan(x), jnp.nan, log_prob)
        # Many labels share a row, so normalise it once and look them up.
        q = rows()
        log_prob = look_up(q.normalized()[1], jnp.maximum(labels, 0))
        empty = (q.values == q.impossible).all(-1)
        inside = (labels >= 0) & (log_prob != -jnp.inf) & ~empty
        return on_support(log_prob, inside, jnp.isnan(x) | empty)

    def log_tails(self, x: Array) -> Tails:
        far = jnp.full_like(x, jnp.inf, working_dtype((self, x)))
        return Tails(self.log_mass_between(-far, x), self.log_mass_between(x, far))

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        dtype = working_dtype((self, lower, upper))
        log_probs, (lower, upper) = (
            self._rows(dtype)().normalized()[1],
            (x.astype(dtype) for x in (lower, upper)),
        )
        numbers = class_index(log_probs).astype(dtype)
        within = (numbers > lower[..., None]) & (numbers <= upper[..., None])
        value = log_mix(jnp.where(within, 0, -jnp.inf).astype(dtype), log_probs, None)
        empty = jnp.isnan(self._normalized()[0][..., 0])
        return jnp.where(jnp.isnan(lower) | jnp.isnan(upper) | empty, jnp.nan, value)

    @property
    def endpoints(self) -> tuple[Array, Array]:
        q = self._rows(working_dtype(self))()
        possible = q.values != q.impossible
        return possible.argmax(-1), self.num_classes - 1 - possible[..., ::-1].argmax(-1)

    def check_observation(self, shape: Shape) -> None:
        if self.batch_shape and shape == (*self.batch_shape, self.num_classes):
            raise ValueError(
                f"The labels have shape {shape}, one entry for each class, but class numbers of "
                f"shape {self.batch_shape} are wanted. For one-hot rows pass labels.argmax(-1); "
                "for soft labels use cross_entropy(Categorical(probs=labels), q)."
            )
        super().check_observation(shape)

    def check_pair(self, q: Distribution) -> None:
        if isinstance(q, Classes) and self.num_classes != q.num_classes:
            raise ValueError(
                f"p has {self.num_classes} classes but q has {q.num_classes}. Classes lie on the "
                "last axis, and both sides need the same ones."
            )
        super().check_pair(q)

    @abc.abstractmethod
    def _rows(self, dtype: np.dtype) -> Rows:
        """The class weights of `aligned` distributions, to be read in this dtype."""

    @jax.jit
    def _normalized(self) -> tuple[Array, Array]:
        q = self.aligned()._rows(working_dtype(self))()
        empty = (q.values == q.impossible).all(-1, keepdims=True)
        return jax.tree.map(lambda x: jnp.where(empty, jnp.nan, x), q.normalized())

    @jax.jit
    def _moments(self) -> tuple[Array, Array]:
        probs = self._normalized()[0]
        numbers = class_index(probs).astype(probs.dtype)
        mean = row_sum(probs * numbers)
        return mean[..., 0], (probs * jnp.square(numbers - mean)).sum(-1)

    def _quantile(self, level: Array) -> Array:
        """The first class whose cumulative probability reaches a level in (0, 1]."""
        return search_classes(constant(self._rows(level.dtype)()), level)

    def _cast(self, x: Array, dtype: np.dtype) -> Array:
        return jnp.asarray(x)  # The kernels convert to float32 a tile at a time.


@register_entropy(Classes)
def class_entropy(p: Classes) -> Array:
    """The entropy of any aligned distribution over classes."""
    return softmax.entropy(p._rows(working_dtype(p)))


@register_cross_entropy(Classes, Classes)
def _cross_entropy(p: Classes, q: Classes) -> Array:
    return divergences.cross_entropy(*_both_rows(p, q))


@register_kl(Classes, Classes)
def class_kl(p: Classes, q: Classes) -> Array:
    """The KL between any two aligned distributions over classes."""
    return divergences.kl_divergence(*_both_rows(p, q))


@JS.register(Classes, Classes)
def _js_divergence(p: Classes, q: Classes, *, weight: Array) -> Array:
    column = with_rank(weight.astype(working_dtype((p, q))), len(p.batch_shape))[..., None]
    return divergences.js_divergence(*_both_rows(p, q), column)


@jax.jit
def _mode(q: Classes) -> Array:
    return softmax.first_top(q.aligned()._rows(working_dtype(q)))


def _both_rows(p: Classes, q: Classes) -> tuple[Rows, Rows]:
    dtype = working_dtype((p, q))
    return p._rows(dtype), q._rows(dtype)


def class_numbers(labels: Array, num_classes: int) -> Array:
    """The labels as int32, with −1 for any that is not a class number."""
    if jnp.issubdtype(labels.dtype, jnp.floating):
        labels = promote(labels)
        labels = jnp.where(labels == jnp.floor(labels), labels, -1)
    elif labels.dtype.itemsize < 4:  # A narrow type cannot hold num_classes to compare with.
        labels = labels.astype(jnp.int32)
    return jnp.where((labels >= 0) & (labels < num_classes), labels.astype(jnp.int32), -1)
