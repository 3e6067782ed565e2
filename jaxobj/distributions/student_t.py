"""Student's t distribution."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import derivative, divide, reciprocal, with_slopes
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._special import draws
from jaxobj._special.deviance import exp_excess
from jaxobj._special.elementary import exp
from jaxobj._special.series import log1p_of_fraction
from jaxobj._special.stirling import HALF_LOG_2PI, stirling_error
from jaxobj.distributions.base import on_support, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_entropy


class StudentT(LocationScale):
    """A Gaussian with heavy tails: an outlier's pull on `loc` fades as it moves away.

    Args:
        df: The degrees of freedom. 1 is the Cauchy distribution; the limit is `Normal`.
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
        self.df = POSITIVE.parameter(df, "df")
        super().__init__(loc, scale, log_scale=log_scale)

    def log_density(self, x: Array) -> Array:
        residual, inside, missing = self._residual(x)
        df, scale = POSITIVE.or_nan(self.df), self._scale
        width = scale.value * jnp.sqrt(df)
        # The smaller of the residual and the width over the larger: its square cannot overflow.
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
        slope_in_df = derivative(_log_normalizer)(df) + share / (2 * df)
        log_prob = with_slopes(
            _log_normalizer(df) - scale.log - 0.5 * (df + 1) * surprise,
            (residual, -(df + 1) * pull),
            (scale.log, df * share - rest),
            (df, slope_in_df - 0.5 * exp_excess(-surprise)),
        )
        return on_support(log_prob, inside, missing)

    def draw(self, key: Array, shape: Shape) -> Array:
        (first, second), half = jax.random.split(key), POSITIVE.or_nan(self.df) / 2
        stretch = exp(0.5 * (jnp.log(half) - draws.log_gamma(first, half, shape)))
        return self.loc + self._scale.value * stretch * jax.random.normal(second, shape, half.dtype)

    @property
    @statistic
    def mean(self) -> Array:
        """The mean, which needs more than 1 degree of freedom."""
        return jnp.where(self.df > 1, self.mode, jnp.nan)

    @property
    @statistic
    def variance(self) -> Array:
        """The variance. It is infinite from 1 to 2 degrees of freedom."""
        df = self.df
        finite = self._scale.value**2 * df / jnp.where(df > 2, df - 2, 1)
        return unless_invalid(jnp.where(df > 2, finite, jnp.inf), self.mean)

    @property
    @statistic
    def mode(self) -> Array:
        """The point of highest density."""
        return unless_invalid(self.loc, self._scale.log, POSITIVE.or_nan(self.df))


@register_entropy(StudentT)
def _entropy(p: StudentT) -> Array:
    df = POSITIVE.or_nan(p.df)
    standard = 0.5 + divide(jnp.full_like(df, 0.5), df) - _log_normalizer(df)
    standard += (df + 1) * derivative(_log_normalizer)(df)
    return standard + p._scale.log + jnp.zeros_like(p.loc)


def _log_normalizer(df: Array) -> Array:
    """log Γ((df + 1)/2) − log Γ(df/2) − ½·log(π·df), without its large terms."""
    half, inverse = df / 2, reciprocal(df)
    errors = stirling_error(half + 0.5) - stirling_error(half)
    return errors - half * exp_excess(jnp.log1p(inverse), 1 + inverse) - HALF_LOG_2PI
