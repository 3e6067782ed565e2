"""The negative binomial distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._numerics.arrays import ArrayLike
from jaxobj._numerics.checks import NON_NEGATIVE, POSITIVE, value_or_log
from jaxobj._numerics.derivatives import derivative, divide, divide_or_zero, refined, with_slopes
from jaxobj._numerics.deviance import (
    Magnitude,
    deviance,
    exp_excess,
    given_magnitude,
    log_ratio,
    magnitude,
)
from jaxobj._numerics.stirling import binomial_remainder, factorial_slope, stirling_error
from jaxobj.distributions.base import Distribution, on_support
from jaxobj.distributions.counts import as_counts, count_residual


class NegativeBinomial(Distribution):
    """Overdispersed counts, of variance mean + mean²/concentration. Counts may be fractional.

    Args:
        mean: The mean; it may be 0.
        log_mean: Its logarithm, in place of `mean`.
        concentration: The inverse of the dispersion. The limit is `Poisson`.

    >>> print(f"{NegativeBinomial(mean=5.0, concentration=1e8).log_prob(3):.4f}")
    -1.9634
    """

    _discrete = True

    def __init__(
        self, *, mean: ArrayLike = None, log_mean: ArrayLike = None, concentration: ArrayLike
    ) -> None:
        self.mean, self.log_mean = value_or_log(
            "NegativeBinomial", "mean", mean, log_mean, NON_NEGATIVE
        )
        self.concentration = POSITIVE.parameter(concentration, "concentration")
        self._check_parameters()

    def _log_prob(self, x: Array) -> Array:
        mean = given_magnitude(self.mean, self.log_mean, NON_NEGATIVE)
        r = POSITIVE.or_nan(self.concentration)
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

        if mean.given_as_log:
            in_mean = mean.log, residual
        else:
            plain = (divide_or_zero(k, mean.value) - 1) * loss.value
            in_mean = mean.value, refined(plain, jnp.where(k == 0, plain, residual / mean.value))
        # The digamma functions of the slopes, less the logarithms that `up` and `down` hold.
        error_slope = derivative(stirling_error)
        errors = jnp.where(k == 0, 0, error_slope(trials) - error_slope(r))
        errors = refined(error_slope(trials) - error_slope(r), errors)
        in_r = 0.5 * divide(k, r * trials) + errors - exp_excess(down, divide(losses.value, r))
        # At k = 1 those terms cancel as the mean vanishes, and the sum has a simpler form.
        at_one = win.value / r - exp_excess(-jnp.log1p(mean.value / r), loss.value)
        in_r = refined(in_r, jnp.where((k == 1) & (mean.value < 1), at_one, in_r))
        in_k = jnp.where(k == 0, jnp.where(mean.value == 0, 0, wins.log), up) - factorial_slope(k)
        in_k += error_slope(trials) - divide(jnp.full_like(trials, 0.5), trials)
        possible = ~((mean.log == -jnp.inf) & (k > 0))
        log_prob = with_slopes(-value, in_mean, (r, in_r), (k, in_k), where=possible)
        return on_support(log_prob, inside, jnp.isnan(x))


def _chances(mean: Magnitude, r: Magnitude) -> tuple[Magnitude, Magnitude]:
    """mean/(mean + r) and r/(mean + r), even where exp(log_mean) overflows."""
    huge = mean.value == jnp.inf
    finite = jnp.exp(jnp.where(huge, 0, mean.log)) if mean.given_as_log else mean.value
    total = finite + r.value
    log_total = jnp.where(huge, mean.log, jnp.log(total))
    win = Magnitude(jnp.where(huge, 1, divide(finite, total)), mean.log - log_total)
    return win, Magnitude(jnp.where(huge, 0, divide(r.value, total)), r.log - log_total)
