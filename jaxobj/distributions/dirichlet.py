"""The Dirichlet distribution.

Below, g(a) = log Γ(a) − a·log a + a. After the large terms of log Γ cancel algebraically, a density
or a KL consists of deviances and differences of g.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import constant, divide, divide_or_zero, refined, times, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels.platform import map_entries
from jaxobj._special import draws
from jaxobj._special.convexity import (
    curvature,
    derivative_change,
    derivative_gap,
    shape_divergence,
    trailing_rule,
)
from jaxobj._special.deviance import Magnitude, deviance, log_ratio, magnitude
from jaxobj._special.elementary import exp
from jaxobj._special.exact import minus_product, rounded_here, stored
from jaxobj._special.stirling import digamma_remainder, gamma_remainder
from jaxobj.distributions.base import Distribution, on_support, statistic
from jaxobj.distributions.gamma import log_density_of_log
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl

_ROUNDING = 0.01  # Shares held in bfloat16, or printed to three places, can miss 1 by this much.


class Dirichlet(Distribution):
    """A distribution over vectors of shares that add up to 1.

    With a the concentration, log_prob(x) = Σ (aᵢ − 1)·log xᵢ + log Γ(Σ aᵢ) − Σ log Γ(aᵢ).

    Shares whose sum is within 1% of 1 are normalised. Others are outside the support.

    Args:
        concentration: A pseudo-count for each share, of shape (..., k) with k ≥ 2.

    Examples:
        >>> print(f"{Dirichlet([1e7, 1e7, 2e7]).log_prob([0.25, 0.25, 0.5]):.4f}")
        17.3994
    """

    discrete = False
    event_ndims = {"concentration": 1}

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = as_float(concentration, "concentration")
        if not self.concentration.ndim or self.concentration.shape[-1] < 2:
            raise ValueError(
                f"concentration has shape {self.concentration.shape}, but needs two or more "
                "shares on its last axis. For a symmetric Dirichlet pass jnp.full(k, value)."
            )

    @property
    def event_shape(self) -> Shape:
        return self.concentration.shape[-1:]

    def log_density(self, x: Array) -> Array:
        a, given = self._valid(), self._as_float(x)
        inside = (given >= 0).all(-1) & (jnp.abs(given.sum(-1) - 1) <= _ROUNDING)
        x = jnp.where(inside[..., None], given, 1 / a.shape[-1])
        shares, total = x / constant(_sum(x)), _sum(a)
        shares = refined(shares, jnp.where(shares == 0, x, shares))  # The quotient may underflow.
        values, grads = map_entries(share_terms, a, total, shares, _residuals(a, x))
        value = add_terms(stored(values).sum(-1) + gamma_remainder(total)[..., 0], total[..., 0])
        finite = ~((x == 0) & (a != 1)).any(-1, keepdims=True) | jnp.isnan(total)
        terms = (a, grads), (x, divide_or_zero(a - 1, x))
        log_prob = with_slopes(value, *terms, where=finite)
        return on_support(log_prob, inside, jnp.isnan(given).any(-1))

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        logs = draws.gamma(key, self._valid(), shape + self.event_shape).log
        # The largest is held at 0, so that the logarithm of a share close to 1 is accurate.
        top = jax.nn.one_hot(logs.argmax(-1), logs.shape[-1], dtype=bool)
        logs = jnp.where(top, 0, logs - _sum(jnp.where(top, logs, 0)))
        logs -= jnp.log1p(_sum(jnp.where(top, 0, exp(logs))))
        return draws.positive(exp(logs)), logs

    def exact_log_density(self, *draw: Array) -> Array:
        a, logs = self._valid(), draw[1]
        each = log_density_of_log(a, Magnitude(_sum(a) * exp(logs), jnp.log(_sum(a)) + logs))
        return (each - logs).sum(-1) + gamma_remainder(a.sum(-1))

    @property
    @statistic
    def mean(self) -> Array:
        """The mean shares."""
        return divide(self._valid(), _sum(self._valid()))

    @property
    @statistic
    def variance(self) -> Array:
        """The variance of each share."""
        a = self._valid()
        top, rest = _top_and_rest(a)
        return self.mean * divide(jnp.where(top, rest, _sum(a) - a), _sum(a)) / (_sum(a) + 1)

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density, which needs every concentration to be at least 1."""
        excess = jnp.where(self._valid() >= 1, self.concentration - 1, jnp.nan)
        return excess / _sum(excess)

    def _valid(self) -> Array:
        return POSITIVE.or_nan(self.concentration)


def share_terms(a: Array, total: Array, x: Array, residual: Array) -> tuple[Array, Array]:
    """One share's part of the log-density, and the log-density's gradient in its concentration.

    `residual` is an accurate a − total·x. The log-density is the sum of the parts, plus g(total).
    """
    own, share, log_total = magnitude(a), magnitude(x), jnp.log(total)
    u = log_ratio(Magnitude(total * x, log_total + share.log), own, -residual)
    direct = times(a - 1, share.log) + a * (log_total - own.log) + residual
    value = jnp.where((a < 2) | (x == 0), direct, -deviance(a, total * x, u) - share.log)
    grad = u + (digamma_remainder(a) - digamma_remainder(total))
    return value - gamma_remainder(a), jnp.where(x == 0, 0, grad)


def add_terms(value: Array, total: Array) -> Array:
    """A corner where one share gives +inf and another −inf has density 0."""
    return jnp.where(jnp.isnan(value) & ~jnp.isnan(total), -jnp.inf, value)


@register_entropy(Dirichlet)
def dirichlet_entropy(p: Dirichlet) -> Array:
    """The entropy of aligned distributions."""
    a = p._valid()
    total, size = _sum(a), a.shape[-1]
    each = gamma_remainder(a) + (a - 1) * digamma_remainder(a) + (jnp.log(a) - jnp.log(total))
    whole = gamma_remainder(total) + (total - size) * digamma_remainder(total)
    grads = _grads_in_target(a, a - 1, _residuals(-jnp.ones_like(a), a))
    return with_slopes(each.sum(-1) - whole[..., 0], (a, grads))


@register_cross_entropy(Dirichlet, Dirichlet)
def dirichlet_cross_entropy(p: Dirichlet, q: Dirichlet) -> Array:
    """The cross-entropy of aligned distributions: −log q at p's mean, plus a spread term."""
    a, b, residual, _, grads_in_b = _compare(p, q)
    mean = divide(a, _sum(a))
    at_mean = share_terms(b, _sum(b), mean, residual)[0].sum(-1) + gamma_remainder(b.sum(-1))
    spread = (b - 1) * (digamma_remainder(a) - digamma_remainder(_sum(a)))
    # b − 1 is rounded where b is huge, and residual − 1 cancels where b is near 1.
    shifted = jnp.where(b < 1e4, _residuals(b - 1, a), residual - 1 + a.shape[-1] * mean)
    terms = (a, _grads_in_target(a, b - 1, shifted)), (b, grads_in_b)
    return with_slopes(spread.sum(-1) - at_mean, *terms)


@register_kl(Dirichlet, Dirichlet)
def dirichlet_kl(p: Dirichlet, q: Dirichlet) -> Array:
    """The KL of aligned distributions."""
    a, b, residual, of_means, grads_in_b = _compare(p, q)
    value = of_means + _of_shapes(*constant((a, b)))
    return with_slopes(value, (a, _grads_in_target(a, b - a, residual)), (b, grads_in_b))


class _Comparison(NamedTuple):
    a: Array  # p's concentration
    b: Array  # q's
    residual: Array  # b − Σb·(p's mean)
    of_means: Array  # The part of the KL that comes from the difference of the means.
    grads_in_b: Array


def _compare(p: Dirichlet, q: Dirichlet) -> _Comparison:
    a, b = jnp.broadcast_arrays(p._valid(), q._valid())
    own, other, residual = _sum(a), _sum(b), _residuals(b, a)
    expected = Magnitude(other * divide(a, own), jnp.log(other) + jnp.log(a) - jnp.log(own))
    u = log_ratio(expected, magnitude(b), -residual)
    grads = derivative_change(a, b, b - a) - derivative_change(own, other, _sum(b - a)) - u
    return _Comparison(a, b, residual, deviance(b, expected.value, u).sum(-1), grads)


def _grads_in_target(a: Array, weights: Array, residual: Array) -> Array:
    """The gradients in `a` of −Σ weights·E log x, given the accurate `_residuals(weights, a)`."""
    plain = divide(weights, a) - divide(_sum(weights), _sum(a))
    curvatures = _sum(weights) * curvature(_sum(a)) - weights * curvature(a)
    return curvatures - refined(plain, residual / a)


@jax.jit
def _of_shapes(a: Array, b: Array) -> Array:
    """The sum of the gaps of g (see `convexity`) for the shares, minus the gap for the totals."""
    top, rest = _top_and_rest(a)
    step, gaps = b - a, shape_divergence(a, b, b - a)
    a_top, b_top, top_step, top_gap = (_sum(jnp.where(top, x, 0)) for x in (a, b, step, gaps))
    b_rest, rest_step, others = (_sum(jnp.where(top, 0, x)) for x in (b, step, gaps))
    direct = top_gap - shape_divergence(_sum(a), _sum(b), _sum(step))
    # That cancels if one share is nearly the total. There, integrate from the share to the total.
    t, weights = (x[..., 0, :] for x in trailing_rule(3, rest))
    start, end, between = a_top + t * rest, b_top + t * b_rest, top_step + t * rest_step
    growth = b_rest * derivative_gap(start, end, between) + rest_step * between * curvature(start)
    dominant = (8 * rest < a_top) & (8 * b_rest < b_top)
    return (others + jnp.where(dominant, -_sum(growth * weights), direct))[..., 0]


def _residuals(a: Array, x: Array) -> Array:
    """a − x·Σa/Σx. Making these add up to 0 removes the rounding error of the sums."""
    a, x = constant((a, x))
    rough = minus_product(a, rounded_here(_sum(a) / _sum(x)), x)
    return rough - x * (_sum(rough) / _sum(x))


def _top_and_rest(a: Array) -> tuple[Array, Array]:
    """The mask of the largest share, and the sum of the others."""
    top = jax.nn.one_hot(a.argmax(-1), a.shape[-1], dtype=bool)
    return top, _sum(jnp.where(top, 0, a))


def _sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)
