"""What the distributions over class numbers share."""

import abc

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.types import Shape
from jaxobj._kernels import softmax
from jaxobj._kernels.simplex import ClassWeights
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.registry import (
    register_cross_entropy,
    register_entropy,
    register_kl,
)


class Classes(Distribution):
    """A distribution over the class numbers 0, 1, ..., num_classes − 1."""

    discrete = True

    @property
    @abc.abstractmethod
    def num_classes(self) -> int:
        """The number of classes."""

    @abc.abstractmethod
    def _rows(self, batch: Shape) -> ClassWeights: ...

    def _batch_with(self, q: Distribution) -> Shape:
        return np.broadcast_shapes(self.batch_shape, q.batch_shape)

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


@register_entropy(Classes)
def class_entropy(p: Classes) -> Array:
    return softmax.entropy(p._rows(p.batch_shape))


@register_cross_entropy(Classes, Classes)
def _cross_entropy(p: Classes, q: Classes) -> Array:
    return softmax.cross_entropy(p._rows(p._batch_with(q)), q._rows(p._batch_with(q)))


@register_kl(Classes, Classes)
def class_kl(p: Classes, q: Classes) -> Array:
    return softmax.kl_divergence(p._rows(p._batch_with(q)), q._rows(p._batch_with(q)))


def class_numbers(labels: Array, num_classes: int) -> Array:
    """The labels as int32, with −1 for any that is not a class number."""
    if jnp.issubdtype(labels.dtype, jnp.floating):
        labels = promote(labels)
        labels = jnp.where(labels == jnp.floor(labels), labels, -1)
    elif labels.dtype.itemsize < 4:  # A narrow type cannot hold num_classes to compare with.
        labels = labels.astype(jnp.int32)
    return jnp.where((labels >= 0) & (labels < num_classes), labels.astype(jnp.int32), -1)
