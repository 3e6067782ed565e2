"""The probability of a success, stored either as a logit or as a probability."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import UNIT_INTERVAL
from jaxobj._core.derivatives import constant, divide_or_zero, refined, times, with_slopes
from jaxobj._special.deviance import Magnitude, deviance, log_ratio, magnitude
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.exact import Pair, as_pair, difference, exp_pair, minus_product
from jaxobj._special.series import log1p_of_fraction


class Coin(NamedTuple):
    """Both outcomes' probabilities, each accurate however small it is."""

    parameter: Array
    is_logit: bool
    success: Magnitude
    failure: Magnitude

    def log_odds(self) -> Array:
        """log(success / failure)."""
        if self.is_logit:
            return self.parameter
        return log_ratio(self.success, self.failure, 2 * self.parameter - 1)

    def log_likelihood(self, successes: Array, failures: Array) -> Array:
        """successes·log p + failures·log(1 − p)."""
        return times(successes, self.success.log) + times(failures, self.failure.log)

    def score(self, successes: Array, failures: Array, residual: Array | None = None) -> Array:
        """The gradient of `log_likelihood` with respect to the parameter.

        Its two terms cancel near the best fit. To avoid that, pass an accurate `residual`: the
        number of successes minus its expectation.
        """
        p, not_p = self.success.value, self.failure.value
        if self.is_logit:
            plain = successes * not_p - failures * p
            return plain if residual is None else refined(plain, residual)
        plain = divide_or_zero(successes, p) - divide_or_zero(failures, not_p)
        if residual is None:
            return plain
        return refined(plain, jnp.where(p * not_p == 0, plain, residual / (p * not_p)))

    def residual(self, trials: Pair, wins: Pair, losses: Pair) -> Array:
        """wins − trials·p, without rounding the expectation. It has no derivative."""
        parameter = constant(self.parameter)
        if not self.is_logit:
            low = wins.low - trials.low * parameter
            return constant(minus_product(wins.high, trials.high, parameter) + low)
        # With o the odds of the rarer outcome, its residual is (rare − common·o) / (1 + o).
        flip = parameter > 0
        rare = Pair(*(jnp.where(flip, a, b) for a, b in zip(losses, wins, strict=True)))
        common = Pair(*(jnp.where(flip, a, b) for a, b in zip(wins, losses, strict=True)))
        odds = exp_pair(-jnp.abs(parameter))
        excess = minus_product(rare.high, common.high, odds.high)
        excess += rare.low - common.low * odds.high - common.high * odds.low
        return constant(jnp.where(flip, -excess, excess) / (1 + odds.high))

    def rarer(self) -> tuple[Array, Array]:
        """The probability of the rarer outcome, and whether that is a failure."""
        flip = self.failure.value < self.success.value
        return jnp.where(flip, self.failure.value, self.success.value), flip

    def rules_out(self, successes: Array, failures: Array) -> Array:
        """Whether the outcome has probability 0."""
        never, always = (-jnp.inf, jnp.inf) if self.is_logit else (0, 1)
        return (
            jnp.where(self.parameter == never, successes, 0)
            + jnp.where(self.parameter == always, failures, 0)
            > 0
        )

    def chain(self, grad: Array) -> tuple[Array, Array]:
        """The `with_slopes` term for a gradient in the probability, by the chain rule.

        An infinite gradient is replaced by 0.
        """
        certain = jnp.isinf(self.success.log - self.failure.log)  # Here NaN is inf − inf.
        grad = jnp.where(jnp.isinf(grad) | (certain & jnp.isnan(grad)), 0, grad)
        if self.is_logit:
            grad *= self.success.value * self.failure.value
        return self.parameter, grad


def coin(logits: Array | None, probs: Array | None) -> Coin:
    """Builds a coin from either form. A probability outside [0, 1] gives NaN."""
    if logits is None:
        assert probs is not None
        p = UNIT_INTERVAL.or_nan(probs)
        log_not_p = jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))
        return Coin(p, False, magnitude(p), Magnitude(1 - p, log_not_p))
    # `where` picks one smooth branch at 0, where abs and maximum have a kink.
    likely = logits >= 0
    odds = exp(jnp.where(likely, -logits, logits))
    larger, log_larger = 1 / (1 + odds), -log1p_of_fraction(odds)
    success = Magnitude(
        jnp.where(likely, 1, odds) * larger, jnp.where(likely, 0, logits) + log_larger
    )
    failure = Magnitude(
        jnp.where(likely, odds, 1) * larger, jnp.where(likely, -logits, 0) + log_larger
    )
    return Coin(logits, True, success, failure)


def cross_entropy(p: Coin, q: Coin) -> Array:
    """−p·log q − (1 − p)·log(1 − q)."""
    value = -q.log_likelihood(p.success.value, p.failure.value)
    return _with_pair_grads(value, p, q, -q.log_odds())


def kl_divergence(p: Coin, q: Coin) -> Array:
    """The KL, as the sum of the two outcomes' deviances."""
    gap = _gap(p, q)
    up, down = log_ratio(q.success, p.success, gap), log_ratio(q.failure, p.failure, -gap)
    value = deviance(p.success.value, q.success.value, up)
    value += deviance(p.failure.value, q.failure.value, down)
    odds_ratio = p.parameter - q.parameter if p.is_logit and q.is_logit else down - up
    return _with_pair_grads(value, p, q, odds_ratio)


def js_divergence(p: Coin, q: Coin, weight: Array) -> Array:
    """The Jensen–Shannon divergence, as each outcome's deviances from the mixture."""
    gap = _gap(p, q)

    def outcome(a: Magnitude, b: Magnitude, gap: Array) -> tuple[Array, ...]:
        top = constant(jnp.maximum(a.log, b.log))
        top = jnp.where(top == -jnp.inf, 0, top)
        scaled = magnitude(weight * exp(a.log - top) + (1 - weight) * exp(b.log - top))
        mixed = Magnitude(weight * a.value + (1 - weight) * b.value, top + scaled.log)
        u, v = log_ratio(mixed, a, (1 - weight) * gap), log_ratio(mixed, b, -weight * gap)
        return deviance(a.value, mixed.value, u), deviance(b.value, mixed.value, v), u, v

    wins, losses = outcome(p.success, q.success, gap), outcome(p.failure, q.failure, -gap)
    own, other = wins[0] + losses[0], wins[1] + losses[1]
    return with_slopes(
        times(weight, own) + times(1 - weight, other),
        p.chain(times(weight, losses[2] - wins[2])),
        q.chain(times(1 - weight, losses[3] - wins[3])),
        (weight, jnp.where(jnp.isinf(own - other), 0, own - other)),
    )


def _with_pair_grads(value: Array, p: Coin, q: Coin, grad_in_p: Array) -> Array:
    grad_in_q = -q.score(p.success.value, p.failure.value, -_gap(p, q))
    terms = p.chain(grad_in_p), (q.parameter, grad_in_q)
    return with_slopes(value, *terms, where=value != jnp.inf)


def _gap(p: Coin, q: Coin) -> Array:
    """The probability of success under q minus that under p, without cancellation."""
    by_success, by_failure = q.success.value - p.success.value, p.failure.value - q.failure.value
    gap = jnp.where(p.success.value < 0.5, by_success, by_failure)
    if p.is_logit and q.is_logit:
        step = q.parameter - p.parameter
        close = p.success.value * q.failure.value * expm1(step)
        gap = jnp.where(jnp.abs(step) < 1, close, gap)
    elif not p.is_logit and not q.is_logit:
        gap = by_success
    else:
        logit, chance = (p, q) if p.is_logit else (q, p)
        one, given = jnp.ones_like(gap), constant(chance.parameter)
        wins = as_pair(given, given.dtype)
        excess = logit.residual(as_pair(one, one.dtype), wins, difference(one, given))
        gap = excess if p.is_logit else -excess
    return constant(gap)
