"""Everything that you need to write your own family, KL or prior."""

from jaxobj._core.arrays import as_array, as_float
from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, UNIT_INTERVAL, Range, value_or_log
from jaxobj._core.derivatives import divide, reciprocal, refuse_derivative, with_slopes
from jaxobj._special.deviance import (
    Magnitude,
    deviance,
    exp_excess,
    given_magnitude,
    log_ratio,
    magnitude,
)
from jaxobj._special.elementary import exp, expm1, softplus
from jaxobj._special.stirling import stirling_error
from jaxobj._special.tails import Level, Tails, mills_ratio, normal_log_cdf, normal_quantile
from jaxobj.distributions.base import Distribution, Kink, on_support, statistic, unless_invalid
from jaxobj.distributions.location_scale import LocationScale
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl
from jaxobj.priors.prior import Prior

__all__ = [
    "NON_NEGATIVE",
    "POSITIVE",
    "UNIT_INTERVAL",
    "Distribution",
    "Kink",
    "Level",
    "LocationScale",
    "Magnitude",
    "Prior",
    "Range",
    "Tails",
    "as_array",
    "as_float",
    "deviance",
    "divide",
    "exp",
    "exp_excess",
    "expm1",
    "given_magnitude",
    "log_ratio",
    "magnitude",
    "mills_ratio",
    "normal_log_cdf",
    "normal_quantile",
    "on_support",
    "reciprocal",
    "refuse_derivative",
    "register_cross_entropy",
    "register_entropy",
    "register_kl",
    "softplus",
    "statistic",
    "stirling_error",
    "unless_invalid",
    "value_or_log",
    "with_slopes",
]
