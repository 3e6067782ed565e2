"""The categorical distribution."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxobj._core.arrays import as_float, working_dtype
from jaxobj._core.checks import class_mask, exactly_one
from jaxobj._core.types import ArrayLike
from jaxobj._kernels import softmax
from jaxobj._kernels.rows import Rows
from jaxobj._kernels.simplex import ClassWeights, Logits, Probs, row_sum
from jaxobj.distributions.classes import Classes


class Categorical(Classes):
    """One of several classes. Its NLL is the softmax cross-entropy.

    log_prob(k) = logits[k] − logsumexp(logits)

    The batch shape is that of the leading axes, and an observation is a class number. A row with no
    possible class gives NaN, which a zero weight removes.

    Args:
        logits: Log-probabilities up to a constant, of shape `(..., classes)`. −inf marks an
            impossible class.
        probs: Probabilities in place of `logits`. They are normalised by their sum.
        where: A mask that broadcasts to `(..., classes)`, and is True for the possible classes.

    Examples:
        >>> print(f"{Categorical(logits=[20.0, 0.0, -1.0]).log_prob(0):.3e}")
        -2.819e-09
        >>> print(Categorical(probs=[1, 3, 4], where=[True, True, False]).probs)
        [0.25 0.75 0.  ]
    """

    event_ndims = {"logits": 1, "probs": 1, "where": 1}
    _has_wide_rows = True

    def __init__(
        self,
        *,
        logits: ArrayLike | None = None,
        probs: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        exactly_one("Categorical", logits=logits, probs=probs)
        self.store(
            logits=None if logits is None else as_float(logits, "logits"),
            probs=None if probs is None else as_float(probs, "probs"),
        )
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
    def logits(self) -> Array:
        """The logits as they were given, or else the logarithms of `probs`."""
        logits = self.given("logits")
        return self._normalized()[1] if logits is None else logits

    @property
    def log_normalizer(self) -> Array:
        """logsumexp of the possible classes' `logits`, of the batch shape. A z-loss squares it."""
        return _log_normalizer(self)

    def fisher_form(self) -> Callable[[Any], Array] | None:
        if self.given("logits") is None:
            return None
        probs = self.aligned()._rows(working_dtype(self))().normalized()[0]

        def half_variance(change: Categorical) -> Array:
            step = change.logits.astype(probs.dtype)
            return 0.5 * (probs * jnp.square(step - row_sum(probs * step))).sum(-1)

        return half_variance

    @property
    def _values(self) -> Array:
        logits = self.given("logits")
        return self.given("probs") if logits is None else logits

    def _rows(self, dtype: np.dtype) -> Rows:
        form = Probs if self.given("logits") is None else Logits
        return Partial(functools.partial(_read, form, dtype), self._values, self.where)


def _read(
    form: type[ClassWeights], dtype: np.dtype, values: Array, where: Array | None
) -> ClassWeights:
    values = values.astype(dtype)
    return form(values if where is None else jnp.where(where, values, form.impossible))


@jax.jit
def _log_normalizer(q: Categorical) -> Array:
    logits = Categorical(logits=q.logits, where=q.aligned().where)
    dtype = working_dtype(q)
    return softmax.log_normalizer(logits.aligned()._rows(dtype), jnp.zeros((), dtype))
