"""The logarithm of a weighted mean of exponentials, with accurate derivatives."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.derivatives import constant, divide, refined, times, with_slopes
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.series import exp_minus_one

LARGEST_EXPONENT = 80
"""Derivatives are capped at e to this power, since a zero weight cannot remove an infinite one."""


def normalized_weights(logits: Array | None, probs: Array | None) -> Array:
    """Weights that add up to 1 on the last axis, from either form."""
    if logits is None:
        assert probs is not None
        weights = NON_NEGATIVE.or_nan(probs)
    else:
        weights = exp(logits - constant(logits.max(-1, keepdims=True)))
    return divide(weights, _sum(weights))


def log_mix(each: Array, logits: Array | None, probs: Array | None, masses: bool = True) -> Array:
    """log Σ weights·exp(each) over the last axis, for weights given as `logits` or as `probs`.

    `masses` says that exp(each) may be probabilities, whose mean may be close to 1.
    """
    weights = normalized_weights(logits, probs)
    present = weights != 0 if logits is None else logits != -jnp.inf
    counted = constant(jnp.where(present, each, -jnp.inf))
    invalid = jnp.isnan(counted).any(-1, keepdims=True)  # A long `max` may drop a NaN.
    shift = jnp.where(invalid, jnp.nan, counted.max(-1, keepdims=True))
    finite = jnp.isfinite(shift)
    offsets = jnp.where(finite, jnp.where(jnp.isnan(each), -jnp.inf, each - shift), 0)
    if logits is None:
        ratios = exp(jnp.minimum(offsets, LARGEST_EXPONENT))
        total = _sum(weights * ratios)
        ratios, value = divide(ratios, total), shift + jnp.log(total)
        shares, excess = weights * ratios, ratios - 1
    else:
        # Shift the two separately, so that a huge value of one does not round away the other.
        scores = logits - constant(logits).max(-1, keepdims=True)
        joint = jnp.where(present, scores + offsets, -jnp.inf)
        top = constant(joint).max(-1, keepdims=True)
        terms = exp(joint - top)
        value = shift + top + jnp.log(_sum(terms) / _sum(exp(scores)))
        shares = terms / _sum(terms)
        excess = shares - weights
    if masses:
        lost = _sum(times(weights, exp_minus_one(each, exp(each))))
        value = jnp.where(jnp.abs(lost) < 0.5, jnp.log1p(lost), value)
        close = expm1(each - value) * (1 if logits is None else weights)
        excess = refined(excess, jnp.where(jnp.abs(each - value) < 0.5, close, excess))
    if logits is None:
        assert probs is not None
        in_weights = probs, divide(_top_from_rest(excess, weights, weights), _sum(probs))
    else:
        in_weights = logits, _top_from_rest(excess, weights, 1)
    # Invalid weights have a NaN gradient. A component's own gradients say whether it is invalid.
    has_gradient = finite | jnp.isnan(_sum(weights))
    return with_slopes(value[..., 0], (each, shares), in_weights, where=has_gradient)


def _sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def _top_from_rest(grads: Array, weights: Array, scale: Array | int) -> Array:
    """The gradient for a weight near 1 cancels. So derive it from Σ scale·gradients = 0."""
    dominant = weights > 0.75
    rest = _sum(jnp.where(dominant, 0, scale * grads))
    return jnp.where(dominant, -rest / jnp.where(dominant, scale, 1), grads)
