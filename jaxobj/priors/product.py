"""Several Gaussian priors on the same leaves, as one normalised prior."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import promote, with_rank
from jaxobj._core.derivatives import divide_or_zero
from jaxobj._core.types import PyTree
from jaxobj.priors.densities import GaussianPrior, gaussian_prior
from jaxobj.priors.prior import Moments, Prior
from jaxobj.priors.terms import add_up


def gaussian_product(*priors: Prior) -> Prior:
    """The normalised product of Gaussian priors, which may overlap.

    On each entry the precisions add, and the mean is the precision-weighted mean of the means.
    Use it for weight decay beside elastic weight consolidation, or for several earlier tasks.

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
        rows = zip(jax.tree.leaves(params), self.moments(params), strict=True)
        leaves, loc, precision = zip(*((w, *found) for w, found in rows if found), strict=True)
        return gaussian_prior(precision=precision, loc=loc).split(leaves)

    def selected(self, params: PyTree) -> list[bool]:
        return [*map(any, zip(*(x.selected(params) for x in self.factors), strict=True))]

    def moments(self, params: PyTree) -> list[Moments | None]:
        each = zip(*(x.moments(params) for x in self.factors), strict=True)
        return [_combine([*filter(None, found)]) if any(found) else None for found in each]

    def sharpened(self, factor: Array) -> Prior:
        return GaussianProduct([x.sharpened(factor) for x in self.factors])


def _combine(factors: list[Moments]) -> Moments:
    factors = with_rank(promote(factors), max(x.ndim for x in jax.tree.leaves(factors)))
    precision = sum((x for _, x in factors[1:]), factors[0][1])
    pulls = (divide_or_zero(x, precision) * loc for loc, x in factors if loc is not None)
    return sum(pulls, jnp.zeros_like(precision)), precision
