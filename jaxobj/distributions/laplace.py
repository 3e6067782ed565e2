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
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import Kink, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Laplace(LocationScale):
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

    cheap_density = True

    @property
    def kink(self) -> Kink:
        q = self.aligned()
        rate = reciprocal(q.checked_scale.value)
        return Kink(q.loc, rate, rate)

    def noise_log_density(self, z: Array) -> Array:
        return -z * jnp.sign(z) - math.log(2)

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        minus_abs = jnp.where(z < 0, z, -z)
        return Tails.from_one(z < 0, minus_abs - math.log(2), exp(minus_abs) / 2, at_most_half=True)

    def noise_quantile(self, level: Level) -> Array:
        depth = -refined(
            level.log_mass,
            jnp.where(level.mass < 0.1, level.log_mass + math.log(2), jnp.log(2 * level.mass)),
        )
        return jnp.where(level.lower, -depth, depth)

    def noise(self, key: Array, shape: Shape) -> Array:
        return jax.random.laplace(key, shape, self.loc.dtype)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return unless_invalid(2 * self.checked_scale.value**2, self.loc)


@register_entropy(Laplace)
def _entropy(p: Laplace) -> Array:
    return p.checked_scale.log + (1 + math.log(2)) + jnp.zeros_like(p.loc)


@register_cross_entropy(Laplace, Laplace)
def _cross_entropy(p: Laplace, q: Laplace) -> Array:
    own, other, pair = p.checked_scale, q.checked_scale, _compare(p, q)
    share = exp(-pair.shortfall)
    if own.given_as_log:
        in_own = own.log, share * ratio(own, other)
    else:
        in_own = own.value, divide_by(share, other)
    return with_slopes(other.log + math.log(2) + pair.distance, in_own, *pair.terms)


@register_kl(Laplace, Laplace)
def _kl_divergence(p: Laplace, q: Laplace) -> Array:
    pair, u = _compare(p, q), log_ratio(p.checked_scale, q.checked_scale)
    value = exp_excess(u, ratio(p.checked_scale, q.checked_scale)) + pair.offset
    return with_slopes(value, (p.checked_scale.log, expm1(u - pair.shortfall)), *pair.terms)


class _Comparison(NamedTuple):
    """What the cross-entropy and the KL share. Below, t is |p.loc − q.loc| / p.scale."""

    distance: Array  # E_p|x − q.loc| / q.scale
    offset: Array  # The part of `distance` that the gap between the medians adds.
    shortfall: Array  # t − log(1 + t)
    terms: tuple[tuple[Array, Array], ...]  # The gradients in everything but p's scale.


def _compare(p: Laplace, q: Laplace) -> _Comparison:
    own, other, gap = p.checked_scale, q.checked_scale, p.loc - q.loc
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
