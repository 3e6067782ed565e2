"""Tweedie's compound Poisson-gamma distribution."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, Range, value_or_log
from jaxobj._core.derivatives import divide, refuse_derivative
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special.deviance import (
    Magnitude,
    deviance,
    exp_excess,
    given_magnitude,
    log_ratio,
    magnitude,
)
from jaxobj._special.elementary import exp
from jaxobj._special.stirling import stirling_error
from jaxobj.distributions.base import Distribution, on_support, statistic, unless_invalid
from jaxobj.distributions.gamma import Gamma
from jaxobj.distributions.poisson import Poisson

_POWER = Range("strictly between 1 and 2", lambda x: (x > 1) & (x < 2))
# The largest count that `_sum_from_one` handles, its number of terms, and that of `_sum_around`.
_SIZES = {"float32": (15, 42, 28), "float64": (34, 100, 56)}
_NO_DERIVATIVE = (
    "A Tweedie draw has no derivative, since its number of amounts is a count. Use "
    "jax.lax.stop_gradient on the draw, with a score-function estimator built on log_prob."
)


class Tweedie(Distribution):
    """The sum of a Poisson number of gamma amounts, such as a year's insurance claims or rainfall.

    It has a probability mass at 0 and a density above 0. The variance is dispersion·mean^power.
    With μ the mean, φ the dispersion and p the power,

    log_prob(y) = (y·μ^(1 − p)/(1 − p) − μ^(2 − p)/(2 − p))/φ + c(y, φ, p), where c(0, φ, p) = 0.

    So the NLL is the Tweedie deviance divided by 2φ, plus a term that does not depend on the mean.
    That term is included, so `dispersion` and `power` can be learned. There is no `log_cdf` or
    `quantile`.

    Args:
        mean: The mean; it may be 0.
        log_mean: Its logarithm, in place of `mean`: a regression's linear predictor.
        dispersion: The factor in the variance.
        power: Strictly between 1 and 2. The limit at 1 is a scaled `Poisson`, and at 2 a `Gamma`.

    Examples:
        >>> q = Tweedie(mean=4.0, dispersion=2.0, power=1.5)
        >>> print(f"{q.log_prob(0.0):.4f} {q.log_prob(4.0):.4f}")
        -2.0000 -2.4149
    """

    discrete = False

    def __init__(
        self,
        *,
        mean: ArrayLike | None = None,
        log_mean: ArrayLike | None = None,
        dispersion: ArrayLike,
        power: ArrayLike,
    ) -> None:
        value, log = value_or_log("Tweedie", "mean", mean, log_mean, NON_NEGATIVE)
        self.store(mean=value, log_mean=log)
        self.dispersion = POSITIVE.parameter(dispersion, "dispersion")
        self.power = _POWER.parameter(power, "power", "At 1 use Poisson, and at 2 Gamma.")

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        mean, dispersion, power = _checked(self)
        return unless_invalid(mean.value, dispersion, power)

    @property
    def log_mean(self) -> Array:
        """The logarithm of the mean."""
        return self.read("log_mean", lambda q: _checked(q)[0].log)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        mean, dispersion, power = _checked(self)
        return dispersion * exp(power * mean.log)

    @property
    def point_masses(self) -> tuple[float]:
        return (0.0,)

    def log_density(self, x: Array) -> Array:
        mean, dispersion, power = _checked(self)
        given = x.astype(power.dtype)
        # A fill value near the largest float counts as infinite, since its gradient would overflow.
        inside = (given >= 0) & (given < jnp.finfo(given.dtype).max / 1024)
        positive = inside & (given > 0)
        y, rise, fall = magnitude(jnp.where(positive, given, 1)), 2 - power, power - 1
        shape, log_unit = divide(rise, fall), jnp.log(dispersion * rise)
        # The expected numbers of amounts: if the mean were y, and at the mean.
        count = Magnitude(divide(y.value**rise, dispersion * rise), rise * y.log - log_unit)
        log_expected, u = rise * mean.log - log_unit, log_ratio(mean, y)
        largest = jnp.maximum(log_expected, jnp.where(positive, count.log - fall * u, 0))
        usable = ~(largest > math.log(jnp.finfo(given.dtype).max / 1024)) & (mean.log != -jnp.inf)
        expected = exp(rise * jnp.where(usable, mean.log, 0) - log_unit)
        u = jnp.where(usable & positive, u, 0)

        misfit = deviance(count.value, expected, rise * u)
        misfit += shape * deviance(count.value, exp(count.log - fall * u), -fall * u)
        # The log-density if the mean were y. It is a series that does not depend on the mean.
        peak = _log_series(count, shape) + 0.5 * jnp.log(shape) - math.log(2 * math.pi) - y.log
        cost = jnp.where(positive, misfit, expected)
        certain = jnp.where((mean.log == -jnp.inf) & ~positive, 0, jnp.inf) + 0 * expected
        cost = jnp.where(usable, cost, certain)
        value = jnp.where(positive, peak, 0) - cost
        return on_support(value, inside & (cost != jnp.inf), jnp.isnan(given))

    def draw(self, key: Array, shape: Shape) -> Array:
        (first, second), (mean, dispersion, power) = jax.random.split(key), _checked(self)
        expected = divide(exp((2 - power) * mean.log), dispersion * (2 - power))
        count = Poisson(rate=jnp.broadcast_to(expected, shape)).sample(first)
        amounts = jnp.where(count == 0, 1, count) * divide(2 - power, power - 1)
        scale = dispersion * (power - 1) * exp((power - 1) * mean.log)
        total = jnp.where(count == 0, 0, Gamma(amounts, 1 / scale).sample(second))
        return refuse_derivative(total, _NO_DERIVATIVE)


def _checked(q: Tweedie) -> tuple[Magnitude, Array, Array]:
    mean = given_magnitude(q.given("mean"), q.given("log_mean"), NON_NEGATIVE)
    return mean, POSITIVE.or_nan(q.dispersion), _POWER.or_nan(q.power)


def _log_series(count: Magnitude, shape: Array) -> Array:
    """log Σ exp(`_log_term`) over the numbers of amounts j ≥ 1, in a fixed number of steps."""
    many = count.value > _SIZES[shape.dtype.name][0]
    few = _sum_from_one(
        Magnitude(jnp.where(many, 1, count.value), jnp.where(many, 0, count.log)), shape
    )
    inputs = jnp.where(many, count.value, 100), shape
    around = lax.cond(many.any(), _sum_around, lambda m, _: jnp.zeros_like(m), *inputs)
    return jnp.where(many, around, few)


def _sum_from_one(count: Magnitude, shape: Array) -> Array:
    """For a small count. All entries share each j, so its Stirling errors cost little."""
    m = count.value
    # Relative to 8, a count in the middle of the range, the logarithms are small and so accurate.
    log_m = jnp.where(m > 1, jnp.log(jnp.where(m > 1, m, 8) / 8), count.log - math.log(8))

    def log_term(j: Array) -> Array:
        return _log_term(j, log_m - jnp.log(j / 8), m, shape)

    nearest = jnp.maximum(jnp.floor(lax.stop_gradient(m)), 1)
    largest = jnp.maximum(log_term(nearest), log_term(nearest + 1))
    return _log_sum(log_term, np.arange(1, _SIZES[m.dtype.name][1] + 1), largest)


def _sum_around(m: Array, shape: Array) -> Array:
    """For a large count. The terms then form a bell curve around it.

    If the bell is wide, the sum equals its integral, which a coarser grid also gives.
    """
    width, size = jnp.sqrt(m / (1 + shape)), _SIZES[m.dtype.name][2]
    stride = jnp.where(width > 1.6, 0.55 * width, 1)
    start = jnp.where(width > 1.6, 0, jnp.floor(lax.stop_gradient(m)) - m)

    def log_term(steps: Array | float) -> Array:
        offset = start + steps * stride
        present = m + offset > 0.5
        offset = jnp.where(present, offset, 0)
        value = _log_term(m + offset, -jnp.log1p(offset / m), m, shape)
        return jnp.where(present, value, -jnp.inf)

    largest = jnp.maximum(log_term(0.0), log_term(1.0))
    return jnp.log(stride) + _log_sum(log_term, np.arange(size) - size // 2 + 2, largest)


def _log_term(j: Array, u: Array, m: Array, shape: Array) -> Array:
    """The series' term for j amounts, given u = log(m/j), in a form with no large terms."""
    errors = stirling_error(j) + stirling_error(j * shape)
    return -(1 + shape) * j * exp_excess(u, m / j) - errors


def _log_sum(log_term: Callable[[Array], Array], inputs: np.ndarray, largest: Array) -> Array:
    largest = lax.stop_gradient(largest)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(total: Array, x: Array) -> tuple[Array, None]:
        return total + exp(log_term(x) - largest), None

    total = lax.scan(add, jnp.zeros_like(largest), inputs.astype(largest.dtype))[0]
    return largest + jnp.log(total)
