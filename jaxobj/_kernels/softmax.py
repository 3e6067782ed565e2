"""Entropy, cross-entropy and KL of rows of class weights.

Each function has the same plan. Reductions find a few statistics of each row; the value comes
from those, and the gradient is one more elementwise pass. A barrier on the statistics stops XLA
from keeping the exponentials between the two. A row with no possible class is NaN, and like an
infinite row has zero gradient. A probability that underflows counts as 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.derivatives import constant, refined, times, with_slopes
from jaxobj._kernels.rows import Result, class_index, map_rows, pick, row_sum
from jaxobj._kernels.simplex import ClassWeights
from jaxobj._special.deviance import deviance
from jaxobj._special.series import SERIES_RADIUS, exp_tail

_NARROW = 64  # On shorter rows a CPU computes exp slowly, so it is stored and not repeated.


def label_cross_entropy(
    q: ClassWeights, labels: Array, smoothing: Array | None = None, spread: Array | None = None
) -> Array:
    """−log q[label], mixed with the mean of −log q over the classes in `spread` if smoothed.

    `labels` and `smoothing` have a last axis of size 1. A label of −1 is out of range.
    """
    fixed, index = constant(q), class_index(q.values)
    top = fixed.top()
    at_label = type(q)(pick(fixed.values, jnp.maximum(labels, 0)))
    log_weight, weight = at_label.log_weights(top), at_label.weights(top)
    holed = _without(fixed.weights(top), jnp.maximum(labels, 0))
    others = row_sum(holed)
    total = others + weight
    # If the label is the top, this is log1p(others). If not, the loss is at least log 2.
    log_total = jnp.log1p(others + (weight - 1))
    value = log_total - log_weight

    hit = (index == labels).astype(top.dtype)
    target, floor, terms = hit, jnp.zeros_like(top), []
    if smoothing is not None:
        spread = jnp.ones_like(index, bool) if spread is None else spread
        share = 1 / jnp.maximum(row_sum(spread.astype(top.dtype)), 1)
        mean = share * row_sum(jnp.where(spread, _fresh(fixed, top), 0))
        _, log_probs = q.normalized()
        plain = row_sum(jnp.where(spread | (hit > 0), log_probs, 0) * (hit - share))
        change = refined(plain, log_weight - mean)
        terms = [(smoothing, jnp.where(jnp.isfinite(change), change, 0))]
        value = times(1 - smoothing, value) + times(smoothing, log_total - mean)
        floor = jnp.where(spread, smoothing * share, 0)
        target = (1 - smoothing) * hit + floor

    value = jnp.where(
        total == 0, jnp.nan, jnp.where((labels < 0) & (value == value), jnp.inf, value)
    )
    live = (total != 0) & (labels >= 0) & (value != jnp.inf)
    inverse = jnp.where(live, 1 / total, 0)
    at_hit = (0 if smoothing is None else smoothing) - others * inverse
    if index.shape[-1] > _NARROW:
        top, inverse, at_hit = lax.optimization_barrier(constant((top, inverse, at_hit)))
    weights = fixed.weights(top) if index.shape[-1] > _NARROW else holed
    gap = jnp.where(index == labels, at_hit, weights * inverse) - floor
    terms = [(q.values, q.loss_slope(target, gap)), *terms]
    return _where_live(live, with_slopes(value[..., 0], *terms))


def entropy(p: ClassWeights) -> Array:
    """−Σ p·log p."""

    def statistics(p: ClassWeights, top: Array) -> tuple[Array, Array, Array]:
        rest = _rest(p, top)
        spread = -row_sum(times(p.weights(top), p.log_weights(top)))
        return top, 1 + rest, jnp.log1p(rest) + spread / (1 + rest)

    top, total, value = _statistics(statistics, p)
    costs = refined(-p.normalized()[1], -constant(p).log_weights(top))
    return _finish(value, total == 0, _mean_term(p, top, total, costs))


def cross_entropy(p: ClassWeights, q: ClassWeights) -> Array:
    """−Σ p·log q."""

    def statistics(p: ClassWeights, q: ClassWeights, *tops: Array) -> tuple[_Comparison, Array]:
        both, (weights, _, _) = _compare(p, q, *tops)
        spread = -row_sum(times(weights, q.log_weights(both.q_top)))
        return both, jnp.log1p(_rest(q, both.q_top)) + spread / both.p_total

    both, value = _statistics(statistics, p, q)
    costs = refined(-q.normalized()[1], -constant(q).log_weights(_at_top_of(p, q, both)))
    return _finish_pair(value, p, q, both, costs)


def kl_divergence(p: ClassWeights, q: ClassWeights) -> Array:
    """Σ p·log(p/q), as a sum of deviances, none of which is negative."""

    def statistics(p: ClassWeights, q: ClassWeights, *tops: Array) -> tuple[_Comparison, Array]:
        both, scaled = _compare(p, q, *tops)
        return both, row_sum(deviance(*scaled)) / both.p_total

    both, value = _statistics(statistics, p, q)
    log_ratio = _weights(constant(p), constant(q), both.p_top, _at_top_of(p, q, both))[2]
    costs = refined(p.normalized()[1] - q.normalized()[1], -log_ratio)
    return _finish_pair(value, p, q, both, costs)


class _Comparison(NamedTuple):
    p_top: Array
    q_top: Array
    p_total: Array
    empty: Array
    gap: Array  # q − p for each class


def _statistics(function: Callable[..., Result], *rows: ClassWeights) -> Result:
    """`function(*rows, *tops)`. Finding the tops first spares a copy of each tile."""
    rows = constant(rows)
    return lax.optimization_barrier(map_rows(function, *rows, *(x.top() for x in rows)))


def _fresh(rows: ClassWeights, top: Array) -> Array:
    """The log-weights, computed anew: sharing them between two sums would store them."""
    return rows.log_weights(lax.optimization_barrier(top))


def _without(weights: Array, labels: Array) -> Array:
    """The weights, with 0 at the label."""
    index = class_index(weights)
    if not _NARROW < index.shape[-1] <= 2**24:
        return jnp.where(index == labels, 0, weights)
    # On a CPU, XLA fuses arithmetic into a sum, but not `where`. Floats count exactly to 2²⁴.
    return weights * jnp.minimum(
        jnp.abs(index.astype(weights.dtype) - labels.astype(weights.dtype)), 1
    )


def _rest(rows: ClassWeights, top: Array) -> Array:
    """The sum of the weights but one top's: −1 if no class is possible."""
    weights = rows.weights(top)
    tied = jnp.floor(weights)
    return row_sum(weights - tied) + (row_sum(tied) - 1)


def _weights(
    p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array
) -> tuple[Array, Array, Array]:
    if type(p) is type(q):
        return p.compare(p_top, q, q_top)
    return p.weights(p_top), q.weights(q_top), q.log_weights(q_top) - p.log_weights(p_top)


def _gap(p: Array, q: Array, u: Array) -> Array:
    """q − p, given u = log(q/p)."""
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, p * (u + exp_tail(u)), q - p)


def _compare(
    p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array
) -> tuple[_Comparison, tuple[Array, Array, Array]]:
    """Also returns p's weights, q's scaled to the same total, and the log of their ratio."""
    p_weights, q_weights, log_ratio = _weights(p, q, p_top, q_top)
    p_total, q_total = row_sum(p_weights), row_sum(q_weights)
    # The rounding of the two totals can exceed the whole difference between close rows.
    growth = row_sum(_gap(p_weights, q_weights, log_ratio)) / p_total
    shift = jnp.where(jnp.abs(growth) < 0.5, jnp.log1p(growth), jnp.log(q_total / p_total))
    scaled = p_weights, q_weights * (p_total / q_total), log_ratio - shift
    empty = (p_total == 0) | (q_total == 0)
    gap = jnp.where(empty, 0, _gap(*scaled) * (1 / p_total))
    return _Comparison(p_top, q_top, p_total, empty, gap), scaled


def _at_top_of(p: ClassWeights, q: ClassWeights, both: _Comparison) -> Array:
    """q's entry for p's most likely class."""
    return constant(type(q)(jnp.where(p.values == both.p_top, q.values, -jnp.inf)).top())


def _mean_term(p: ClassWeights, top: Array, total: Array, costs: Array) -> tuple[Array, Array]:
    """The slope in `p` of Σ p·costs. It is 0 at a class whose cost is infinite.

    The costs must be 0 at p's top, so that a confident row's mean is a sum of small terms.
    """
    weights = constant(p).weights(top)
    probs = refined(p.normalized()[0], weights / jnp.where(total == 0, 1, total))
    finite = jnp.isfinite(costs)
    costs = jnp.where(finite, costs, 0)
    centred = jnp.where(finite, costs - row_sum(probs * costs), 0)
    return p.values, p.mean_slope(probs, centred)


def _finish_pair(
    value: Array, p: ClassWeights, q: ClassWeights, both: _Comparison, costs: Array
) -> Array:
    in_p = _mean_term(p, both.p_top, both.p_total, costs)
    return _finish(value, both.empty, in_p, (q.values, q.loss_slope(p.normalized()[0], both.gap)))


def _finish(value: Array, empty: Array, *terms: tuple[Array, Array]) -> Array:
    value = jnp.where(empty, jnp.nan, value)
    return _where_live(~empty & (value != jnp.inf), with_slopes(value[..., 0], *terms))


def _where_live(live: Array, value: Array) -> Array:
    """Stops the gradient of the other rows, whose slopes are finite but meaningless."""
    return jnp.where(live[..., 0], value, constant(value))
