"""The negative binomial distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, value_or_log
from jaxobj._core.derivatives import constant, divide, divide_or_zero, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.deviance import (
    Magnitude,
    deviance,
    exact_value,
    exp_excess,
    given_magnitude,
    log_ratio,
    magnitude,
)
from jaxobj._special.elementary import exp, larger
from jaxobj._special.exact import as_pair
from jaxobj._special.incomplete import beta_tails
from jaxobj._special.stirling import binomial_remainder, remainder_derivative, stirling_error
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid
from jaxobj.distributions.counts import as_counts, count_residual, next_count, with_zero_mean


class NegativeBinomial(Distribution):
    """Overdispersed counts, of variance mean + mean²/concentration. Counts may be fractional.

    With r the concentration and p = mean/(mean + r),
    log_prob(k) = log Γ(k + r) − log Γ(r) − log k! + k·log(p) + r·log(1 − p).

    Args:
        mean: The mean; it may be 0.
        log_mean: Its logarithm, in place of `mean`.
        concentration: The inverse of the dispersion. As it grows, the family tends to `Poisson`.

    Examples:
        >>> print(f"{NegativeBinomial(mean=5.0, concentration=1e8).log_prob(3):.4f}")
        -1.9634
    """

    discrete = True

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        log_mean: ArrayLike | None = None,
        concentration: ArrayLike,
    ) -> None:
        value, log = value_or_log("NegativeBinomial", "mean", mean, log_mean, NON_NEGATIVE)
        self.store(mean=value, log_mean=log)
        self.concentration = POSITIVE.parameter(concentration, "concentration")

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return unless_invalid(self._mean.value, POSITIVE.or_nan(self.concentration))

    @property
    def log_mean(self) -> Array:
        """The logarithm of the mean."""
        return self.read("log_mean", lambda q: q._mean.log)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return self.mean * (1 + divide(self.mean, self.concentration))

    @property
    @statistic
    def mode(self) -> Array:
        """The likeliest count; the larger at a tie."""
        r = self.concentration
        return jnp.floor(self.mean * larger(r - 1, 0) / r)

    @property
    def _mean(self) -> Magnitude:
        return given_magnitude(self.given("mean"), self.given("log_mean"), NON_NEGATIVE)

    def log_tails(self, x: Array) -> Tails:
        mean, r = self._mean, magnitude(POSITIVE.or_nan(self.concentration))
        count, beyond = next_count(x, r.log.dtype)
        never, always = mean.log == -jnp.inf, mean.log == jnp.inf
        logit = jnp.where(never | always, 0, r.log - mean.log)
        # The odds r : mean, in a form that holds also where exp(log_mean) overflows.
        plain = (mean.value < jnp.inf) & ~never
        odds = (
            as_pair(r.value).where(plain, as_pair(exp(constant(logit)))),
            exact_value(mean).where(plain, as_pair(jnp.ones_like(logit))),
        )
        tails = beta_tails((as_pair(r.value), count), odds, logit)
        tails = tails.at_ends(x, (x < 0) | (always & ~beyond), beyond | never)
        return with_zero_mean(tails, x, self.given("mean"))

    @property
    def endpoints(self) -> tuple[float, Array]:
        return 0.0, jnp.where(self._mean.log == -jnp.inf, 0, jnp.inf)

    def draw(self, key: Array, shape: Shape) -> Array:
        (first, second), r = jax.random.split(key), constant(POSITIVE.or_nan(self.concentration))
        return draws.poisson(
            second, self._mean.value * (draws.gamma(first, r, shape).value / r), shape
        )

    def log_density(self, x: Array) -> Array:
        mean, r = self._mean, POSITIVE.or_nan(self.concentration)
        count, inside = as_counts(x, r.dtype)
        k, trials = count.high, count.high + r

        # This is r/(k + r) times the binomial probability of k wins and r losses.
        win, loss = _chances(mean, magnitude(r))
        excess = jnp.where(mean.value < jnp.inf, count_residual(count, mean) * loss.value, -r)
        residual = refined(k * loss.value - r * win.value, excess)
        wins = Magnitude(trials * win.value, jnp.log(trials) + win.log)
        losses = Magnitude(trials * loss.value, jnp.log(trials) + loss.log)
        up = log_ratio(wins, magnitude(k), -residual)
        down = log_ratio(losses, magnitude(r), residual)
        value = deviance(k, wins.value, up) + deviance(r, losses.value, down)
        value += binomial_remainder(k, r) + jnp.log1p(k / r)

        # The gradient of `down` in r is 1/(k + r) − 1/(mean + r), which cancels when r is large.
        down_in_r = -divide(divide(residual, r), trials)
        along_mean = (mean.log, -win.value) if mean.given_as_log else (mean.value, -loss.value / r)
        down = with_slopes(down, along_mean, (r, down_in_r), (k, 1 / trials))

        if mean.given_as_log:
            in_mean = mean.log, residual
        else:
            plain = (divide_or_zero(k, mean.value) - 1) * loss.value
            in_mean = mean.value, refined(plain, jnp.where(k == 0, plain, residual / mean.value))
        # The digamma terms of the gradients, minus the logarithms that are in `up` and `down`.
        error_grad = stirling_error(trials, 1)
        errors = error_grad - stirling_error(r, 1)
        errors = refined(errors, jnp.where(k == 0, 0, errors))
        in_r = 0.5 * divide(k, r * trials) + errors - exp_excess(down, divide(losses.value, r))
        # At k = 1 those terms cancel as the mean vanishes, and the sum has a simpler form.
        odds = divide(jnp.minimum(win.value, 0.5), jnp.maximum(loss.value, 0.5))
        at_one = divide(win.value, r) - exp_excess(-jnp.log1p(odds), loss.value)
        at_one += (k - 1) * (down_in_r + 0.5 / trials**2 + stirling_error(trials, 2))
        in_r = jnp.where((k == 1) & (mean.value < jnp.minimum(r, 1)), at_one, in_r)
        in_k = jnp.where(
            k == 0, jnp.where(mean.value == 0, 0, wins.log), up
        ) - remainder_derivative(k)
        in_k += error_grad - divide(jnp.full_like(trials, 0.5), trials)
        possible = ~((mean.log == -jnp.inf) & (k > 0))
        log_prob = with_slopes(-value, in_mean, (r, in_r), (k, in_k), where=possible)
        return on_support(log_prob, inside, jnp.isnan(x))


def _chances(mean: Magnitude, r: Magnitude) -> tuple[Magnitude, Magnitude]:
    """mean/(mean + r) and r/(mean + r), even where exp(log_mean) overflows."""
    huge = mean.value == jnp.inf
    finite = exp(jnp.where(huge, 0, mean.log)) if mean.given_as_log else mean.value
    total = finite + r.value
    log_total = jnp.where(huge, mean.log, jnp.log(total))
    win = jnp.where(huge, 1, divide(finite, total))
    loss = jnp.where(huge, 0, divide(r.value, total))
    # The derivative of a quotient near 1 cancels, so take it from the smaller one.
    win, loss = jnp.where(win < loss, win, 1 - loss), jnp.where(win < loss, 1 - win, loss)
    return Magnitude(win, mean.log - log_total), Magnitude(loss, r.log - log_total)
