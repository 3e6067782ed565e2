"""The Poisson distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import NON_NEGATIVE, value_or_log
from jaxobj._core.derivatives import divide_or_zero, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.deviance import (
    Magnitude,
    deviance,
    exact_value,
    given_magnitude,
    log_ratio,
    magnitude,
)
from jaxobj._special.elementary import expm1
from jaxobj._special.exact import as_pair
from jaxobj._special.incomplete import gamma_tails
from jaxobj._special.stirling import factorial_remainder, remainder_derivative
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, on_support, statistic
from jaxobj.distributions.counts import (
    as_counts,
    count_entropy,
    count_residual,
    next_count,
    with_zero_mean,
)
from jaxobj.distributions.registry import register_entropy, register_kl


class Poisson(Distribution):
    """Counts whose variance equals their mean. Counts may be fractional.

    log_prob(k) = k·log(rate) − rate − log k!

    Args:
        rate: The mean; it may be 0.
        log_rate: Its logarithm, in place of `rate`: a Poisson regression's linear predictor.

    Examples:
        >>> print(f"{Poisson(rate=10_002_000.0).log_prob(10_000_000):.4f}")
        -9.1780
    """

    discrete = True

    def __init__(self, *, rate: ArrayLike | None = None, log_rate: ArrayLike | None = None) -> None:
        value, log = value_or_log("Poisson", "rate", rate, log_rate, NON_NEGATIVE)
        self.store(rate=value, log_rate=log)

    @property
    def rate(self) -> Array:
        """The mean count."""
        return self.read("rate", lambda q: q._rate.value)

    @property
    def log_rate(self) -> Array:
        """The logarithm of the rate."""
        return self.read("log_rate", lambda q: q._rate.log)

    @property
    def _rate(self) -> Magnitude:
        return given_magnitude(self.given("rate"), self.given("log_rate"), NON_NEGATIVE)

    def log_density(self, x: Array) -> Array:
        rate = self._rate
        count, inside = as_counts(x, rate.value.dtype)
        k, residual = count.high, count_residual(count, rate)
        u = log_ratio(rate, magnitude(k), -residual)
        log_prob = with_slopes(
            -deviance(k, rate.value, u) - factorial_remainder(k),
            _score(rate, k, residual),
            (
                k,
                jnp.where(k == 0, jnp.where(rate.value == 0, 0, rate.log), u)
                - remainder_derivative(k),
            ),
            where=inside & (rate.value != jnp.inf) & ~((rate.log == -jnp.inf) & (k > 0)),
        )
        return on_support(log_prob, inside, jnp.isnan(x))

    def log_tails(self, x: Array) -> Tails:
        rate = self._rate
        (count, beyond), never, always = (
            next_count(x, rate.log.dtype),
            rate.log == -jnp.inf,
            rate.value == jnp.inf,
        )
        usable = ~(never | always)
        exact = exact_value(rate).where(usable, as_pair(jnp.ones_like(rate.log)))
        # At most k events by the time `rate` means that event k + 1 comes later.
        above, below = gamma_tails(count, exact, jnp.where(usable, rate.log, 0), small_shapes=False)
        tails = Tails(below, above).at_ends(x, (x < 0) | (always & ~beyond), beyond | never)
        return with_zero_mean(tails, x, self.given("rate"))

    @property
    def endpoints(self) -> tuple[float, Array]:
        return 0.0, jnp.where(self._rate.log == -jnp.inf, 0, jnp.inf)

    def draw(self, key: Array, shape: Shape) -> Array:
        return draws.poisson(key, self._rate.value, shape)

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._rate.value

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return self._rate.value

    @property
    @statistic
    def mode(self) -> Array:
        """The likeliest count; the larger at a tie."""
        return jnp.floor(self._rate.value)


@register_entropy(Poisson)
def _entropy(p: Poisson) -> Array:
    return count_entropy(p._rate)


@register_kl(Poisson, Poisson)
def _kl_divergence(p: Poisson, q: Poisson) -> Array:
    own, other = p._rate, q._rate
    u, gap = log_ratio(other, own), other.value - own.value
    if own.given_as_log or other.given_as_log:
        gap = refined(gap, jnp.where(jnp.abs(u) < 1, own.value * expm1(u), gap))
    value = deviance(own.value, other.value, u)
    grad = jnp.where(own.log == -jnp.inf, 0, -u)
    grad = jnp.where(value == jnp.inf, 0, grad)
    in_own = (own.log, grad * own.value) if own.given_as_log else (own.value, grad)
    parameter, score = _score(other, own.value, -gap)
    return with_slopes(value, in_own, (parameter, -score), where=value != jnp.inf)


def _score(rate: Magnitude, k: Array, residual: Array) -> tuple[Array, Array]:
    """The `with_slopes` term of k·log(rate) − rate, in the form that the rate was given in."""
    if rate.given_as_log:
        return rate.log, residual
    accurate = jnp.where(rate.value == 0, -1, residual / rate.value)
    return rate.value, refined(divide_or_zero(k, rate.value) - 1, accurate)
