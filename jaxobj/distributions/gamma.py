"""The gamma distribution."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import (
    constant,
    derivative,
    divide,
    divide_or_zero,
    refined,
    with_slopes,
)
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.convexity import shape_divergence
from jaxobj._special.deviance import Magnitude, deviance, log_ratio, magnitude
from jaxobj._special.elementary import exp, flushed, larger
from jaxobj._special.exact import as_pair, cross_difference, minus_product, rounded_here
from jaxobj._special.incomplete import gamma_tails
from jaxobj._special.stirling import (
    HALF_LOG_2PI,
    digamma_remainder,
    factorial_remainder,
    gamma_remainder,
    stirling_error,
)
from jaxobj._special.tails import Tails
from jaxobj.distributions.base import Distribution, direct_unless_close, on_support, statistic
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl


class Gamma(Distribution):
    """A distribution on x ≥ 0, with mean concentration/rate.

    With a the concentration, log_prob(x) = a·log(rate) + (a − 1)·log(x) − rate·x − log Γ(a).

    Args:
        concentration: The shape.
        rate: The inverse of the scale.

    Examples:
        >>> print(f"{Gamma(1e7, 1.0).log_prob(10_002_000.0):.4f}")
        -9.1782
    """

    discrete = False

    def __init__(self, concentration: ArrayLike, rate: ArrayLike) -> None:
        self.concentration = POSITIVE.parameter(concentration, "concentration")
        self.rate = POSITIVE.parameter(rate, "rate")

    def _valid(self) -> tuple[Array, Array]:
        return POSITIVE.or_nan(self.concentration), POSITIVE.or_nan(self.rate)

    def log_density(self, x: Array) -> Array:
        (a, rate), given = self._valid(), self._as_float(x)
        inside = (given >= 0) & (given < jnp.inf)
        x = jnp.where(inside, given, 0)
        zero, log_x = x == 0, jnp.log(jnp.where(x == 0, 1, x))
        scaled = Magnitude(rate * x, jnp.log(rate) + log_x)
        residual = constant(minus_product(a, rate, x))
        u = log_ratio(scaled, magnitude(a), -residual)
        # This is a/x times the Poisson probability of the count a at the mean rate·x.
        value = (jnp.log(a) - factorial_remainder(a)) - log_x - deviance(a, scaled.value, u)
        at_zero = jnp.where(a == 1, jnp.log(rate), (1 - a) * jnp.inf + rate)
        residual_less_one = jnp.where(a < 2, minus_product(a - 1, rate, x), residual - 1)
        log_prob = with_slopes(
            jnp.where(zero, at_zero, value),
            (a, jnp.where(zero, 0, u + digamma_remainder(a))),
            (rate, refined(divide(a, rate) - x, residual / rate)),
            (x, _quotient_minus(a - 1, x, rate, residual_less_one)),
            where=(~zero | (a == 1) | jnp.isnan(a + rate)) & (scaled.value != jnp.inf),
        )
        return on_support(log_prob, inside, jnp.isnan(given))

    def log_tails(self, x: Array) -> Tails:
        (a, rate), x = self._valid(), flushed(self._as_float(x))
        before, after = x <= 0, jnp.maximum(rate * x, x) > jnp.finfo(x.dtype).max / 2
        point = jnp.where(before | after | jnp.isnan(x), 1, x)
        scaled = as_pair(constant(rate)).times(as_pair(constant(point)))
        log_scaled = jnp.log(rate) + jnp.log(point)
        log_scaled = refined(
            log_scaled, jnp.where(scaled.high > 0, jnp.log(scaled.high), log_scaled)
        )
        return gamma_tails(as_pair(a), scaled, log_scaled).at_ends(x, before, after)

    def exact_draw(self, key: Array, shape: Shape) -> tuple[Array, ...]:
        a, rate = self._valid()
        standard = draws.gamma(key, a, shape)
        return draws.positive(divide(standard.value, rate)), standard.log - jnp.log(rate)

    def exact_log_density(self, *draw: Array) -> Array:
        (a, rate), (x, log_x) = self._valid(), draw
        log_scaled = log_x + jnp.log(rate)
        plain = exp(log_scaled)
        scaled = refined(plain, jnp.where(x > jnp.finfo(x.dtype).tiny, rate * x, plain))
        return log_density_of_log(a, Magnitude(scaled, log_scaled)) - log_x

    @property
    def endpoints(self) -> tuple[float, float]:
        return 0.0, jnp.inf

    @property
    @statistic
    def mean(self) -> Array:
        """The mean."""
        return divide(*self._valid())

    @property
    @statistic
    def variance(self) -> Array:
        """The variance."""
        return divide(self.mean, self.rate)

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        a, rate = self._valid()
        return divide(larger(a - 1, 0), rate)

    def _scaled_mean(self, q: "Gamma") -> tuple[Array, Array, Array]:
        """m = mean·q.rate, then m − q.concentration and log(m / q.concentration)."""
        (a, rate), (b, other_rate) = self._valid(), q._valid()
        log_scaled = jnp.log(a) + jnp.log(other_rate) - jnp.log(rate)
        scaled = Magnitude(divide(a * other_rate, rate), log_scaled)
        # The gradients divide by the rate again, and its square may overflow.
        gap = rounded_here(constant(cross_difference(a, other_rate, b, rate) / rate))
        gap = refined(scaled.value - b, gap)
        return scaled.value, gap, log_ratio(scaled, magnitude(b), gap)


def log_density_of_log(a: Array, x: Magnitude) -> Array:
    """a·log x − x − log Γ(a): the density of the logarithm of a gamma variable of rate 1."""
    u = log_ratio(x, magnitude(a))
    value = with_slopes(-deviance(a, x.value, u), (a, u), (x.log, a - x.value))
    return value - gamma_remainder(a)


@register_entropy(Gamma)
def _entropy(p: Gamma) -> Array:
    a, rate = p._valid()
    standard = HALF_LOG_2PI + 0.5 * jnp.log(a) + stirling_error(a)
    return standard + (a - 1) * digamma_remainder(a) - jnp.log(rate)


@register_cross_entropy(Gamma, Gamma)
def _cross_entropy(p: Gamma, q: Gamma) -> Array:
    (a, rate), (b, other_rate) = p._valid(), q._valid()
    scaled, gap, u = p._scaled_mean(q)
    direct = jnp.log(a) - jnp.log(rate) + stirling_error(b) + HALF_LOG_2PI - 0.5 * jnp.log(b)
    direct += (b - 1) * digamma_remainder(a) + deviance(b, scaled, u)
    gap_plus_one = jnp.where(b < 2, scaled - (b - 1), gap + 1)
    direct = with_slopes(
        direct,
        (a, divide(gap_plus_one, a) + (b - 1) * derivative(digamma_remainder)(a)),
        (rate, -divide(gap_plus_one, rate)),
        (b, digamma_remainder(a) - digamma_remainder(b) - u),
        (other_rate, divide(gap, other_rate)),
    )
    return direct_unless_close(direct, _entropy(p), _kl_divergence(p, q))


@register_kl(Gamma, Gamma)
def _kl_divergence(p: Gamma, q: Gamma) -> Array:
    (a, rate), (b, other_rate) = p._valid(), q._valid()
    scaled, gap, u = p._scaled_mean(q)
    of_means = with_slopes(
        deviance(b, scaled, u),
        (a, divide(gap, a)),
        (rate, -divide(gap, rate)),
        (b, -u),
        (other_rate, divide(gap, other_rate)),
    )
    return of_means + shape_divergence(a, b, b - a)


def _quotient_minus(a: Array, b: Array, c: Array, residual: Array) -> Array:
    """a/b − c, given the accurate residual a − b·c."""
    plain = divide_or_zero(a, b) - c
    return refined(plain, jnp.where((a == 0) | (b == 0), plain, residual / b))
