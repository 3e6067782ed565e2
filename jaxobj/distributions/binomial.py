"""The binomial distribution."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_exact, as_float, is_float
from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.derivatives import constant, refined, times, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import coin, draws
from jaxobj._special.deviance import Magnitude, deviance, given_magnitude, log_ratio, magnitude
from jaxobj._special.elementary import smaller
from jaxobj._special.exact import Pair, as_pair, difference, exp_pair
from jaxobj._special.incomplete import beta_tails
from jaxobj._special.stirling import binomial_remainder, remainder_derivative
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import Distribution, on_support, statistic
from jaxobj.distributions.bernoulli import Trials
from jaxobj.distributions.counts import as_counts, count_entropy, next_count, with_zero_mean
from jaxobj.distributions.registry import register_entropy, register_kl


class Binomial(Trials):
    """The number of successes in independent trials. Counts may be fractional.

    With n trials, log_prob(k) = log C(n, k) + k·log(p) + (n − k)·log(1 − p).

    The KL needs equal `trials`, and is NaN where they differ. `sample` and the entropy need
    whole ones.

    Args:
        trials: The number of trials.
        logits: The log-odds of a success.
        probs: The probability of a success, in place of `logits`.

    Examples:
        >>> print(f"{Binomial(100_000_000, probs=1e-8).log_prob(2):.4f}")
        -1.6931
    """

    def __init__(
        self, trials: ArrayLike, *, logits: ArrayLike | None = None, probs: ArrayLike | None = None
    ) -> None:
        rounded, exact = NON_NEGATIVE.parameter(trials, "trials"), as_exact(trials, "trials")
        # A Python number is kept as one, so that a KL can compare two of them while tracing.
        self.trials = float(trials) if isinstance(trials, int | float | np.integer) else rounded
        # Leaves must be floats to be differentiable. `lost` is their rounding error in float32.
        lost = as_pair(exact, np.dtype("float32")).low.astype(int)
        self._lost = None if is_float(exact) else as_float(lost, "trials")
        super().__init__(logits=logits, probs=probs)

    def _trials(self) -> Pair:
        n = jnp.asarray(self.trials)
        exact = self._lost is None or n.dtype == jnp.float64
        return Pair(n, jnp.zeros_like(n) if exact else constant(jnp.asarray(self._lost)))

    def log_density(self, x: Array) -> Array:
        p, trials = self._coin, self._trials()
        wins, inside = as_counts(x, trials.high.dtype)
        # Trials are data, so they may hold padding. Invalid ones give NaN, but a finite gradient.
        known = NON_NEGATIVE.contains(trials.high)
        inside &= known & (trials.minus(wins).high >= 0)
        trials, wins = (Pair(*(jnp.where(inside, part, 0) for part in x)) for x in (trials, wins))
        losses = constant(trials.minus(wins))
        n, k = magnitude(trials.high), wins.high
        rest = refined(n.value - k, losses.high)
        residual = p.residual(trials, wins, losses)

        def side(count: Array, chance: Magnitude, excess: Array) -> tuple[Array, Array]:
            mean = Magnitude(n.value * chance.value, n.log + chance.log)
            u = log_ratio(mean, magnitude(count), -excess)
            log_mean = jnp.where(mean.value == 0, 0, mean.log)
            grad = jnp.where(count == 0, log_mean, u) - remainder_derivative(count)
            return deviance(count, mean.value, u), grad

        win_deviance, win_grad = side(k, p.success, residual)
        loss_deviance, loss_grad = side(rest, p.failure, -residual)
        log_prob = with_slopes(
            -win_deviance - loss_deviance - binomial_remainder(k, rest) + 0 * p.success.value,
            (p.parameter, p.score(k, rest, residual)),
            (k, win_grad - loss_grad),
            (n.value, loss_grad + remainder_derivative(n.value)),
            where=~p.rules_out(k, rest),
        )
        return on_support(log_prob, inside, jnp.isnan(x) | ~known)

    def log_tails(self, x: Array) -> Tails:
        p, n = self._coin, self._whole_trials()
        (count, beyond), one = next_count(x, n.dtype), as_pair(jnp.ones_like(n))
        rest = constant(Pair(n, self._trials().low)).minus(count).plus(one)
        beyond |= rest.high < 1
        never, always = p.success.log == -jnp.inf, p.failure.log == -jnp.inf
        parameter = jnp.where(never | always, 0.5, p.parameter)
        if p.is_logit:
            rarer = exp_pair(constant(-jnp.abs(parameter)))
            odds, logit = (
                (rarer.where(parameter < 0, one), one.where(parameter < 0, rarer)),
                parameter,
            )
        else:
            odds = as_pair(parameter), difference(one.high, constant(parameter))
            logit = coin.coin(None, parameter).log_odds()
        # More than k successes means that the (k + 1)th smallest of n uniform numbers is below p.
        above, below = beta_tails((count, one.where(beyond, rest)), odds, logit, small_shapes=False)
        tails = Tails(below, above).at_ends(x, (x < 0) | (always & ~beyond), beyond | never)
        if p.is_logit:
            return tails
        mirrored = with_zero_mean(Tails(*tails[::-1]), n - count.high, n * p.failure.value)
        above = jnp.where((x >= 0) & ~beyond, mirrored.below, tails.above)
        return with_zero_mean(Tails(tails.below, above), x, n * p.success.value)

    def inverse_cdf(self, level: Level) -> Array:
        return smaller(super().inverse_cdf(level), self._most())

    @property
    def endpoints(self) -> tuple[Array, Array]:
        p, n = self._coin, self._most()
        return jnp.where(p.failure.log == -jnp.inf, n, 0), jnp.where(
            p.success.log == -jnp.inf, 0, n
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        n, (chance, flip) = constant(self._whole_trials()), self._coin.rarer()
        rarer = Binomial(n, probs=chance)
        count = draws.binomial(key, n, chance, rarer.log_density, shape)
        return smaller(jnp.where(flip, n - count, count), self._most())

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return NON_NEGATIVE.or_nan(self._trials().high) * self._coin.success.value

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return self.mean * self._coin.failure.value

    @property
    @statistic
    def mode(self) -> Array:
        """The likeliest count; the larger at a tie."""
        n = self._whole_trials()
        return smaller(jnp.floor((n + 1) * self._coin.success.value), self._most())

    def _most(self) -> Array:
        """The largest float that does not exceed the trials. The nearest float might."""
        high, low = constant(self._trials())
        return jnp.where(low < 0, jnp.nextafter(high, 0), high)

    def _whole_trials(self) -> Array:
        n = NON_NEGATIVE.or_nan(self._trials().high)
        return jnp.where(n == jnp.floor(n), n, jnp.nan)

    def check_pair(self, q: Distribution) -> None:
        super().check_pair(q)
        own, other = self.trials, getattr(q, "trials", None)
        if isinstance(own, float) and isinstance(other, float) and own != other:
            raise ValueError(
                f"Binomials of {own:g} and {other:g} trials have no closed-form KL. Give them "
                "equal trials, or estimate it from the draws of p.sample_and_log_prob."
            )


@register_kl(Binomial, Binomial)
def _kl_divergence(p: Binomial, q: Binomial) -> Array:
    own, other = p._trials(), q._trials()
    equal = NON_NEGATIVE.contains(own.high) & (own.minus(other).high == 0)
    each = coin.kl_divergence(p._coin, q._coin)
    return jnp.where(equal, times(jnp.where(equal, own.high, 0), each), jnp.nan)


@register_entropy(Binomial)
def _entropy(p: Binomial) -> Array:
    n, (chance, flip) = constant(p._whole_trials()), p._coin.rarer()
    if p._coin.is_logit:
        odds = given_magnitude(None, jnp.where(flip, -p.logits, p.logits))
    else:
        odds = magnitude(chance / (1 - chance))
    return count_entropy(odds, n)
