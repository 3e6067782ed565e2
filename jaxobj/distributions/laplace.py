"""The Laplace distribution."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._numerics.derivatives import divide
from jaxobj._numerics.deviance import exp_excess, log_ratio
from jaxobj.distributions.base import direct_unless_close
from jaxobj.distributions.location_scale import LocationScale


class Laplace(LocationScale):
    """The density exp(−|x − loc|/scale) / (2·scale), whose NLL is the absolute error.

    At the kink, x = loc, the gradient in `x` and `loc` is 0.

    Args:
        loc: The median.
        scale: The mean absolute deviation.
        log_scale: Its logarithm, in place of `scale`.

    >>> print(f"{Laplace(0.0, 2.0).log_prob(1.0):.4f}")
    -1.8863
    """

    def _log_prob(self, x: Array) -> Array:
        return self._standardized(x, lambda z: -z * jnp.sign(z) - math.log(2))

    def _entropy(self) -> Array:
        return self._scale.log + (1 + math.log(2)) + jnp.zeros_like(self.loc)

    def _cross_entropy(self, q: Any) -> Array | None:
        if not isinstance(q, Laplace):
            return None
        ratio, offset = self._against(q)
        return direct_unless_close(self, q, q._scale.log + math.log(2) + ratio + offset)

    def _kl_divergence(self, q: Any) -> Array | None:
        if not isinstance(q, Laplace):
            return None
        ratio, offset = self._against(q)
        return exp_excess(log_ratio(self._scale, q._scale), ratio) + offset

    def _against(self, q: "Laplace") -> tuple[Array, Array]:
        """The ratio of the scales, and what the distance between the medians adds to the KL."""
        own, other = self._scale.value, q._scale.value
        gap = self.loc - q.loc
        gap = jnp.where(gap < 0, -gap, gap)  # Unlike sign(), keeps the curvature at 0.
        ratio, near = divide(own, other), gap < own
        t = divide(jnp.minimum(gap, 1e3 * own), own)  # exp(−1000) is 0 in any dtype.
        far = divide(gap, other) + ratio * jnp.expm1(-t)
        return ratio, jnp.where(near, ratio * exp_excess(-t), far)
