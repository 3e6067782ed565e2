"""The categorical distribution."""

import math

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float, with_rank, working_dtype
from jaxobj._core.checks import NON_NEGATIVE, class_mask, exactly_one
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels import softmax
from jaxobj._kernels.rows import pick
from jaxobj._kernels.simplex import ClassWeights, Logits, Probs
from jaxobj.distributions.base import on_support
from jaxobj.distributions.classes import Classes, class_numbers


class Categorical(Classes):
    """One of several classes. Its NLL is the softmax cross-entropy.

    A row with no possible class gives NaN, which a zero weight removes.

    Args:
        logits: Log-probabilities up to a constant, with classes on the last axis. −inf is an
            impossible class.
        probs: Probabilities in place of `logits`. They are normalised by their sum.
        where: True for the possible classes.

    Examples:
        >>> print(f"{Categorical(logits=[20.0, 0.0, -1.0]).log_prob(0):.3e}")
        -2.819e-09
    """

    event_ndims = {"logits": 1, "probs": 1, "where": 1}

    def __init__(
        self,
        *,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        exactly_one("Categorical", logits=logits, probs=probs)
        self.logits = None if logits is None else as_float(logits, "logits")
        self.probs = None if probs is None else as_float(probs, "probs")
        if not self._values.ndim or not self.num_classes:
            raise ValueError(
                f"Categorical needs classes on a last axis, but got shape {self._values.shape}. "
                "For one logit or probability of two outcomes use Bernoulli."
            )
        self.where = class_mask(where, self._values.shape)

    @property
    def num_classes(self) -> int:
        return self._values.shape[-1]

    @property
    def _values(self) -> Array:
        values = self.probs if self.logits is None else self.logits
        assert values is not None
        return values

    def _rows(self, batch: Shape) -> ClassWeights:
        values = self._values
        if self.where is not None:
            impossible = 0 if self.logits is None else -jnp.inf
            values = jnp.where(self.where, values, impossible)
        values = jnp.broadcast_to(values, (*batch, self.num_classes))
        return Probs(NON_NEGATIVE.or_nan(values)) if self.logits is None else Logits(values)

    def log_prob(self, x: ArrayLike) -> Array:
        return super().log_prob(x).astype(working_dtype(self))

    def log_density(self, x: Array) -> Array:
        batch = jnp.broadcast_shapes(self.batch_shape, x.shape)
        labels = jnp.broadcast_to(class_numbers(x, self.num_classes), batch)[..., None]
        if math.prod(batch) == math.prod(self.batch_shape):
            log_prob = -softmax.label_cross_entropy(self._rows(batch), labels)
            return jnp.where(jnp.isnan(x), jnp.nan, log_prob)
        # Many labels share a row, so normalise it once and look them up.
        rows = with_rank(self._rows(self.batch_shape), labels.ndim)
        log_prob = pick(rows.normalized()[1], jnp.maximum(labels, 0))[..., 0]
        empty = (rows.weights(rows.top()) == 0).all(-1)
        inside = (labels[..., 0] >= 0) & (log_prob != -jnp.inf) & ~empty
        return on_support(log_prob, inside, jnp.isnan(x) | empty)
