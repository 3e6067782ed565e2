"""The Weibull distribution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import constant, divide, reciprocal, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.convexity import log_gamma_gap
from jaxobj._special.deviance import divide_by, exp_excess, log_ratio, magnitude
from jaxobj._special.draws import positive
from jaxobj._special.elementary import exp, expm1, flushed, smaller
from jaxobj._special.exact import (
    Pair,
    difference,
    exp_pair,
    log_pair,
    minus_product,
    rounded_here,
    stored,
)
from jaxobj._special.series import exp_minus_one, exp_quotient, log1p_of_fraction
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import direct_unless_close, on_support, statistic, unless_invalid
from jaxobj.distributions.location_scale import Scaled
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Weibull(Scaled):
    """A waiting time, with P(X > x) = exp(−(x/scale)^concentration) for x ≥ 0.

    With k the concentration, log_prob(x) = log(k/scale) + (k − 1)·log(x/scale) − (x/scale)^k.

    Args:
        concentration: The shape. Above 1 the hazard grows with time; 1 is the exponential.
        scale: The time by which 63% have ended.
        log_scale: Its logarithm, in place of `scale`: a survival regression's linear predictor.

    Examples:
        >>> print(f"{Weibull(2.0, 1.0).log_cdf(5.0):.4e}")
        -1.3888e-11
    """

    def __init__(
        self,
        concentration: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        log_scale: ArrayLike | None = None,
    ) -> None:
        self.concentration = POSITIVE.parameter(concentration, "concentration")
        super().__init__(scale, log_scale)

    def log_density(self, x: Array) -> Array:
        k, scale, given = self._k, self.checked_scale, flushed(self._as_float(x))
        (x, d, _), zero = self._log_time(given), given == 0
        inside = (given >= 0) & (given < jnp.inf)
        hazard = jnp.where(zero, 0, exp(k * d))
        excess = jnp.where(zero, -1, exp_minus_one(k * d, hazard))
        power = jnp.where(zero & (k != 1), (1 - k) * jnp.inf, (k - 1) * d)
        value = jnp.where(hazard == jnp.inf, -jnp.inf, jnp.log(k) - scale.log + power - hazard)
        in_x = jnp.where(hazard < 0.5, (k - 1) - k * hazard, -1 - k * excess)
        log_prob = with_slopes(
            value,
            (scale.log, k * excess),
            (k, jnp.where(zero, 0, reciprocal(k) - d * excess)),
            (given, jnp.where(zero, divide_by(-jnp.ones_like(x), scale), divide(in_x, x))),
            where=~jnp.isinf(value) & inside,
        )
        return on_support(log_prob, inside, jnp.isnan(given))

    def log_tails(self, x: Array) -> Tails:
        k, x = self._k, flushed(self._as_float(x))
        _, d, lost = self._log_time(x)
        overflows = exp(k * d) == jnp.inf
        above = jnp.where(overflows, -jnp.inf, -exp(jnp.where(overflows, 0, k * d)))
        tails = (unless_invalid(t, self.checked_scale.log) for t in (_log_cdf(k, d, lost), above))
        return Tails(*tails).at_ends(x, x <= 0, x == jnp.inf)

    def inverse_cdf(self, level: Level) -> Array:
        # The cumulative hazard of a small lower tail is that tail, which may have underflowed.
        tiny = level.lower & (level.log_mass < -40)
        hazard = jnp.where(tiny, 1, -level.tails().above)
        log_hazard = jnp.where(tiny, level.log_mass, jnp.log(hazard))
        return positive(self.checked_scale.value * exp(divide(log_hazard, self._k)))

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        scale, offset = (
            self.checked_scale,
            -divide(jax.random.gumbel(key, shape, self._k.dtype), self._k),
        )
        return positive(scale.value * exp(offset)), scale.log + jnp.zeros_like(offset), offset

    def exact_log_density(self, *draw: Array) -> Array:
        (_, log_scale, offset), k = draw, self._k
        log_hazard = k * (rounded_here(log_scale - self.checked_scale.log) + offset)
        overflows = exp(log_hazard) == jnp.inf
        log_hazard = jnp.where(overflows, 0, log_hazard)
        value = jnp.log(k) + log_hazard - exp(log_hazard) - (log_scale + offset)
        return jnp.where(overflows, -jnp.inf, value)

    @property
    def endpoints(self) -> tuple[float, float]:
        return 0.0, jnp.inf

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        step = reciprocal(self._k)
        return self.checked_scale.value * exp(log_gamma_gap(1 + step, step) - np.euler_gamma * step)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        step = reciprocal(self._k)
        spread = log_gamma_gap(1 + 2 * step, 2 * step) - 2 * log_gamma_gap(1 + step, step)
        return self.mean * self.mean * expm1(spread)

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        k = jnp.where(self._k <= 1, 2, self._k)
        return self.checked_scale.value * jnp.where(self._k <= 1, 0, ((k - 1) / k) ** (1 / k))

    @property
    def _k(self) -> Array:
        return POSITIVE.or_nan(self.concentration)

    def _log_time(self, given: Array) -> tuple[Array, Array, Array]:
        """x, log(x/scale) and the rounding error of that. They are 1, 0 and 0 unless 0 < x < ∞.

        The error matters because it is multiplied by the concentration and then exponentiated.
        """
        scale, usable = self.checked_scale, (given > 0) & (given < jnp.inf)
        x = jnp.where(usable, given, 1)
        plain, fixed = jnp.log(x) - scale.log, constant(x)
        if scale.given_as_log:
            high, low = log_pair(fixed)
            high, lost = difference(high, constant(scale.log))
            exact = Pair(high + low, difference(high, -low).low + lost)
        else:
            ratio = rounded_here(fixed / constant(scale.value))
            high, low = log_pair(ratio)
            exact = difference(high, -low - minus_product(fixed, ratio, scale.value) / fixed)
            in_range = (ratio > 0) & (ratio < jnp.inf)
            exact = Pair(jnp.where(in_range, exact.high, plain), jnp.where(in_range, exact.low, 0))
        d = stored(jnp.where(usable, refined(plain, exact.high), 0))
        return x, d, jnp.where(usable, constant(exact.low), 0)


def _log_cdf(k: Array, d: Array, lost: Array) -> Array:
    """log(1 − exp(−hazard)), for the cumulative hazard exp(k·(d + lost))."""
    t = smaller(rounded_here(k * d), 7)  # The survival exp(−e⁷) is 0 in any dtype.
    high, low = exp_pair(constant(t))
    rest = jnp.where(t < 7, k * lost - minus_product(t, k, d), 0)
    hazard = refined(exp(t), high + (low + high * rest))
    early, survival = hazard < 0.5, exp(-hazard)
    share = exp_quotient(jnp.where(early, -hazard, 0))  # The mass so far, over the hazard.
    odds = survival / jnp.where(early, share, 1 - survival)
    # The series needs odds of at most 1, which they are once the hazard passes log 2.
    middle = jnp.log(jnp.where(early, share, 1 - survival)) + jnp.where(early, t, 0)
    value = jnp.where(hazard < 1, middle, -log1p_of_fraction(odds))
    return with_slopes(unless_invalid(value, t), (t, jnp.where(early, odds, odds * hazard)))


@register_entropy(Weibull)
def _entropy(p: Weibull) -> Array:
    return np.euler_gamma * (1 - reciprocal(p._k)) + (p.checked_scale.log - jnp.log(p._k)) + 1


@register_cross_entropy(Weibull, Weibull)
def _cross_entropy(p: Weibull, q: Weibull) -> Array:
    shift, log_hazard, _ = _compare(p, q)
    direct = q.checked_scale.log - jnp.log(q._k) + exp(log_hazard)
    direct += (q._k - 1) * (np.euler_gamma * reciprocal(p._k) - shift)
    return direct_unless_close(direct, _entropy(p), _kl_divergence(p, q))


@register_kl(Weibull, Weibull)
def _kl_divergence(p: Weibull, q: Weibull) -> Array:
    _, log_hazard, of_shapes = _compare(p, q)
    return exp_excess(log_hazard) + of_shapes


def _compare(p: Weibull, q: Weibull) -> tuple[Array, Array, Array]:
    """log(p.scale/q.scale), h = log E_p[q's cumulative hazard], and the KL at h = 0."""
    ratio, step = divide(q._k, p._k), divide(q._k - p._k, p._k)
    step = refined(ratio, step)
    gap, shift = log_gamma_gap(ratio, step), log_ratio(p.checked_scale, q.checked_scale)
    log_factorial = gap + log_ratio(magnitude(q._k), magnitude(p._k)) - np.euler_gamma * step
    return shift, q._k * shift + log_factorial, gap
