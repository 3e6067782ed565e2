"""Class labels as a target distribution."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxobj._core.arrays import as_array, working_dtype
from jaxobj._core.checks import UNIT_INTERVAL, class_mask, fits, whole_number
from jaxobj._core.derivatives import times
from jaxobj._core.types import ArrayLike
from jaxobj._kernels import softmax
from jaxobj._kernels.platform import pick
from jaxobj._kernels.rows import Rows
from jaxobj._kernels.simplex import Probs, class_index
from jaxobj._special.deviance import magnitude
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.classes import Classes, class_kl, class_numbers
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class OneHot(Classes):
    """A class label as a target distribution, with optional label smoothing.

    probs = (1 − smoothing)·one_hot(label) + smoothing / (number of possible classes)

    The cross-entropy never stores these probabilities.

    A label out of range, or outside `where`, makes an entropy, cross-entropy or KL +inf with
    zero gradient, so that a zero weight removes it.

    Args:
        labels: Class numbers, of any shape. That is the batch shape.
        num_classes: The number of classes.
        smoothing: The share of the mass that is spread evenly over the possible classes. It is
            one number, or broadcasts to the labels' shape.
        where: A mask that broadcasts to `(*labels.shape, num_classes)`, and is True for the
            possible classes.

    Examples:
        >>> from jaxobj import Categorical, cross_entropy
        >>> target = OneHot(0, 3, smoothing=0.1)
        >>> print(f"{cross_entropy(target, Categorical(logits=[2.0, 0.0, -1.0])):.4f}")
        0.3365
    """

    event_ndims = {"where": 1}
    static_fields = ("_num_classes",)
    _has_wide_rows = True

    def __init__(
        self,
        labels: ArrayLike,
        num_classes: int,
        *,
        smoothing: ArrayLike = 0.0,
        where: ArrayLike | None = None,
    ) -> None:
        self.labels = as_array(labels, "labels")
        self._num_classes = whole_number(num_classes, "num_classes", 1)
        self.where = class_mask(where, (*self.labels.shape, num_classes))
        amount = UNIT_INTERVAL.parameter(smoothing, "smoothing")
        if not fits(amount.shape, self.labels.shape):
            raise ValueError(
                f"smoothing has shape {amount.shape}, which does not broadcast to the labels' "
                f"{self.labels.shape}. Pass one number, or one for each label."
            )
        self.smoothing = None if isinstance(smoothing, int | float) and smoothing == 0 else amount

    @property
    def num_classes(self) -> int:
        return self._num_classes

    def check_pair(self, q: Distribution) -> None:
        if isinstance(q, Classes) and q.num_classes == self.num_classes:
            q.check_observation(self.labels.shape)
        super().check_pair(q)

    def _columns(self, dtype: np.dtype) -> tuple[Array, Array | None, Array | None]:
        """The labels (−1 if impossible), smoothing and mask, each with a class axis."""
        labels = class_numbers(self.labels, self.num_classes)[..., None]
        smoothing = spread = None
        if self.smoothing is not None:
            smoothing = UNIT_INTERVAL.or_nan(self.smoothing.astype(dtype))[..., None]
        if self.where is not None:
            spread = jnp.broadcast_to(self.where, (*self.where.shape[:-1], self.num_classes))
            labels = jnp.where(pick(spread.astype("int8"), jnp.maximum(labels, 0)) > 0, labels, -1)
        return labels, smoothing, spread

    def _rows(self, dtype: np.dtype) -> Rows:
        return Partial(functools.partial(_read, self.num_classes, dtype), *self._columns(dtype))

    def _on_labels(self, value: Array) -> Array:
        value = jnp.where(self._columns(value.dtype)[0][..., 0] < 0, jnp.inf, value)
        return jnp.where(jnp.isnan(self.labels), jnp.nan, value)


@register_entropy(OneHot)
def _entropy(p: OneHot) -> Array:
    dtype = working_dtype(p)
    _, smoothing, spread = p._columns(dtype)
    if smoothing is None:
        return p._on_labels(jnp.zeros(p.batch_shape, dtype))
    count = p.num_classes if spread is None else spread.sum(-1, keepdims=True).clip(1)
    each = smoothing / jnp.asarray(count, dtype)
    moved = smoothing - each
    entropy = -times(moved, magnitude(each).log) - (1 - moved) * jnp.log1p(-moved)
    return p._on_labels(entropy[..., 0])


@register_cross_entropy(OneHot, Classes)
def _cross_entropy(p: OneHot, q: Classes) -> Array:
    if p.smoothing is None and p.where is None:
        return -q.log_density(p.labels)
    dtype = working_dtype((p, q))
    value = softmax.label_cross_entropy(q._rows(dtype), *p._columns(dtype))
    return jnp.where(jnp.isnan(p.labels), jnp.nan, value)


@register_kl(OneHot, Classes)
def _kl_divergence(p: OneHot, q: Classes) -> Array:
    return _cross_entropy(p, q) if p.smoothing is None else p._on_labels(class_kl(p, q))


def _read(
    classes: int, dtype: np.dtype, labels: Array, smoothing: Array | None, spread: Array | None
) -> Probs:
    """The probabilities, which are all 0 for an impossible label."""
    every = jnp.ones((1,) * (labels.ndim - 1) + (classes,), bool)
    probs = (class_index(every) == labels).astype(dtype)
    if smoothing is not None:
        even = (every if spread is None else spread).astype(dtype)
        even /= even.sum(-1, keepdims=True).clip(1)
        probs = jnp.where(labels < 0, 0, (1 - smoothing) * probs + smoothing * even)
    return Probs(probs)
