"""Several Gaussian priors on the same leaves, as one normalised prior."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float, cast_like, promote, with_rank
from jaxobj._core.derivatives import constant, divide, divide_or_zero, reciprocal
from jaxobj._core.types import PyTree
from jaxobj._special.exact import rounded_here
from jaxobj.priors.densities import GaussianPrior, gaussian_prior
from jaxobj.priors.prior import Moments, Prior
from jaxobj.priors.terms import add_up


def gaussian_product(*priors: Prior) -> Prior:
    """The normalised product of Gaussian priors, which may overlap.

    On each entry the precisions add, and the mean is the precision-weighted mean of the means.
    Use it to combine weight decay with elastic weight consolidation, or several earlier tasks.

    Args:
        *priors: Results of `gaussian_prior`.

    Returns:
        A `Prior`. Called on the parameters, it gives their log-density as one number.

    Examples:
        >>> decay, anchor = gaussian_prior(precision=1.0), gaussian_prior(precision=3.0, loc=2.0)
        >>> print(jax.grad(gaussian_product(decay, anchor))(1.5) == 0)
        True
    """
    factors = [x for p in priors for x in (p.factors if isinstance(p, GaussianProduct) else (p,))]
    gaussians = [x for x in factors if isinstance(x, GaussianPrior)]
    if not factors or len(gaussians) < len(factors):
        raise TypeError(
            f"gaussian_product takes one or more results of gaussian_prior, but got {priors}. "
            "Pass each as an argument of its own, and join any other prior with +."
        )
    return GaussianProduct(gaussians)


class GaussianProduct(Prior):
    """The factors' settings are prefix trees, so they are combined once the leaves are known."""

    normalized = True

    def __init__(self, factors: Sequence[GaussianPrior]) -> None:
        self.factors = tuple(factors)

    def __repr__(self) -> str:
        return f"gaussian_product({', '.join(map(repr, self.factors))})"

    def __call__(self, params: PyTree) -> Array:
        return -add_up(self.split(params))

    def split(self, params: PyTree) -> tuple[Array, Array]:
        rows = zip(jax.tree.leaves(params), self._combined(params), strict=True)
        rows = [(promote(as_float(w, "a parameter")), *found) for w, found in rows if found]
        leaves = [divide(w - cast_like(w, loc), cast_like(w, unit)) for w, loc, _, unit in rows]
        cost, rest = gaussian_prior(precision=[row[2] for row in rows]).split(leaves)
        log_units = (cast_like(w, jnp.log(unit)).mean() * w.size for w, *_, unit in rows if w.size)
        return cost, add_up([rest, *log_units])

    def selected(self, params: PyTree) -> list[bool]:
        return [*map(any, zip(*(x.selected(params) for x in self.factors), strict=True))]

    def moments(self, params: PyTree) -> list[Moments | None]:
        return [x and (x[0], x[1] * reciprocal(x[2]) ** 2) for x in self._combined(params)]

    def sharpened(self, factor: Array) -> Prior:
        return GaussianProduct([x.sharpened(factor) for x in self.factors])

    def _combined(self, params: PyTree) -> list[tuple[Array, Array, Array] | None]:
        each = zip(*(x.moments_in_units(params) for x in self.factors), strict=True)
        return [_combine([*filter(None, found)]) if any(found) else None for found in each]


def _combine(factors: list[tuple[Array | None, Array, Array]]) -> tuple[Array, Array, Array]:
    """The mean, precision·unit² and the unit. The unit is the smallest scale, to avoid overflow."""
    factors = with_rank(promote(factors), max(x.ndim for x in jax.tree.leaves(factors)))
    unit = constant(functools.reduce(jnp.minimum, (own / jnp.sqrt(x) for _, x, own in factors)))
    unit = jnp.where(unit == jnp.inf, 1, unit)
    shares = [rounded_here(x * divide(unit, own)) * divide(unit, own) for _, x, own in factors]
    precision = sum(shares[1:], shares[0])
    locs = zip((loc for loc, *_ in factors), shares, strict=True)
    pulls = (divide_or_zero(share, precision) * loc for loc, share in locs if loc is not None)
    return sum(pulls, jnp.zeros_like(precision)), precision, unit
