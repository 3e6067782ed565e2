"""The empirical distribution of a data set."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import as_array, working_dtype
from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.derivatives import constant, divide_or_zero, refined, times
from jaxobj._core.reduction import as_weights, per_count, total_weight, weighted_sum
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import deviance, magnitude
from jaxobj._special.elementary import exp
from jaxobj.distributions.base import Distribution, on_support
from jaxobj.distributions.bernoulli import Bernoulli
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import class_entropy, class_kl
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Empirical(Distribution):
    """The distribution that puts equal mass on each sample. Equal samples are one outcome.

    Its cross-entropy with any `q` is the mean NLL of the samples, so draws from P estimate
    H(P, Q) for any two distributions.

    Args:
        samples: The samples, on the first axis.
        sample_weight: A frequency or a boolean for each sample.

    Examples:
        >>> from jaxobj import entropy
        >>> print(f"{entropy(Empirical([3, 3, 5, 8]), base=2):.2f}")
        1.50
    """

    discrete = True

    @property
    def event_ndims(self) -> Mapping[str, int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return {"samples": self.samples.ndim, "sample_weight": 1}

    def __init__(self, samples: ArrayLike, *, sample_weight: ArrayLike | None = None) -> None:
        self.samples = as_array(samples, "samples")
        if not self.samples.ndim or not self.samples.size:
            raise ValueError(
                f"samples has shape {self.samples.shape}. Put one or more on the first axis."
            )
        self.sample_weight = as_weights(sample_weight, self.samples.shape[:1])

    @property
    def event_shape(self) -> Shape:
        return self.samples.shape[1:]

    def aligned(self, dtype: np.dtype | None = None, rank: int | None = None) -> Self:
        return jax.tree.map(lambda x: self._cast(x, dtype or working_dtype(self)), self)

    def check_pair(self, q: Any) -> None:
        if not hasattr(q, "batch_shape") or not hasattr(q, "event_shape"):
            return
        whole = (*q.batch_shape, *q.event_shape)
        if self.event_shape != whole:
            raise ValueError(
                f"Each sample has shape {self.event_shape}, but must have q's whole shape, "
                f"{whole}. For one target for each of a batch of predictions, use nll(q, targets)."
            )

    def log_density(self, x: Array) -> Array:
        batch = x.shape[: x.ndim - len(self.event_shape)]
        queries = x.reshape(math.prod(batch), math.prod(self.event_shape))
        masses, outcome = self._masses(queries)
        log_prob = Categorical(probs=masses)._rows(()).normalized()[1][outcome[len(self.samples) :]]
        missing = jnp.isnan(queries).any(-1) | (masses == 0).all()
        return on_support(log_prob, (log_prob != -jnp.inf) & ~missing, missing).reshape(batch)

    def _masses(self, queries: Array | None = None) -> tuple[Array, Array]:
        """The total weight of each outcome, and the outcome of each sample and query.

        Outcomes are numbered below the number of rows; numbers that are not used have weight 0.
        """
        rows, dtype = self.samples.reshape(len(self.samples), -1), working_dtype(self)
        weights = jnp.ones(len(rows), dtype) if self.sample_weight is None else self.sample_weight
        weights = NON_NEGATIVE.or_nan(weights.astype(dtype))
        weights = jnp.where(jnp.isnan(rows).any(-1) & (weights != 0), jnp.nan, weights)
        if queries is not None:
            with jax.numpy_dtype_promotion("standard"):
                rows = jnp.concatenate([rows, queries])
            weights = jnp.pad(weights, (0, len(queries)))
        outcome = _number_rows(constant(rows))
        return _sum_by(outcome, weights), outcome


@register_entropy(Empirical)
def _entropy(p: Empirical) -> Array:
    return class_entropy(Categorical(probs=p._masses()[0]))


@register_cross_entropy(Empirical, object)
def _cross_entropy(p: Empirical, q: Any) -> Array:
    samples, weights, count = p.samples, p.sample_weight, len(p.samples)
    if weights is not None and not isinstance(q, Distribution):
        # Another library's gradient may be NaN at padding, but is not at a real sample.
        kept = (weights != 0).reshape(count, *(1,) * len(p.event_shape))
        real = jnp.where(kept.any(), samples[jnp.argmax(kept)], jnp.ones_like(samples[0]))
        samples = jnp.where(kept, samples, constant(real)[None])
    log_prob = jnp.asarray(q.log_prob(samples))
    one = jax.eval_shape(q.log_prob, samples[0]).shape
    if log_prob.shape != (count, *one) or one != p.event_shape[: len(one)]:
        raise ValueError(
            f"Each sample has shape {p.event_shape}, but q scores one with shape {one}. "
            "For one target for each of a batch of predictions, use nll(q, targets)."
        )
    total = total_weight(jnp.zeros(count, working_dtype(log_prob)), weights)
    if weights is not None:
        weights = weights.reshape(count, *(1,) * len(one))
    return per_count(weighted_sum(-log_prob, weights, axis=0), total, None)


@register_kl(Empirical, Distribution)
def _kl_divergence(p: Empirical, q: Distribution) -> Array | None:
    if not q.discrete or q.batch_shape:
        return None
    masses, outcome = p._masses()
    values = jnp.zeros_like(p.samples).at[outcome].set(p.samples)
    whole = isinstance(q, Empirical) or (values == jnp.floor(values)) | (masses == 0)
    log_q = q.log_prob(values)
    own = magnitude(divide_or_zero(masses.astype(log_q.dtype), masses.astype(log_q.dtype).sum()))
    seen = own.value != 0
    u = jnp.where(seen, log_q, 0) - jnp.where(seen, own.log, 0)
    plain = -times(own.value, u).sum()
    if isinstance(q, Categorical | Bernoulli):
        accurate = _finite_divergence(masses.astype(log_q.dtype), values, q)
    else:
        # The deviances of the outcomes seen, and q's mass on all the others.
        q_seen = jnp.where(seen, exp(log_q), 0)
        accurate = deviance(own.value, q_seen, u).sum() + jnp.maximum(1 - q_seen.sum(), 0)
    value = jnp.where(jnp.isfinite(plain), refined(plain, accurate), constant(plain))
    return jnp.where(jnp.all(whole) & seen.any(), value, jnp.nan)


def _finite_divergence(masses: Array, values: Array, q: Categorical | Bernoulli) -> Array:
    """The KL where the outcomes can be listed, so that the unseen ones need no subtraction."""
    if isinstance(q, Bernoulli) and q.logits is not None:
        q = Categorical(logits=jnp.stack([q._coin.failure.log, q._coin.success.log]))
    elif isinstance(q, Bernoulli):
        q = Categorical(probs=jnp.stack([q._coin.failure.value, q._coin.success.value]))
    counts = jnp.zeros(q.num_classes, masses.dtype)
    return class_kl(Categorical(probs=counts.at[values.astype(int)].add(masses, mode="drop")), q)


def _number_rows(rows: Array) -> Array:
    """Gives equal rows equal numbers, by one sort for each column."""

    def refine(number: Array, column: Array) -> tuple[Array, None]:
        position = jnp.arange(len(column), dtype=jnp.int32)
        number, column, position = lax.sort((number, column, position), num_keys=2)
        new = (number != jnp.roll(number, 1)) | (column != jnp.roll(column, 1))
        return number.at[position].set(jnp.cumsum(new.at[0].set(False), dtype=jnp.int32)), None

    return lax.scan(refine, jnp.zeros(len(rows), jnp.int32), rows.T)[0]


def _sum_by(group: Array, weights: Array) -> Array:
    """Sums the weights of each group pairwise: added one by one, a million lose three digits."""
    group, weights = lax.sort((group, weights), num_keys=1)

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], b[1] + jnp.where(a[0] == b[0], a[1], 0)

    running = lax.associative_scan(combine, (group, weights))[1]
    last = jnp.append(group[1:] != group[:-1], True)
    return jnp.zeros_like(weights).at[group].add(jnp.where(last, running, 0))
