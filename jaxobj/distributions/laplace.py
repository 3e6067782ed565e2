"""The Laplace distribution."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import divide, reciprocal, refined, with_slopes
from jaxobj._core.types import Shape
from jaxobj._special.deviance import divide_by, exp_excess, log_ratio, ratio
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.tails import laplace_log_cdf
from jaxobj.distributions.base import statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale, Tails
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Laplace(LocationScale, Tails):
    """The density exp(−|x − loc|/scale) / (2·scale), whose NLL is the absolute error.

    At the kink, x = loc, the gradient in `x` and `loc` is 0.

    Args:
        loc: The median.
        scale: The mean absolute deviation.
        log_scale: Its logarithm, in place of `scale`.

    Examples:
        >>> print(f"{Laplace(0.0, 2.0).log_prob(1.0):.4f}")
        -1.8863
    """

    _short_formulas = ("log_density",)

    @property
    def kink(self) -> tuple[Array, Array]:
        """The rate and the centre of the L1 term that −`log_prob` is, for exact zeros in a fit."""
        q = self.aligned()
        return reciprocal(q._scale.value), q.loc

    def log_density(self, x: Array) -> Array:
        return self._standardized(x, lambda z: -z * jnp.sign(z) - math.log(2))

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.loc + self._scale.value * jax.random.laplace(key, shape, self.loc.dtype)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return unless_invalid(2 * self._scale.value**2, self.loc)

    def _log_cdf(self, x: Array) -> Array:
        return self._tail(x, 1, laplace_log_cdf)

    def _log_survival(self, x: Array) -> Array:
        return self._tail(x, -1, laplace_log_cdf)


@register_entropy(Laplace)
def _entropy(p: Laplace) -> Array:
    return p._scale.log + (1 + math.log(2)) + jnp.zeros_like(p.loc)


@register_cross_entropy(Laplace, Laplace)
def _cross_entropy(p: Laplace, q: Laplace) -> Array:
    own, other, pair = p._scale, q._scale, _compare(p, q)
    share = exp(-pair.shortfall)
    if own.given_as_log:
        in_own = own.log, share * ratio(own, other)
    else:
        in_own = own.value, divide_by(share, other)
    return with_slopes(other.log + math.log(2) + pair.distance, in_own, *pair.terms)


@register_kl(Laplace, Laplace)
def _kl_divergence(p: Laplace, q: Laplace) -> Array:
    pair, u = _compare(p, q), log_ratio(p._scale, q._scale)
    value = exp_excess(u, ratio(p._scale, q._scale)) + pair.offset
    return with_slopes(value, (p._scale.log, expm1(u - pair.shortfall)), *pair.terms)


class _Comparison(NamedTuple):
    """What the cross-entropy and the KL share. Below, t is |p.loc − q.loc| / p.scale."""

    distance: Array  # E_p|x − q.loc| / q.scale
    offset: Array  # The part of `distance` that the gap between the medians adds.
    shortfall: Array  # t − log(1 + t)
    terms: tuple[tuple[Array, Array], ...]  # The slopes in everything but p's scale.


def _compare(p: Laplace, q: Laplace) -> _Comparison:
    own, other, gap = p._scale, q._scale, p.loc - q.loc
    side = jnp.where(gap < 0, -1, 1).astype(gap.dtype)  # Unlike sign(), keeps the curvature at 0.
    size, u = side * gap, log_ratio(own, other)
    t = divide(jnp.minimum(size, 1e3 * own.value), own.value)  # exp(−1000) is 0 in any dtype.
    distance = divide_by(size + own.value * exp(-t), other)
    offset = divide_by(
        jnp.where(t < 1, own.value * exp_excess(-t), size + own.value * expm1(-t)), other
    )
    in_other = refined(1 - distance, jnp.where(u < 1, -expm1(u) - offset, 1 - distance))
    terms = (gap, -side * divide_by(expm1(-t), other)), (other.log, in_other)
    return _Comparison(distance, offset, exp_excess(jnp.log1p(t), 1 + t), terms)
