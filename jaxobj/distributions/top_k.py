"""A target distribution on a few classes of each row."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxobj._core.arrays import as_array, promote, working_dtype
from jaxobj._core.checks import Range, exactly_one, fits, whole_number
from jaxobj._core.derivatives import constant, refined
from jaxobj._core.types import ArrayLike
from jaxobj._kernels import divergences, softmax
from jaxobj._kernels.platform import pick, spread_out
from jaxobj._kernels.rows import Rows
from jaxobj._kernels.simplex import ClassWeights, Logits, Probs, row_sum
from jaxobj._special.elementary import larger, softplus
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import Classes, class_entropy, class_numbers
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl

# 1 − probs.sum(-1) can round to just below 0.
_REST = Range("non-negative and finite", lambda x: (x >= -1e-5) & (x < np.inf))


class TopK(Classes):
    """A sparse target: a distribution on k classes per row, such as a teacher's most likely ones.

    The class indices[i] has probability probs[i] / Σ probs, and all other classes have 0.

    An entry of probability 0 is padding, and its index is ignored. For the other entries, an index
    out of range makes the entropy, cross-entropy and KL +inf with zero gradient. A repeated index
    makes them NaN.

    Args:
        indices: Class indices, of shape (..., k).
        num_classes: The number of classes.
        logits: Their logits, of shape (..., k). They are normalised over the k classes.
        probs: Their probabilities, in place of `logits`. They are normalised too.
        rest: With `probs`, the total probability of all other classes, of shape (...). The entropy,
            cross-entropy and KL then have k + 1 outcomes, so the KL is 0 for a student that equals
            its teacher. Such a target has no `log_prob` and no `sample`.

    Examples:
        >>> from jaxobj import kl_divergence
        >>> teacher = TopK([2, 0], 4, probs=[0.6, 0.2])
        >>> print(f"{kl_divergence(teacher, Categorical(probs=[0.2, 0.1, 0.6, 0.1])):.4f}")
        0.2231
        >>> teacher = TopK([2, 0], 4, probs=[0.6, 0.2], rest=0.2)
        >>> print(f"{kl_divergence(teacher, Categorical(probs=[0.2, 0.1, 0.6, 0.1])):.4f}")
        0.0000
    """

    event_ndims = {"indices": 1}
    static_fields = ("_num_classes",)

    def __init__(
        self,
        indices: ArrayLike,
        num_classes: int,
        *,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        rest: ArrayLike | None = None,
    ) -> None:
        self.indices = as_array(indices, "indices")
        self._num_classes = whole_number(num_classes, "num_classes", 1)
        exactly_one("TopK", logits=logits, probs=probs)
        self.among = Categorical(logits=logits, probs=probs)
        if self.indices.shape != (*self.among.batch_shape, self.among.num_classes):
            raise ValueError(
                f"indices has shape {self.indices.shape} but its weights have shape "
                f"{self.among._values.shape}. Give one for each index; jax.lax.top_k returns both, "
                "as (logits, indices)."
            )
        self.rest = None if rest is None else _REST.parameter(rest, "rest")
        if rest is not None and probs is None:
            raise TypeError(
                "rest is a probability, so the k entries must be too. Pass probs=, taken from the "
                "softmax over all classes, in place of logits=."
            )
        if self.rest is not None and not fits(self.rest.shape, self.among.batch_shape):
            raise ValueError(
                f"rest has shape {self.rest.shape}, but the rows have shape "
                f"{self.among.batch_shape}. Pass one number for each row: 1 - probs.sum(-1)."
            )

    @property
    def num_classes(self) -> int:
        return self._num_classes

    @property
    def logits(self) -> Array:
        """The logits of the k entries."""
        return self.among.logits

    @property
    def probs(self) -> Array:
        """The probability of each of the k entries."""
        return self.among.probs if self.rest is None else self.aligned()._outcomes.probs[..., :-1]

    @property
    def _outcomes(self) -> Categorical:
        """The aligned distribution over the k entries, and then the rest if there is one."""
        if self.rest is None:
            return self.among
        probs, rest = promote((self.among.given("probs"), self.rest))
        rest = _REST.or_nan(rest)
        rest = jnp.broadcast_to(refined(rest, larger(rest, 0)), probs.shape[:-1])
        return Categorical(probs=jnp.concatenate([probs, rest[..., None]], -1))

    def _entries(self, dtype: np.dtype) -> tuple[Array, Array, Array]:
        """The classes, −1 for padding; and whether a row has one out of range, or one twice."""
        weights, classes = self.among._rows(dtype)(), class_numbers(self.indices, self.num_classes)
        used = weights.values != weights.impossible
        classes = jnp.where(used, classes, -1)
        ordered = jnp.sort(classes, -1)
        twice = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
        return classes, (used & (classes < 0)).any(-1), twice.any(-1)

    def _rows(self, dtype: np.dtype) -> Rows:
        if self.rest is not None:
            raise TypeError(
                "A TopK with rest= does not say how that is spread over the other classes. It "
                "serves only in entropy, and as the first argument of cross_entropy or "
                "kl_divergence. For anything else leave rest= out."
            )
        classes, outside, twice = self._entries(dtype)
        weights = self.among._rows(dtype)()
        values = jnp.where(outside[..., None], weights.impossible, weights.values)
        values = type(weights)(jnp.where(twice[..., None], jnp.nan, values))
        return Partial(functools.partial(_read, self.num_classes), values, classes)

    def _on_entries(self, value: Array) -> Array:
        _, outside, twice = self._entries(value.dtype)
        return jnp.where(twice, jnp.nan, jnp.where(outside, jnp.inf, value))


@register_entropy(TopK)
def _entropy(p: TopK) -> Array:
    return p._on_entries(class_entropy(p._outcomes))


def _through_entries(kernel: Callable[[Rows, Rows], Array], p: TopK, q: Classes) -> Array:
    """The KL or cross-entropy against q restricted to p's classes, minus log q(those classes).

    Neither part is negative, so nothing cancels. With a `rest`, q's other classes are one outcome.
    """
    dtype = working_dtype((p, q))
    classes, rows = p._entries(dtype)[0], q._rows(dtype)
    every = rows()
    form = type(every)
    inside = form(jnp.where(classes < 0, form.impossible, pick(every.values, classes.clip(0))))
    among, unit = Partial(lambda x: x, inside), constant(inside).top()
    taken = spread_out(jnp.ones_like(classes, bool), classes, p.num_classes, False)
    if p.rest is not None:
        lumped = Partial(lambda x: x, _with_others(inside, Partial(_without, rows, taken)))
        return p._on_entries(kernel(p._outcomes._rows(dtype), lumped))
    some = (inside.values != form.impossible).any(-1)
    log_outside = softmax.log_normalizer(Partial(_without, rows, taken), unit)
    log_odds = log_outside - jnp.where(some, softmax.log_normalizer(among, unit), 0)
    value = kernel(p.among._rows(dtype), among) + softplus(log_odds)
    ruled_out = (log_outside > -jnp.inf) & (classes >= 0).any(-1)
    value = jnp.where(some, value, jnp.where(ruled_out, jnp.inf, constant(value)))
    return p._on_entries(jnp.where(value == jnp.inf, jnp.inf, value))


register_cross_entropy(TopK, Classes)(
    functools.partial(_through_entries, divergences.cross_entropy)
)
register_kl(TopK, Classes)(functools.partial(_through_entries, divergences.kl_divergence))


def _with_others(inside: ClassWeights, others: Rows) -> ClassWeights:
    """The weights of the k classes, and then that of all the others together."""
    if isinstance(inside, Probs):
        return Probs(jnp.concatenate([inside.values, row_sum(others().values)], -1))
    unit = constant(
        jnp.maximum(inside.values.max(-1, keepdims=True), others().values.max(-1, keepdims=True))
    )
    unit = jnp.where(unit == -jnp.inf, 0, unit)
    total = softmax.log_normalizer(others, unit)[..., None]
    return Logits(jnp.concatenate([inside.values - unit, total], -1))


def _read(num_classes: int, weights: ClassWeights, classes: Array) -> ClassWeights:
    return type(weights)(spread_out(weights.values, classes, num_classes, weights.impossible))


def _without(rows: Rows, taken: Array) -> ClassWeights:
    every = rows()
    return type(every)(jnp.where(taken, every.impossible, every.values))
