"""The empirical distribution of a data set."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import as_exact, is_float, rounding, working_dtype
from jaxobj._core.checks import NON_NEGATIVE, require_one_index
from jaxobj._core.derivatives import constant, divide_or_zero, refined, times
from jaxobj._core.reduction import as_weights, per_count, total_weight, weighted_sum
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import deviance, magnitude
from jaxobj._special.elementary import exp, larger
from jaxobj._special.exact import as_pair
from jaxobj.distributions.base import Distribution, on_support, statistic
from jaxobj.distributions.bernoulli import Bernoulli
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import class_entropy, class_kl
from jaxobj.distributions.padding import is_built_in, replace_padding
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Empirical(Distribution):
    """The distribution that puts equal mass on each sample. Equal samples are one outcome.

    log_prob(x) = log(the weight of the samples equal to x / the total weight).

    Its cross-entropy with any `q` is the mean NLL of the samples. So for any two distributions, an
    `Empirical` of samples from P gives an estimate of H(P, Q).

    Args:
        samples: The samples, of shape (n, *event_shape).
        sample_weight: A frequency or a boolean for each sample, of shape (n,).

    Examples:
        >>> from jaxobj import entropy
        >>> print(f"{entropy(Empirical([3, 3, 5, 8]), base=2):.2f}")
        1.50
    """

    discrete = True
    static_fields = ("_ndim",)

    @property
    def event_ndims(self) -> Mapping[str, int]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return {"samples": self.samples.ndim, "sample_weight": 1}

    def __init__(self, samples: ArrayLike, *, sample_weight: ArrayLike | None = None) -> None:
        require_one_index({"samples": samples, "sample_weight": sample_weight})
        self.samples = _as_samples(samples)
        if not self.samples.ndim or not self.samples.size:
            raise ValueError(
                f"samples has shape {self.samples.shape}. Put one or more on the first axis."
            )
        self.sample_weight = as_weights(sample_weight, self.samples.shape[:1])
        self._ndim = self.samples.ndim

    @property
    def batch_shape(self) -> Shape:
        if self.samples.ndim > self._ndim:  # The new axis would be mistaken for the sample axis.
            raise ValueError("This is a batch of empirical distributions. Use it inside jax.vmap.")
        return ()

    @property
    def event_shape(self) -> Shape:
        return self.samples.shape[1:]

    def aligned(self, dtype: np.dtype | None = None, rank: int | None = None) -> Self:
        return jax.tree.map(lambda x: self._cast(x, dtype or working_dtype(self)), self)

    def check_pair(self, q: Any) -> None:
        _ = self.batch_shape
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
        log_prob = Categorical(probs=masses).log_prob(outcome[self.samples.shape[0] :])
        missing = jnp.isnan(queries).any(-1) | (masses == 0).all()
        return on_support(log_prob, (log_prob != -jnp.inf) & ~missing, missing).reshape(batch)

    def draw(self, key: Array, shape: Shape) -> Array:
        count = self.samples.shape[0]
        if self.sample_weight is None:
            return self.samples[jax.random.randint(key, shape, 0, count)]
        weights = NON_NEGATIVE.or_nan(self._as_float(self.sample_weight))
        drawn = self.samples[Categorical(probs=weights).sample(key, shape)]
        return jnp.where(weights.sum() > 0, drawn, jnp.nan if is_float(drawn) else -1)

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._average(self._as_float(self.samples))

    @property
    @statistic
    def variance(self) -> Array:
        """The variance of each coordinate, with no correction for the size of the sample."""
        offsets = self._as_float(self.samples) - self.mean[None]
        return self._average(offsets * offsets) - self._average(offsets) ** 2

    @property
    @statistic
    def mode(self) -> Array:
        """The sample of most weight; the first at a tie."""
        masses, outcome = self._masses()
        return self.samples[jnp.argmax(masses[outcome])]

    def _average(self, values: Array) -> Array:
        """The weighted mean over the samples, which are on the first axis."""
        weights, count = self.sample_weight, self.samples.shape[0]
        total = total_weight(jnp.zeros(count, working_dtype(values)), weights)
        if weights is not None:
            weights = weights.reshape(count, *(1,) * (values.ndim - 1))
        return per_count(weighted_sum(values, weights, axis=0), total, None)

    def _masses(self, queries: Array | None = None) -> tuple[Array, Array]:
        """The total weight of each outcome, and the outcome of each sample and query.

        Outcomes are numbered below the number of rows; numbers that are not used have weight 0.
        """
        rows, dtype = self.samples.reshape(self.samples.shape[0], -1), working_dtype(self)
        weights = (
            jnp.ones(rows.shape[0], dtype) if self.sample_weight is None else self.sample_weight
        )
        weights = NON_NEGATIVE.or_nan(weights.astype(dtype))
        weights = jnp.where(jnp.isnan(rows).any(-1) & (weights != 0), jnp.nan, weights)
        if queries is not None:
            if rows.dtype != queries.dtype:  # A common type might round the integers.
                rows, queries = (jnp.hstack(as_pair(x, dtype)) for x in (rows, queries))
            rows = jnp.concatenate([rows, queries])
        outcome = _number_rows(constant(rows))
        return _sum_by(outcome[: weights.shape[0]], weights, rows.shape[0]), outcome


@register_entropy(Empirical)
def _entropy(p: Empirical) -> Array:
    return class_entropy(Categorical(probs=p._masses()[0]))


@register_cross_entropy(Empirical, object)
def _cross_entropy(p: Empirical, q: Any) -> Array:
    samples, weights, count = p.samples, p.sample_weight, p.samples.shape[0]
    one = jax.eval_shape(q.log_prob, samples[0]).shape
    if one != p.event_shape[: len(one)] or jax.eval_shape(q.log_prob, samples).shape != (
        count,
        *one,
    ):
        raise ValueError(
            f"Each sample has shape {p.event_shape}, but q scores one with shape {one}. "
            "For one target for each of a batch of predictions, use nll(q, targets)."
        )
    if weights is not None and not is_built_in(q):
        kept = jnp.broadcast_to((weights != 0).reshape(count, *(1,) * len(one)), (count, *one))
        samples = replace_padding(q, samples, kept)
    return p._average(-jnp.asarray(q.log_prob(samples)))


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
        accurate = deviance(own.value, q_seen, u).sum() + _unseen_mass(p, q, q_seen.sum())
    value = jnp.where(jnp.isfinite(plain), refined(plain, accurate), constant(plain))
    return jnp.where(jnp.all(whole) & seen.any(), value, jnp.nan)


def _as_samples(given: ArrayLike) -> Array:
    samples = as_exact(given, "samples")
    if is_float(samples) and (lost := rounding(given, "samples")) is not None and lost.any():
        whole = np.asarray(given, float)
        whole = np.unique(whole[whole == np.floor(whole)])
        if len(np.unique(whole.astype(lost.dtype))) < len(whole):
            raise ValueError(
                "samples holds whole numbers that float32 cannot tell apart. Subtract an origin, "
                'or turn on x64 with jax.config.update("jax_enable_x64", True).'
            )
    return samples


def _unseen_mass(p: Empirical, q: Distribution, seen: Array) -> Array:
    """q's probability of the outcomes that `p` lacks. 1 − `seen` cancels, so they are summed."""
    p, q = constant((p, q))
    if isinstance(q, Empirical):
        return q._average((p.log_prob(q.samples) == -jnp.inf).astype(seen.dtype))
    rest = larger(1 - seen, 0)
    if p.event_shape:
        return rest
    # If that probability is small, the samples are nearly consecutive, and lie inside this window.
    half_width = p.samples.shape[0] + 64
    counts = p.mode.astype(int) + jnp.arange(-half_width, half_width)
    masses = exp(q.log_prob(counts))
    summed = jnp.where(p.log_prob(counts) == -jnp.inf, masses, 0).sum()
    return jnp.where(jnp.abs(summed - rest) < 4 * jnp.finfo(rest.dtype).eps, summed, rest)


def _finite_divergence(masses: Array, values: Array, q: Categorical | Bernoulli) -> Array:
    """The KL where the outcomes can be listed, so that the unseen ones need no subtraction."""
    if isinstance(q, Bernoulli) and q._coin.is_logit:
        q = Categorical(logits=jnp.stack([q._coin.failure.log, q._coin.success.log]))
    elif isinstance(q, Bernoulli):
        q = Categorical(probs=jnp.stack([q._coin.failure.value, q._coin.success.value]))
    counts = jnp.zeros(q.num_classes, masses.dtype)
    return class_kl(Categorical(probs=counts.at[values.astype(int)].add(masses, mode="drop")), q)


def _number_rows(rows: Array) -> Array:
    """Gives equal rows equal numbers, by one sort for each column."""

    def refine(number: Array, column: Array) -> tuple[Array, None]:
        position = jnp.arange(column.shape[0], dtype=jnp.int32)
        number, column, position = lax.sort((number, column, position), num_keys=2)
        new = (number != jnp.roll(number, 1)) | (column != jnp.roll(column, 1))
        return number.at[position].set(jnp.cumsum(new.at[0].set(False), dtype=jnp.int32)), None

    return lax.scan(refine, jnp.zeros(rows.shape[0], jnp.int32), rows.T)[0]


def _sum_by(group: Array, weights: Array, count: int) -> Array:
    """Sums the weights of each group pairwise. A running sum of a million loses three digits."""
    group, weights = lax.sort((group, weights), num_keys=1)

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], b[1] + jnp.where(a[0] == b[0], a[1], 0)

    running = lax.associative_scan(combine, (group, weights))[1]
    last = jnp.append(group[1:] != group[:-1], True)
    return jnp.zeros(count, weights.dtype).at[group].add(jnp.where(last, running, 0))
