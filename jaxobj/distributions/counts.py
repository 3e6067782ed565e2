"""The pieces that the count families share."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float
from jaxobj._core.derivatives import constant, refined, with_slopes
from jaxobj._special.deviance import Magnitude, magnitude
from jaxobj._special.elementary import exp
from jaxobj._special.exact import Pair, as_pair, exp_pair
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj._special.tails import Tails


def as_counts(x: Array, dtype: np.dtype) -> tuple[Pair, Array]:
    """The counts, with 0 for those outside the support, and the mask of those inside.

    A fill value near the largest float counts as infinite, since its gradients would overflow.
    """
    high, low = as_pair(x, dtype)
    inside = (high >= 0) & (high < jnp.finfo(dtype).max / 1024)
    return Pair(jnp.where(inside, high, 0), jnp.where(inside, low, 0)), inside


def next_count(x: Array, dtype: np.dtype) -> tuple[Pair, Array]:
    """The least count above `x`, or 1 outside the support; and whether `x` is after all counts."""
    count, inside = as_counts(jnp.floor(x) if is_float(x) else x, dtype)
    return constant(count.plus(as_pair(jnp.ones_like(count.high)))), ~inside & (x > 0)


def with_zero_mean(tails: Tails, x: Array, mean: Array | None) -> Tails:
    """Corrects the gradient at a mean of 0: there log P(X ≤ 0) is 0, with derivative −1.

    `mean` is `None` if the parameter was given as a logarithm, which needs no correction.
    """
    if mean is None:
        return tails
    return tails._replace(below=jnp.where((mean == 0) & (x >= 0) & (x < 1), 0 - mean, tails.below))


def count_residual(count: Pair, mean: Magnitude) -> Array:
    """count − mean, without the rounding of a mean that was given as its logarithm."""
    plain = count.high - mean.value
    if not mean.given_as_log:
        return plain + count.low
    high, low = exp_pair(constant(mean.log))
    return refined(plain, (count.high - high) + (count.low - low))


def count_entropy(odds: Magnitude, trials: Array | None = None) -> Array:
    """The entropy of a binomial whose odds are at most 1, or of a Poisson if `trials` is `None`.

    For a Poisson, pass the rate as `odds`.
    """
    chance, variance = 0.0, odds
    if trials is not None:
        chance = odds.value / (1 + odds.value)
        variance = magnitude(trials * chance * (1 - chance))
    # Above a variance of `wide` the series is exact to rounding. Below it, `steps` terms suffice.
    wide, steps = (1e4, 900) if odds.value.dtype == jnp.float64 else (40, 46)
    narrow = ~(variance.value > wide)
    small = exp(jnp.where(narrow, odds.log, -jnp.inf)) if odds.given_as_log else odds.value
    summed = _walk_from_mode(jnp.where(narrow, small, 0), odds.log, trials, steps)

    log_variance = jnp.where(narrow, 0, variance.log)  # The variance itself may overflow.
    inverse, fourth_powers = exp(-log_variance), chance**4 + (1 - chance) ** 4
    series = inverse * ((1 - 2 * chance) ** 2 / 12 + inverse * fourth_powers / 24)
    return jnp.where(narrow, summed, 0.5 * log_variance + (0.5 + HALF_LOG_2PI) - series)


def _walk_from_mode(odds: Array, log_odds: Array, trials: Array | None, steps: int) -> Array:
    """The entropy, from each count's probability relative to the mode's. No term is negative."""
    mode = jnp.floor(constant(odds if trials is None else (trials + 1) * (odds / (1 + odds))))

    def growth(count: Array) -> Array:
        """count·P(count) / P(count − 1)."""
        return odds if trials is None else odds * (trials - (count - 1))

    def step(state: tuple, distance: Array) -> tuple[tuple, None]:
        above, below, sums = state
        above *= growth(mode + distance) / (mode + distance)
        left = mode + 1 - distance
        below *= jnp.where(left > 0, left, 0) / jnp.where(left > 0, growth(left), 1)
        up, down = (-w * jnp.log(jnp.where(w > 0, w, 1)) for w in (above, below))
        terms = above + below, up + down, distance * (above - below), distance * (up - down)
        return (above, below, tuple(map(jnp.add, sums, terms))), None

    one = jnp.ones_like(growth(mode))
    start, distances = (one, one, (0 * one,) * 4), jnp.arange(1, steps + 1, dtype=odds.dtype)
    sums = lax.scan(step, start, distances)[0][2]
    surprise, offset, joint = (x / (1 + sums[0]) for x in sums[1:])
    # The gradient in the natural parameter is the covariance of the count and its surprise.
    return with_slopes(jnp.log1p(sums[0]) + surprise, (log_odds, joint - offset * surprise))
