"""The cross-entropy, the KL and the Jensen-Shannon divergence between two rows, p and q.

Each row's largest weight is 1, so close rows have close weights. The differences of the weights
are summed directly, because the rounding error of the two totals can exceed their difference.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.branches import any_in_batch
from jaxobj._core.derivatives import constant, refined, times
from jaxobj._kernels.platform import for_next_pass, stored_on_cpu
from jaxobj._kernels.reductions import both_scales, row_sums
from jaxobj._kernels.rows import Gradient, Rows, finish, gradient_of_mean, mean_of, statistics
from jaxobj._kernels.simplex import ClassWeights, Logits, Scale, logits_minus_probs, row_sum
from jaxobj._special.deviance import magnitude
from jaxobj._special.elementary import exp, expm1, larger, log_add_exp, softplus
from jaxobj._special.series import SERIES_RADIUS, exp_tail, interpolated

_SERIES_LIMIT = 3  # Beyond this |log(q/p)|, a deviance's direct formula has almost no cancellation.
_MAX_CANCELLATION = 16  # A KL is accurate to 1e-5 unless its correction is this many times larger.


class _Pair(NamedTuple):
    """The statistics that compare two rows."""

    p: Scale
    q: Scale
    relative_change: Array  # q.total / p.total − 1
    pivot: Array  # q's entry for p's likeliest class

    @property
    def empty(self) -> Array:
        return (self.p.total == 0) | (self.q.total == 0)

    @property
    def close(self) -> Array:
        return jnp.abs(self.relative_change) < 0.5

    def log_ratio(self, p: ClassWeights, q: ClassWeights) -> Array:
        """log(q/p), of the normalised probabilities."""
        shift = jnp.where(
            self.close, jnp.log1p(self.relative_change), jnp.log(self.q.total / self.p.total)
        )
        return _log_ratio(p, q, self.p.top, self.q.top) - shift


def cross_entropy(p_rows: Rows, q_rows: Rows) -> Array:
    """−Σ p·log q."""

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Array:
        return -q.log_weights(type(q)(pair.pivot).top())

    def reduce(p_rows: Rows, q_rows: Rows) -> tuple[_Pair, Array, Array]:
        p, q = p_rows(), q_rows()
        pair = _compare(p, q)
        return pair, _mean_cost(p, q, pair), mean_of(costs(p, q, pair), p, pair.p)

    p, q, (pair, value, mean) = p_rows(), q_rows(), statistics(reduce, p_rows, q_rows)
    pair = _for_next_pass(pair)
    centred = costs(*constant((p, q)), pair) - mean
    in_p = gradient_of_mean(p, pair.p, -q.normalized()[1], centred)
    return finish(value, pair.empty, value == jnp.inf, in_p, _gradient_in_q(p, q, pair))


def kl_divergence(p_rows: Rows, q_rows: Rows) -> Array:
    """Σ p·log(p/q), as a sum of deviances, none of which is negative.

    The deviances need the shift log(q.total / p.total), which is only known up to rounding. The
    sum of q − p measures the shift's error, and corrects both the value and the gradient.
    """

    def terms(p: ClassWeights, q: ClassWeights, pair: _Pair, shift: Array) -> tuple[Array, ...]:
        u = _log_ratio(p, q, pair.p.top, pair.q.top) - shift
        return p.weights(pair.p.top), q.weights(pair.q.top) * exp(-shift), u

    def sums(p: ClassWeights, q: ClassWeights, pair: _Pair, shift: Array) -> tuple[Array, Array]:
        """The KL, and the shift's error."""
        own, other, u = terms(p, q, pair, shift)
        u = stored_on_cpu(u)
        deviances = stored_on_cpu(_deviances(own, other, u))
        differences = jnp.where(jnp.abs(u) < _SERIES_LIMIT, deviances + own * u, other - own)
        error, value = (x / pair.p.total for x in row_sums(differences, deviances))
        return larger(value - error * error / 2, 0), error

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Array:
        return -_log_ratio(p, q, pair.p.top, type(q)(pair.pivot).top())

    def reduce(p_rows: Rows, q_rows: Rows) -> tuple[_Pair, Array, Array, Array, Array]:
        p, q = p_rows(), q_rows()
        own, other, pivot = both_scales(p, q)
        pair = _Pair(*for_next_pass((own, other)), jnp.zeros_like(pivot), pivot)
        shift = jnp.log(other.total / own.total)
        shift = jnp.where(jnp.abs(shift) < 8 * jnp.finfo(shift.dtype).eps, 0, shift)
        value, error = sums(p, q, pair, shift)
        # A second pass is needed only if two rows differ by little more than their rounding.
        value = lax.cond(
            any_in_batch((error * error / 2 > _MAX_CANCELLATION * value).any()),
            lambda: sums(p_rows(), q_rows(), pair, shift + error)[0],
            lambda: value,
        )
        mean = mean_of(costs(p, q, pair), p, pair.p)
        return pair, shift, error, value, mean

    p, q = p_rows(), q_rows()
    pair, shift, error, value, mean = statistics(reduce, p_rows, q_rows)
    pair, (own, other) = _for_next_pass(pair), constant((p, q))
    gap = (
        _differences(*terms(own, other, pair, for_next_pass(shift)))
        - own.weights(pair.p.top) * error
    )
    gap = jnp.where(pair.empty, 0, gap * (pair.p.inverse / (1 + error)))
    (probs, log_probs), centred = p.normalized(), costs(own, other, pair) - mean
    in_p = gradient_of_mean(p, pair.p, log_probs - q.normalized()[1], centred)
    return finish(
        value, pair.empty, value == jnp.inf, in_p, (q.values, q.loss_gradient(probs, gap, pair.q))
    )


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


def _to_mixture(p_rows: Rows, q_rows: Rows, own: Array, other: Array) -> tuple[Array, Gradient]:
    """KL(p‖m) for m = own·p + other·q, and the JS's gradient in p. An empty row gives −1."""

    def costs(p: ClassWeights, q: ClassWeights, pair: _Pair, own: Array, other: Array) -> Array:
        """log(p/m), minus its value at p's likeliest class."""
        u, at_top = pair.log_ratio(p, q), pair.log_ratio(type(p)(pair.p.top), type(q)(pair.pivot))
        # Where q is far below p, log(m/p) is almost the constant log(own), so subtract that.
        odds = jnp.log(other / own)
        apart = softplus(at_top + odds) - softplus(u + odds)
        return jnp.where(
            at_top < -1,
            apart,
            _log_mixture_ratio(at_top, own, other) - _log_mixture_ratio(u, own, other),
        )

    def reduce(p_rows: Rows, q_rows: Rows, *shares: Array) -> tuple[_Pair, Array, Array]:
        p, q = p_rows(), q_rows()
        pair = _for_next_pass(_compare(p, q))
        weights = p.weights(pair.p.top)
        scaled = q.weights(pair.q.top) * (pair.p.total / pair.q.total)
        mixed = shares[0] * weights + shares[1] * scaled
        value = (
            row_sum(_deviances(weights, mixed, _log_mixture_ratio(pair.log_ratio(p, q), *shares)))
            / pair.p.total
        )
        return pair, value, mean_of(costs(p, q, pair, *shares), p, pair.p)

    p, q = p_rows(), q_rows()
    pair, value, mean = statistics(reduce, p_rows, q_rows, own, other)
    pair = _for_next_pass(pair)
    probs, log_probs = p.normalized()
    plain = log_probs - magnitude(own * probs + other * q.normalized()[0]).log
    centred = costs(*constant((p, q)), pair, *constant((own, other))) - mean
    values, gradient = gradient_of_mean(p, pair.p, plain, centred)
    value = refined(row_sum(probs * jnp.where(jnp.isfinite(plain), plain, 0)), value)
    return jnp.where(pair.empty, -1, value), (values, own * gradient)


def _mean_cost(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Array:
    """−Σ p·log q, in one sum.

    If q is confident, log(q.total) is about the sum of all its weights but the largest, which is
    lost when the total is rounded. So this sum includes those weights, and only the second-order
    term of the logarithm comes from the total.
    """
    rest, costs = pair.q.total - 1, -q.log_weights(pair.q.top)
    confident = rest < 0.5
    others = q.weights(pair.q.top) * jnp.where(confident, pair.p.total, 0)
    weights = p.weights(pair.p.top)
    terms = jnp.where(costs > 0, weights * jnp.where(weights == 0, 0, costs) + others, 0)
    return row_sum(terms) / pair.p.total + (jnp.log1p(rest) - jnp.where(confident, rest, 0))


def _log_mixture_ratio(u: Array, own: Array, other: Array) -> Array:
    """log(own + other·eᵘ), for shares that add up to 1."""
    change, far = other * expm1(u), log_add_exp(jnp.log(own), jnp.log(other) + u)
    return jnp.where(other == 0, 0, jnp.where(jnp.abs(change) < 0.5, jnp.log1p(change), far))


def _compare(p: ClassWeights, q: ClassWeights) -> _Pair:
    own, other, pivot = both_scales(p, q)
    own, other = for_next_pass((own, other))
    relative_change = (
        row_sum(stored_on_cpu(_weight_differences(p, q, own.top, other.top))) / own.total
    )
    return _Pair(own, other, relative_change, pivot)


def _for_next_pass(pair: _Pair) -> _Pair:
    """One barrier for each field, so that a pass waits only for the fields that it reads."""
    return pair._replace(p=for_next_pass(pair.p), q=for_next_pass(pair.q))


def _log_ratio(p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array) -> Array:
    """log(q's weights / p's)."""
    if type(p) is type(q):
        return p.log_ratio(p_top, q, q_top)
    return q.log_weights(q_top) - p.log_weights(p_top)


def _weight_differences(p: ClassWeights, q: ClassWeights, p_top: Array, q_top: Array) -> Array:
    """q's weights minus p's."""
    if type(p) is type(q):
        return _differences(p.weights(p_top), q.weights(q_top), p.log_ratio(p_top, q, q_top))
    if isinstance(q, Logits):
        return logits_minus_probs(q, q_top, p, p_top)
    return -logits_minus_probs(p, p_top, q, q_top)


def _differences(p: Array, q: Array, u: Array) -> Array:
    """q − p, given u = log(q/p)."""
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, p * (u + exp_tail(u)), q - p)


def _gradient_in_q(p: ClassWeights, q: ClassWeights, pair: _Pair) -> Gradient:
    """The gradient of −Σ p·log q. In the logits it is q − p."""
    own, other = constant((p, q))
    weights = own.weights(pair.p.top)
    close = (
        _weight_differences(own, other, pair.p.top, pair.q.top) - weights * pair.relative_change
    ) * pair.q.inverse
    far = other.weights(pair.q.top) * pair.q.inverse - weights * pair.p.inverse
    return q.values, q.loss_gradient(p.normalized()[0], jnp.where(pair.close, close, far), pair.q)


def _deviances(p: Array, q: Array, u: Array) -> Array:
    """`deviance` of u = log(q/p), with a longer series, since exp(z − top) may be off by 4e-6."""
    near = p * (
        u * u * interpolated(_exp_tail_quotient, -_SERIES_LIMIT, _SERIES_LIMIT, (10, 18), u)
    )
    return jnp.where(jnp.abs(u) < _SERIES_LIMIT, near, q - jnp.where(p == 0, 0, p * (1 + u)))


def _exp_tail_quotient(u: float) -> float:
    """(eᵘ − 1 − u)/u², by its series."""
    return math.fsum(u**k / math.factorial(k + 2) for k in range(40))
