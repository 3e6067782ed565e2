"""Student's t distribution."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE, Range
from jaxobj._core.derivatives import constant, derivative, divide, reciprocal, refined, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.deviance import exp_excess
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.exact import Pair, as_pair
from jaxobj._special.incomplete import beta_tails
from jaxobj._special.series import log1p_of_fraction
from jaxobj._special.stirling import HALF_LOG_2PI, stirling_error
from jaxobj._special.tails import Level, Tails, normal_log_cdf
from jaxobj.distributions.base import on_support, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_entropy

_DEGREES = Range("positive", lambda x: x > 0)


class StudentT(LocationScale):
    """A bell shape with heavy tails: the farther away an outlier is, the less it affects `loc`.

    With z = (x − loc)/scale, the density is
    (1 + z²/df)^(−(df + 1)/2) / (scale·√df·B(df/2, ½)).

    Args:
        df: The degrees of freedom. 1 is the Cauchy distribution, and inf is `Normal`.
        loc: The median.
        scale: The width.
        log_scale: Its logarithm, in place of `scale`.

    Examples:
        >>> print(f"{StudentT(3.0, 0.0, 1.0).log_prob(1e20):.2f}")
        -183.01
    """

    def __init__(
        self,
        df: ArrayLike,
        loc: ArrayLike,
        scale: ArrayLike | None = None,
        *,
        log_scale: ArrayLike | None = None,
    ) -> None:
        self.df = _DEGREES.parameter(df, "df")
        super().__init__(loc, scale, log_scale=log_scale)

    def log_density(self, x: Array) -> Array:
        gaussian = super().log_density(x)
        return jnp.where(self.df == jnp.inf, gaussian, self._heavy_log_density(x))

    def noise_log_density(self, z: Array) -> Array:
        # Used only where `df` is infinite. The formula for a finite `df` avoids z's overflow.
        z = jnp.where(self.df == jnp.inf, z, 0)
        return -0.5 * z * z - HALF_LOG_2PI

    def noise_tails(self, z: Array, lost: Array) -> Tails:
        df, lower = self._finite_df, z < 0
        central = z * z < float(jnp.finfo(z.dtype).eps) ** 0.5 * jnp.minimum(df, 1)
        size = jnp.where(central, 1, jnp.where(lower, -z, z))
        # P(|Z| > |z|) is a beta's lower tail at the odds df : z². Scale both to avoid overflow.
        lost_size = jnp.where(central | (size > 1e30), 0, jnp.where(lower, -lost, lost))
        exact = constant(Pair(jnp.minimum(size, 1e30), lost_size))
        one = as_pair(jnp.ones_like(size))
        odds = (
            as_pair(constant(df)).over(exact.where(size > 1, one)),
            exact.times(one.where(size > 1, exact)),
        )
        half = as_pair(jnp.full_like(df, 0.5))
        outside, within = beta_tails((as_pair(df / 2), half), odds, jnp.log(df) - 2 * jnp.log(size))
        # Near 0 the odds have no derivative, and three terms of the Taylor series are exact.
        near = jnp.where(central, jnp.where(lower, -z, z), 0)
        inner = 2 * exp(_log_normalizer(df)) * near * (1 - near * near * (1 + reciprocal(df)) / 6)
        log_mass = jnp.where(central, jnp.log1p(-inner), outside) - math.log(2)
        mass = jnp.where(central, 1 - inner, -expm1(within)) / 2
        heavy = Tails.from_one(lower, log_mass, mass, at_most_half=True)
        z = jnp.where(self.df == jnp.inf, z, 0)
        gaussian = normal_log_cdf(z, lost), normal_log_cdf(-z, -lost)
        return Tails(
            *(jnp.where(self.df == jnp.inf, *x) for x in zip(gaussian, heavy, strict=True))
        )

    def noise_quantile(self, level: Level) -> Array:
        z = super().noise_quantile(level)
        return refined(z, jnp.where(level.mass == 0.5, 0 * z, z))

    def _heavy_log_density(self, x: Array) -> Array:
        residual, inside, missing = self._residual(x)
        df, scale = self._finite_df, self.checked_scale
        width = scale.value * jnp.sqrt(df)
        # Divide the smaller of the residual and the width by the larger, so no square overflows.
        size = jnp.where(residual < 0, -residual, residual)
        far = size > width
        inverse = reciprocal(jnp.where(far, residual, width))
        ratio = jnp.where(far, width, residual) * inverse
        near_one = reciprocal(1 + ratio * ratio)
        pull = jnp.where(far, 1, ratio) * near_one * inverse
        share, rest = (jnp.where(x, 1, ratio * ratio) * near_one for x in (far, ~far))
        times_wider = size * reciprocal(width)
        # If that overflows, the residual's own logarithm is accurate enough.
        huge = times_wider == jnp.inf
        beyond = jnp.log(jnp.where(huge, size, jnp.maximum(times_wider, 1)))
        beyond -= jnp.where(huge, jnp.log(width), 0)
        surprise = with_slopes(
            2 * beyond + log1p_of_fraction(ratio * ratio),  # log(1 + residual²/width²)
            (residual, 2 * pull),
            (jnp.log(width), -2 * share),
        )
        grad_in_df = derivative(_log_normalizer)(df) + share / (2 * df)
        log_prob = with_slopes(
            _log_normalizer(df) - scale.log - 0.5 * (df + 1) * surprise,
            (residual, -(df + 1) * pull),
            (scale.log, df * share - rest),
            (df, grad_in_df - 0.5 * exp_excess(-surprise)),
        )
        return on_support(log_prob, inside, missing)

    def noise(self, key: Array, shape: Shape) -> Array:
        (first, second), half = jax.random.split(key), self._finite_df / 2
        log_stretch = 0.5 * (jnp.log(half) - draws.gamma(first, half, shape).log)
        stretch = exp(jnp.where(self.df == jnp.inf, 0, log_stretch))
        return stretch * jax.random.normal(second, shape, half.dtype)

    @property
    def _finite_df(self) -> Array:
        """The degrees of freedom, with a safe value in place of infinite ones."""
        return POSITIVE.or_nan(jnp.where(self.df == jnp.inf, 3, self.df))

    @property
    @statistic
    def mean(self) -> Array:
        """The mean, which needs more than 1 degree of freedom."""
        return jnp.where(self.df > 1, self.mode, jnp.nan)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance. It is infinite from 1 to 2 degrees of freedom."""
        df = self._finite_df
        inflation = jnp.where(self.df == jnp.inf, 1, df / jnp.where(df > 2, df - 2, 1))
        finite = self.checked_scale.value**2 * inflation
        return unless_invalid(jnp.where(df > 2, finite, jnp.inf), self.mean)


@register_entropy(StudentT)
def _entropy(p: StudentT) -> Array:
    df = p._finite_df
    standard = 0.5 + divide(jnp.full_like(df, 0.5), df) - _log_normalizer(df)
    standard += (df + 1) * derivative(_log_normalizer)(df)
    standard = jnp.where(p.df == jnp.inf, 0.5 + HALF_LOG_2PI, standard)
    return standard + p.checked_scale.log + jnp.zeros_like(p.loc)


def _log_normalizer(df: Array) -> Array:
    """log Γ((df + 1)/2) − log Γ(df/2) − ½·log(π·df), without its large terms."""
    half, inverse = df / 2, reciprocal(df)
    errors = stirling_error(half + 0.5) - stirling_error(half)
    return errors - half * exp_excess(jnp.log1p(inverse), 1 + inverse) - HALF_LOG_2PI
