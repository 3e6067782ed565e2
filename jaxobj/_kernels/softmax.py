"""Functions of one row: the cross-entropy of a label, the entropy and the log-normaliser."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined, times
from jaxobj._kernels.platform import for_next_pass, pick
from jaxobj._kernels.reductions import (
    log_total,
    plain_scale_without,
    scale_of,
    scale_without,
    weights_without,
)
from jaxobj._kernels.rows import Rows, finish, gradient_of_mean, mean_of, statistics
from jaxobj._kernels.simplex import Scale, class_index, row_sum


def label_cross_entropy(
    rows: Rows, labels: Array, smoothing: Array | None = None, spread: Array | None = None
) -> Array:
    """−log q[label], mixed with the mean of −log q over the classes in `spread` if smoothed.

    `labels` and `smoothing` have a last axis of size 1. A label of −1 is out of range.
    """

    def reduce(rows: Rows, labels: Array, spread: Array | None) -> tuple[Array, ...]:
        q = rows()
        # The sum of the logarithms needs the top, and shares the second of two plain passes.
        top, others = (scale_without if smoothing is None else plain_scale_without)(q, labels)
        logs = q.log_weights(top)
        return top, others, row_sum(logs if spread is None else jnp.where(spread, logs, 0))

    q, inside = rows(), jnp.maximum(labels, 0)
    top, others, sum_of_logs = statistics(reduce, rows, inside, spread)
    at_label = type(q)(pick(constant(q.values), inside))
    # An accelerator's x / x need not be exactly 1.
    weight = jnp.where(at_label.values == top, 1, at_label.weights(top))
    log_weight = at_label.log_weights(top)
    # If the label is the top, this is log1p(others). If not, the loss is at least log 2.
    log_total = jnp.log1p(others + (weight - 1))
    value, hit = log_total - log_weight, class_index(q.values) == labels

    target, floor, at_hit, gradients = hit.astype(top.dtype), 0, 0, []
    if smoothing is not None:
        spread = jnp.ones_like(class_index(q.values), bool) if spread is None else spread
        share = 1 / jnp.maximum(row_sum(spread.astype(top.dtype)), 1)
        mean = share * sum_of_logs
        plain = row_sum(jnp.where(spread | hit, q.normalized()[1], 0) * (target - share))
        change = refined(plain, log_weight - mean)
        gradients = [(smoothing, jnp.where(jnp.isfinite(change), change, 0))]
        value = times(1 - smoothing, value) + times(smoothing, log_total - mean)
        floor, at_hit = jnp.where(spread, smoothing * share, 0), smoothing
        target = (1 - smoothing) * target + floor

    scale = for_next_pass(Scale(top, others + weight))
    probs = weights_without(constant(q), scale.top, inside) * scale.inverse
    gap = jnp.where(hit, at_hit - others * scale.inverse, probs) - floor
    infinite = (value == jnp.inf) | ((labels < 0) & (value == value))
    gradient = q.values, q.loss_gradient(target, gap, scale)
    return finish(value, scale.total == 0, infinite, gradient, *gradients)


def entropy(rows: Rows) -> Array:
    """−Σ p·log p."""

    def reduce(rows: Rows) -> tuple[Scale, Array, Array]:
        p = rows()
        scale = scale_of(p)
        return scale, log_total(p, scale), mean_of(-p.log_weights(scale.top), p, scale)

    p, (scale, logarithm, mean) = rows(), statistics(reduce, rows)
    scale = for_next_pass(scale)
    centred = -constant(p).log_weights(scale.top) - mean
    gradient = gradient_of_mean(p, scale, -p.normalized()[1], centred)
    return finish(logarithm + mean, scale.total == 0, False, gradient)


def log_normalizer(rows: Rows, unit: Array) -> Array:
    """The logarithm of each row's total weight, on the scale where the entry `unit` weighs 1.

    It is −inf, with zero gradient, if no class is possible. `unit` is a constant.
    """

    def reduce(rows: Rows) -> tuple[Scale, Array]:
        q = rows()
        return (scale := scale_of(q)), log_total(q, scale)

    q, (scale, logarithm) = rows(), statistics(reduce, rows)
    scale = for_next_pass(scale)
    probs = constant(q).weights(scale.top) * scale.inverse
    gradient = q.loss_gradient(jnp.zeros_like(logarithm), probs, scale)
    value = type(q)(scale.top).log_weights(unit) + logarithm
    return -finish(-value, jnp.zeros_like(value, bool), scale.total == 0, (q.values, -gradient))


def first_top(rows: Rows) -> Array:
    """The first class of the greatest weight; −1 if none is possible, or the row holds a NaN."""

    def reduce(rows: Rows) -> Array:
        q = rows()
        index = class_index(q.values)  # On a CPU, argmax is several times slower than two passes.
        places = jnp.where(q.values == q.top(), index, index.shape[-1])
        first = jnp.where(jnp.isnan(q.values), -1, places).min(-1, keepdims=True)
        return jnp.where(first == index.shape[-1], -1, first)

    return statistics(reduce, rows)[..., 0]
