"""The Bernoulli distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import UNIT_INTERVAL, exactly_one
from jaxobj._core.derivatives import refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import coin
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid
from jaxobj.distributions.registry import JS, register_cross_entropy, register_entropy, register_kl

_ROUNDING = 1e-5  # Resizing or averaging labels can leave them this far outside [0, 1].


class Trials(Distribution):
    """A discrete family with a probability, given as itself or as a logit."""

    discrete = True

    def __init__(self, *, logits: ArrayLike | None = None, probs: ArrayLike | None = None) -> None:
        exactly_one(type(self).__name__, logits=logits, probs=probs)
        advice = "Pass unconstrained numbers as logits=."
        self.store(
            logits=None if logits is None else as_float(logits, "logits"),
            probs=None if probs is None else UNIT_INTERVAL.parameter(probs, "probs", advice),
        )

    @property
    def logits(self) -> Array:
        """The log-odds."""
        return self.read("logits", lambda q: q._coin.log_odds())

    @property
    def probs(self) -> Array:
        """The probability."""
        return self.read("probs", lambda q: q._coin.success.value)

    @property
    def _coin(self) -> coin.Coin:
        return coin.coin(self.given("logits"), self.given("probs"))


class Bernoulli(Trials):
    """One trial with outcomes 0 and 1. Its NLL is the binary cross-entropy.

    log_prob(y) = y·log(p) + (1 − y)·log(1 − p), where p = sigmoid(logits).

    `log_prob` takes any y in [0, 1], as a soft label. One that is outside by at most 1e-5
    counts as 0 or 1.

    Args:
        logits: The log-odds of a 1.
        probs: The probability of a 1, in place of `logits`.

    Examples:
        >>> print(f"{Bernoulli(logits=30.0).log_prob(1):.3e}")
        -9.358e-14
    """

    def log_density(self, x: Array) -> Array:
        p, given = self._coin, self._as_float(x)
        inside = (given >= -_ROUNDING) & (given <= 1 + _ROUNDING)
        y = jnp.where(inside, refined(given, given.clip(0, 1)), 0)
        log_odds = p.log_odds()
        log_prob = with_slopes(
            p.log_likelihood(y, 1 - y),
            (p.parameter, p.score(y, 1 - y, None if p.is_logit else y - p.parameter)),
            (y, jnp.where(jnp.isinf(log_odds), 0, log_odds)),
            where=~p.rules_out(y, 1 - y),
        )
        return on_support(log_prob, inside, jnp.isnan(given))

    def log_tails(self, x: Array) -> Tails:
        p = self._coin
        return Tails(p.failure.log, p.success.log).at_ends(x, x < 0, x >= 1)

    @property
    def endpoints(self) -> tuple[Array, Array]:
        p = self._coin
        return jnp.where(p.failure.log == -jnp.inf, 1, 0), jnp.where(
            p.success.log == -jnp.inf, 0, 1
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        chance, flip = self._coin.rarer()
        heads = jax.random.bernoulli(key, chance, shape, mode="high") != flip
        return unless_invalid(heads.astype(chance.dtype), chance)

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return self._coin.success.value

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return self._coin.success.value * self._coin.failure.value

    @property
    @statistic
    def mode(self) -> Array:
        """The likelier outcome; 0 at a tie."""
        odds = self._coin.log_odds()
        return unless_invalid((odds > 0).astype(odds.dtype), odds)


@register_entropy(Bernoulli)
def _entropy(p: Bernoulli) -> Array:
    own = p._coin
    value = -own.log_likelihood(own.success.value, own.failure.value)
    return with_slopes(value, own.chain(-own.log_odds()))


@register_cross_entropy(Bernoulli, Bernoulli)
def _cross_entropy(p: Bernoulli, q: Bernoulli) -> Array:
    return coin.cross_entropy(p._coin, q._coin)


@register_kl(Bernoulli, Bernoulli)
def _kl_divergence(p: Bernoulli, q: Bernoulli) -> Array:
    return coin.kl_divergence(p._coin, q._coin)


@JS.register(Bernoulli, Bernoulli)
def _js_divergence(p: Bernoulli, q: Bernoulli, *, weight: Array) -> Array:
    return coin.js_divergence(p._coin, q._coin, weight)
