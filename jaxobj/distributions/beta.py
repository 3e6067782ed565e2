"""The beta distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import constant, divide, divide_or_zero, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.coin import coin
from jaxobj._special.deviance import Magnitude
from jaxobj._special.elementary import flushed, smaller
from jaxobj._special.exact import as_pair, difference, minus_product
from jaxobj._special.incomplete import beta_tails
from jaxobj._special.stirling import gamma_remainder
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid
from jaxobj.distributions.dirichlet import (
    Dirichlet,
    add_terms,
    dirichlet_cross_entropy,
    dirichlet_entropy,
    dirichlet_kl,
    share_terms,
)
from jaxobj.distributions.gamma import log_density_of_log
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Beta(Distribution):
    """A distribution over proportions between 0 and 1.

    With a = concentration1 and b = concentration0,
    log_prob(x) = (a − 1)·log(x) + (b − 1)·log(1 − x) − log B(a, b).

    For a regression with mean μ and precision φ, use `Beta(μ * φ, (1 - μ) * φ)`.

    Args:
        concentration1: The pseudo-count of successes.
        concentration0: The pseudo-count of failures.

    Examples:
        >>> print(f"{Beta(3e7, 1e7).log_prob(0.75):.4f}")
        8.6702
    """

    discrete = False

    def __init__(self, concentration1: ArrayLike, concentration0: ArrayLike) -> None:
        self.concentration1 = POSITIVE.parameter(concentration1, "concentration1")
        self.concentration0 = POSITIVE.parameter(concentration0, "concentration0")

    def log_density(self, x: Array) -> Array:
        (a, b), given = self._valid(), self._as_float(x)
        inside = (given >= 0) & (given <= 1)
        x, total = jnp.where(inside, given, 0.5), a + b
        high, low = difference(constant(a), -constant(b))
        residual = constant(minus_product(a, high, x) - low * x)
        wins, in_a = share_terms(a, total, x, residual)
        losses, in_b = share_terms(b, total, 1 - x, -residual)
        value = add_terms(wins + losses + gamma_remainder(total), total)
        in_x = divide_or_zero(a - 1, x) - divide_or_zero(b - 1, 1 - x)
        peaked = (residual - (1 - 2 * x)) / (x * (1 - x))
        in_x = refined(in_x, jnp.where(jnp.minimum(a, b) < 2, in_x, peaked))
        log_prob = with_slopes(value, (a, in_a), (b, in_b), (x, in_x), where=~jnp.isinf(value))
        return on_support(log_prob, inside, jnp.isnan(given))

    def log_tails(self, x: Array) -> Tails:
        (a, b), x = self._valid(), flushed(self._as_float(x))
        point = jnp.where((x > 0) & (x < 1), x, 0.5)
        odds = as_pair(point), difference(jnp.ones_like(point), constant(point))
        tails = beta_tails((as_pair(a), as_pair(b)), odds, jnp.log(point) - jnp.log1p(-point))
        return tails.at_ends(x, x <= 0, x >= 1)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        (first, second), (a, b) = jax.random.split(key), self._valid()
        logits = draws.gamma(first, a, shape).log - draws.gamma(second, b, shape).log
        below_one = 1 - float(jnp.finfo(a.dtype).epsneg)
        return smaller(draws.positive(coin(logits, None).success.value), below_one), logits

    def exact_log_density(self, *draw: Array) -> Array:
        (a, b), x = self._valid(), coin(draw[1], None)
        each = (
            log_density_of_log(c, Magnitude((a + b) * side.value, jnp.log(a + b) + side.log))
            - side.log
            for c, side in ((a, x.success), (b, x.failure))
        )
        return sum(each, gamma_remainder(a + b))

    @property
    def endpoints(self) -> tuple[float, float]:
        return 0.0, 1.0

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._dirichlet.mean[..., 0]

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return self._dirichlet.variance[..., 0]

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density. A uniform or U-shaped beta has none."""
        a, b = self._valid()
        rises, falls = (jnp.maximum(x - 1, 0) for x in (a, b))
        one_sided = jnp.where((jnp.maximum(a, b) == 1) & (a != b), a == 1, jnp.nan)
        peak = divide(rises, jnp.where(rises + falls > 0, rises + falls, 1))
        return unless_invalid(jnp.where(rises + falls > 0, peak, one_sided), a, b).astype(a.dtype)

    @property
    def _dirichlet(self) -> Dirichlet:
        both = jnp.broadcast_arrays(self.concentration1, self.concentration0)
        return Dirichlet(jnp.stack(both, -1))

    def _valid(self) -> tuple[Array, Array]:
        return POSITIVE.or_nan(self.concentration1), POSITIVE.or_nan(self.concentration0)


@register_entropy(Beta)
def _entropy(p: Beta) -> Array:
    return dirichlet_entropy(p._dirichlet)


@register_cross_entropy(Beta, Beta)
def _cross_entropy(p: Beta, q: Beta) -> Array:
    return dirichlet_cross_entropy(p._dirichlet, q._dirichlet)


@register_kl(Beta, Beta)
def _kl_divergence(p: Beta, q: Beta) -> Array:
    return dirichlet_kl(p._dirichlet, q._dirichlet)
