"""Tweedie's compound Poisson-gamma distribution."""

import math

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
_TERMS = {"float32": 40, "float64": 100}
_SMOOTH = {"float32": 15, "float64": 34}  # Terms below e to the minus this do not count.
_NO_DERIVATIVE = (
    "A Tweedie draw has no derivative, since its number of amounts is a count. Use "
    "jax.lax.stop_gradient on the draw, with a score-function estimator built on log_prob."
)


class Tweedie(Distribution):
    """A Poisson number of gamma amounts, added up: the total of a year's claims, or of its rain.

    It has a probability at exactly 0 and a density above, and the variance dispersion·mean^power.
    Its NLL is the Tweedie deviance over 2·dispersion, plus a term that has no `mean` in it. That
    term is included, so `dispersion` and `power` can be learned. It has no `log_cdf` or `quantile`.

    Args:
        mean: The mean; it may be 0.
        log_mean: Its logarithm, in place of `mean`: a regression's linear predictor.
        dispersion: The factor in the variance.
        power: Strictly between 1 and 2. The limits are a scaled `Poisson`, and `Gamma`.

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
        positive, usable = inside & (given > 0), ~jnp.isinf(mean.log)
        y, log_mean = magnitude(jnp.where(positive, given, 1)), jnp.where(usable, mean.log, 0)
        rise, fall = 2 - power, power - 1
        shape, log_unit = divide(rise, fall), jnp.log(dispersion * rise)
        # The expected numbers of amounts: at the mean, and if the mean were y.
        expected = exp(rise * log_mean - log_unit)
        count = Magnitude(divide(y.value**rise, dispersion * rise), rise * y.log - log_unit)

        u = jnp.where(usable, log_ratio(mean, y), 0)
        misfit = deviance(count.value, expected, rise * u)
        misfit += shape * deviance(count.value, exp(count.log - fall * u), -fall * u)
        # At a mean of y, the density is a series that the mean has no part in.
        peak = _log_series(count, shape) + 0.5 * jnp.log(shape) - math.log(2 * math.pi) - y.log
        value = jnp.where(positive, peak - misfit, -expected)
        certain = jnp.where((mean.log < 0) & ~positive, 0 * expected, -jnp.inf + 0 * expected)
        value = jnp.where(usable, value, certain)
        return on_support(value, inside & (value != -jnp.inf), jnp.isnan(given))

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
    """log Σ exp(−(1 + shape)·deviance(j, count) − e(j) − e(j·shape)) over j ≥ 1.

    Here e is Stirling's error, so no large terms cancel. The terms are a bell around `count`. If
    it is wide and far from 0, the sum is the bell's integral, which a coarser grid gives too. So
    a fixed number of terms serves any count.
    """
    m, name = count.value, shape.dtype.name
    width = jnp.sqrt(divide(jnp.where(m > 1, m, 1), 1 + shape))
    smooth = (width > 1.5) & (m * (1 + shape) > _SMOOTH[name])
    nearest, stride = jnp.floor(lax.stop_gradient(m)), jnp.where(smooth, width / 2, 1)
    middle = jnp.maximum(nearest, _TERMS[name] // 2 + 1)

    def log_term(whole: Array, steps: Array | float) -> Array:
        """The term at the whole number, or on the coarse grid so many steps from the count."""
        offset = jnp.where(smooth, steps * stride, whole - m)
        j = jnp.where(smooth, m + offset, whole)
        present = j > 0.5
        j, offset = jnp.where(present, j, 1), jnp.where(present, offset, 0)
        close = jnp.abs(offset) < 0.5 * j
        u = jnp.where(close, jnp.log1p(-jnp.where(close, offset, 0) / j), count.log - jnp.log(j))
        value = (
            -(1 + shape) * j * exp_excess(u, m / j) - stirling_error(j) - stirling_error(j * shape)
        )
        return jnp.where(present, value, -jnp.inf)

    largest = jnp.maximum(log_term(nearest, 0.0), log_term(nearest + 1, 0.0))
    largest = lax.stop_gradient(largest)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(total: Array, steps: Array) -> tuple[Array, None]:
        return total + exp(log_term(middle + steps, steps) - largest), None

    grid = np.arange(-_TERMS[name] // 2, _TERMS[name] // 2, dtype=name)
    return largest + jnp.log(stride * lax.scan(add, jnp.zeros_like(largest), grid)[0])
