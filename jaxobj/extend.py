"""All that a family, a KL or a prior written outside jaxobj needs."""

from jaxobj._core.arrays import as_array, as_float
from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, UNIT_INTERVAL, Range
from jaxobj._core.derivatives import with_slopes
from jaxobj.distributions.base import Distribution, on_support
from jaxobj.distributions.registry import register_cross_entropy, register_entropy, register_kl
from jaxobj.priors.prior import Prior

__all__ = [
    "NON_NEGATIVE",
    "POSITIVE",
    "UNIT_INTERVAL",
    "Distribution",
    "Prior",
    "Range",
    "as_array",
    "as_float",
    "on_support",
    "register_cross_entropy",
    "register_entropy",
    "register_kl",
    "with_slopes",
]
