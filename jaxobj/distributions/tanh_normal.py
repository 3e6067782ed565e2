"""The tanh of a normal variable."""

import math

import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, refined, with_slopes
from jaxobj._special.elementary import exp, softplus
from jaxobj._special.exact import Pair, difference
from jaxobj.distributions.registry import KL, register_kl
from jaxobj.distributions.warped_normal import WarpedNormal


class TanhNormal(WarpedNormal):
    """tanh(y) for y from N(loc, scale²): a policy over actions between −1 and 1, as in SAC.

    log_prob(x) = Normal(loc, scale).log_prob(atanh x) − log(1 − x²).

    A draw that would round to ±1 is kept just inside, so its `log_prob` is finite. For an actor's
    loss use `sample_and_log_prob`, which stays exact when tanh saturates. The greedy action is the
    median, `quantile(0.5)`. The mean, the variance, the mode and the entropy have no closed form.

    Args:
        loc: The mean before tanh.
        scale: The standard deviation before tanh.
        log_scale: Its logarithm, in place of `scale`.

    Examples:
        >>> print(f"{TanhNormal(0.0, 1.0).log_prob(0.5):.4f}")
        -0.7821
    """

    @property
    def endpoints(self) -> tuple[float, float]:
        return -1.0, 1.0

    @property
    def mode(self) -> Array:
        raise AttributeError(
            "A TanhNormal's mean and mode have no closed form. For a greedy action use its median, "
            "quantile(0.5), which is tanh(loc)."
        )

    def _warp(self, y: Array) -> Array:
        largest = 1 - float(jnp.finfo(y.dtype).epsneg)
        return with_slopes(jnp.tanh(y).clip(-largest, largest), (y, exp(self._log_stretch(y))))

    def _log_stretch(self, y: Array) -> Array:
        minus_abs = jnp.where(y < 0, y, -y)
        return with_slopes(
            2 * (math.log(2) + minus_abs - softplus(2 * minus_abs)), (y, -2 * jnp.tanh(y))
        )

    def _unwarp(self, x: Array) -> tuple[Array, Pair, Array]:
        x = self._as_float(x)
        inside = jnp.abs(x) < 1
        x = jnp.where(inside, x, 0)
        one, fixed = jnp.ones_like(x), constant(x)
        high, low = difference(one, -fixed).log().minus(difference(one, fixed).log())
        plain = 0.5 * (jnp.log1p(x) - jnp.log1p(-x))
        return refined(plain, 0.5 * high), Pair(0.5 * high, 0.5 * low), inside


@register_kl(TanhNormal, TanhNormal)
def _kl_divergence(p: TanhNormal, q: TanhNormal) -> Array | None:
    return KL(p._normal, q._normal)
