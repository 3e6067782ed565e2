"""The kernels of two rows, p and q: the cross-entropy, the KL and Jensen and Shannon's divergence.

Both rows have a top of weight 1, so close rows have close weights. Their difference is summed
directly, because the rounding of the two totals can exceed the whole of it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import softplus

from jaxobj._core.branches import any_in_batch
from jaxobj._core.derivatives import constant, refined, times
from jaxobj._kernels.platform import afresh
from jaxobj._kernels.reductions import both_scales, entry_at_top, row_sums
from jaxobj._kernels.rows import Rows, Slope, finish, mean_of, rest_of, slope_of_mean, statistics
from jaxobj._kernels.simplex import NEAR_TOP, ClassWeights, Scale, row_sum
from jaxobj._special.deviance import magnitude
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.series import SERIES_RADIUS, exp_tail

_REACH = 3  # From this log-ratio on, a deviance barely magnifies the rounding of the weights.
_MOST_CANCELLATION = 16  # A KL keeps five digits if it is at least this part of its sum.


class _Pair(NamedTuple):
    """The statistics that compare two rows."""

    p: Scale
    q: Scale
    growth: Array  # q's total over p's, less 1
    infinite: Array  # q rules out a class that p allows.
    pivot: Array  # q's entry for p's likeliest class

    @property
    def empty(self) -> Array:
        return (self.p.total == 0) | (self.q.total == 0)

    @property
    def close(self) -> Array:
        return jnp.abs(self.growth) < 0.5

    def log_ratio(self, p: ClassWeights, q: ClassWeights) -> Array:
        """log(q/p), of the normalised probabilities."""
        shift = jnp.where(self.close, jnp.log1p(self.growth), jnp.log(self.q.total / self.p.total))
        return _log_ratio(p, q, self.p.top, self.q.top) - shift


def cross_entropy(p_rows: Rows, q_rows: Rows) -> Array:
    """−Σ p·log q."""

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Array:
        return -q.log_weights(type(q)(pair.pivot).top())

    def reduce(p_rows: Rows, q_rows: Rows) -> tuple[_Pair, Array, Array]:
        p, q = p_rows(), q_rows()
        top = q.top()
        rest = rest_of(q.weights(top))
        pair = _compare(p, q, Scale(top, 1 + rest))
        weights = p.weights(pair.p.top)
        spread = -row_sum(jnp.where(weights == 0, 0, weights * q.log_weights(top)))
        mean = mean_of(costs(p, q, pair), weights, pair.p.total)
        return pair, jnp.log1p(rest) + spread / pair.p.total, mean

    p, q, (pair, value, mean) = p_rows(), q_rows(), statistics(reduce, p_rows, q_rows)
    pair = _afresh(pair)
    centred = costs(*constant((p, q)), pair) - mean
    in_p = slope_of_mean(p, pair.p, -q.normalized()[1], centred)
    return finish(value, pair.empty, pair.infinite, in_p, _slope_in_q(p, q, pair))


def kl_divergence(p_rows: Rows, q_rows: Rows) -> Array:
    """Σ p·log(p/q), as a sum of deviances, none of which is negative."""

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Array:
        return -_log_ratio(p, q, pair.p.top, type(q)(pair.pivot).top())

    def reduce(p_rows: Rows, q_rows: Rows) -> tuple[_Pair, Array, Array]:
        p, q = p_rows(), q_rows()
        own, other, pivot = both_scales(p, q)
        own, other = afresh((own, other))
        rough = jnp.log(other.total / own.total)
        rough = jnp.where(jnp.abs(rough) < 8 * jnp.finfo(rough.dtype).eps, 0, rough)
        shift, value, excess = _divergence(p, q, own, other, rough)
        # Only rows that differ by little more than their rounding take a second pass.
        shift, value, _ = lax.cond(
            any_in_batch((excess > _MOST_CANCELLATION * value).any()),
            lambda: _divergence(p_rows(), q_rows(), own, other, shift),
            lambda: (shift, value, excess),
        )
        pair = _Pair(own, other, expm1(shift), value == jnp.inf, pivot)
        return pair, value, mean_of(costs(p, q, pair), p.weights(own.top), own.total)

    p, q, (pair, value, mean) = p_rows(), q_rows(), statistics(reduce, p_rows, q_rows)
    pair = _afresh(pair)
    centred = costs(*constant((p, q)), pair) - mean
    in_p = slope_of_mean(p, pair.p, p.normalized()[1] - q.normalized()[1], centred)
    return finish(value, pair.empty, pair.infinite, in_p, _slope_in_q(p, q, pair))


def js_divergence(p_rows: Rows, q_rows: Rows, weight: Array) -> Array:
    """weight·KL(p‖m) + (1 − weight)·KL(q‖m), where m is the mixture of p and q by those weights."""
    shares = weight, 1 - weight
    (own, in_p), (other, in_q) = (
        _to_mixture(p_rows, q_rows, *shares),
        _to_mixture(q_rows, p_rows, *shares[::-1]),
    )
    change = own - other
    value = times(shares[0], own) + times(shares[1], other)
    in_weight = weight, jnp.where(jnp.isfinite(change), change, 0)
    empty = (own == -1) | (other == -1)
    return finish(value, empty, False, in_p, in_q, in_weight)


def _to_mixture(p_rows: Rows, q_rows: Rows, own: Array, other: Array) -> tuple[Array, Slope]:
    """KL(p‖m) for m = own·p + other·q, which is −1 if a row is empty, and the JS's slope in p."""

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair, own: Array, other: Array) -> Array:
        """log(p/m), less its value at p's top."""
        u, at_top = pair.log_ratio(p, q), pair.log_ratio(type(p)(pair.p.top), type(q)(pair.pivot))
        # Where q is far below p, log(m/p) is log(own) to many digits, so leave that out.
        odds = jnp.log(other / own)
        apart = softplus(at_top + odds) - softplus(u + odds)
        return jnp.where(at_top < -1, apart, _lift(at_top, own, other) - _lift(u, own, other))

    def reduce(p_rows: Rows, q_rows: Rows, *shares: Array) -> tuple[_Pair, Array, Array]:
        p, q = p_rows(), q_rows()
        pair = _afresh(_compare(p, q))
        weights = p.weights(pair.p.top)
        scaled = q.weights(pair.q.top) * (pair.p.total / pair.q.total)
        mixed = shares[0] * weights + shares[1] * scaled
        value = (
            row_sum(_deviances(weights, mixed, _lift(pair.log_ratio(p, q), *shares))[1])
            / pair.p.total
        )
        return pair, value, mean_of(costs(p, q, pair, *shares), weights, pair.p.total)

    p, q = p_rows(), q_rows()
    pair, value, mean = statistics(reduce, p_rows, q_rows, own, other)
    pair = _afresh(pair)
    probs, log_probs = p.normalized()
    plain = log_probs - magnitude(own * probs + other * q.normalized()[0]).log
    centred = costs(*constant((p, q)), pair, *constant((own, other))) - mean
    values, slope = slope_of_mean(p, pair.p, plain, centred)
    value = refined(row_sum(probs * jnp.where(jnp.isfinite(plain), plain, 0)), value)
    return jnp.where(pair.empty, -1, value), (values, own * slope)


def _lift(u: Array, own: Array, other: Array) -> Array:
    """log(own + other·eᵘ), for shares that add up to 1."""
    change, far = other * expm1(u), jnp.logaddexp(jnp.log(own), jnp.log(other) + u)
    return jnp.where(other == 0, 0, jnp.where(jnp.abs(change) < 0.5, jnp.log1p(change), far))


def _compare(p: ClassWeights, q: ClassWeights, q_scale: Scale | None = None) -> _Pair:
    p_top = p.top()
    if q_scale is None:
        q_scale = Scale(top := q.top(), row_sum(q.weights(top)))
    weights = p.weights(p_top)
    total, gaps = row_sum(weights), _gaps(p, q, p_top, q_scale.top)
    # The same sum flags an infinite row, so that a gradient needs none of the value's.
    ruled_out = (q.values == q.impossible) & (weights > 0)
    growth = row_sum(jnp.where(ruled_out, jnp.inf, gaps)) / total
    pivot = entry_at_top(p, p_top, q)
    return _Pair(Scale(p_top, total), q_scale, growth, growth == jnp.inf, pivot)


def _afresh(pair: _Pair) -> _Pair:
    """Each field apart, so that a pass waits only for those that it reads."""
    return pair._replace(p=afresh(pair.p), q=afresh(pair.q))


def _log_ratio(p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array) -> Array:
    """log(q's weights / p's)."""
    if type(p) is type(q):
        return p.log_ratio(p_top, q, q_top)
    return q.log_weights(q_top) - p.log_weights(p_top)


def _gaps(p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array) -> Array:
    """q's weights less p's."""
    own, other = p.weights(p_top), q.weights(q_top)
    if type(p) is not type(q):
        near_top = jnp.minimum(own, other) > NEAR_TOP
        return jnp.where(near_top, q.excess(q_top) - p.excess(p_top), other - own)
    u = p.log_ratio(p_top, q, q_top)
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, own * (u + exp_tail(u)), other - own)


def _slope_in_q(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Slope:
    """The slope of −Σ p·log q. In the logits it is q − p."""
    own, other = constant((p, q))
    weights = own.weights(pair.p.top)
    close = (_gaps(own, other, pair.p.top, pair.q.top) - weights * pair.growth) * pair.q.inverse
    far = other.weights(pair.q.top) * pair.q.inverse - weights * pair.p.inverse
    return q.values, q.loss_slope(p.normalized()[0], jnp.where(pair.close, close, far), pair.q)


def _divergence(
    p: ClassWeights, q: ClassWeights, own: Scale, other: Scale, shift: Array
) -> tuple[Array, Array, Array]:
    """Given nearly log(q's total / p's), that exactly, the KL, and the error taken off it."""
    u = _log_ratio(p, q, own.top, other.top) - shift
    gap, value = row_sums(*_deviances(p.weights(own.top), q.weights(other.top) * exp(-shift), u))
    error = jnp.log1p(gap / own.total)
    excess = exp_tail(error)
    return shift + error, jnp.maximum(value / own.total - excess, 0), excess


def _deviances(p: Array, q: Array, u: Array) -> tuple[Array, Array]:
    """q − p and `deviance`, given u = log(q/p), for weights whose own rounding is many units.

    It reaches further with the series, by φ(2h) = 2φ(h) + (h + φ(h))² for φ(h) = eʰ − 1 − h.
    """
    near, tail = jnp.abs(u) < _REACH, exp_tail(u / 4)
    for h in (u / 4, u / 2):
        tail = 2 * tail + jnp.square(h + tail)
    gaps = jnp.where(near, p * (u + tail), q - p)
    return gaps, jnp.where(near, p * tail, gaps - jnp.where(p == 0, 0, p * u))
