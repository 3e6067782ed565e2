"""Priors as values: log-densities over parameter trees that can be added."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.display import name_of
from jaxobj._core.listening import listening
from jaxobj._core.paths import leaves_with_paths, show
from jaxobj._core.types import PyTree
from jaxobj._core.value import as_pytree
from jaxobj.distributions.base import Kink
from jaxobj.priors.kinks import Kinks, as_l1_term, cost, off_kink
from jaxobj.priors.penalties import Penalty
from jaxobj.priors.terms import Term, add_up

Moments = tuple[Array | None, Array]
"""A Gaussian's mean, which is `None` for 0, and its precision."""


class Prior(Term):
    """`prior(params)` is log p(params). Leaves that it does not select have log-density 0.

    `first + second` combines two priors on different leaves. An overlap raises an error.

    A subclass needs only `__call__`. The attributes that its `__init__` sets are its leaves.
    """

    normalized: bool = False
    """Whether the density integrates to 1 over the leaves that it covers, as the evidence needs."""

    def split(self, params: PyTree) -> tuple[Array, Array]:
        """Returns two scalars that add up to −log p(params): the varying part, and a constant."""
        total = -self(params)
        return total, jnp.zeros_like(total)

    def kink(self, params: PyTree) -> PyTree:
        """The corners of −log p(params), which `minimize` and `train` then handle exactly.

        Returns:
            A single `Kink`, which is used for all the prior's leaves, or a tree like `params` with
            a `Kink` or `None` for each leaf. The default is `None`, for a smooth prior.
        """
        return None

    def kinks(self, params: PyTree) -> Kinks:
        declared = self.kink(params)
        if declared is None:
            return super().kinks(params)
        if isinstance(declared, Kink):
            return [as_l1_term(declared) if used else None for used in self.selected(params)]
        return [as_l1_term(x) for x in jax.tree.structure(params).flatten_up_to(declared)]

    def smooth_part(self, params: PyTree) -> Array:
        if not any(kinks := self.kinks(params)):
            return self(params)
        # At a corner the density's own gradient is a matter of convention, so step off it.
        leaves, structure = jax.tree.flatten(params)
        moved = [
            x if kink is None else off_kink(x, kink) for x, kink in zip(leaves, kinks, strict=True)
        ]
        costs = (cost(promote(x), kink) for x, kink in zip(moved, kinks, strict=True) if kink)
        with listening(None):  # The solver knows these kinks, and must not find them again.
            value = self(structure.unflatten(moved))
        return add_up([value, *map(jnp.asarray, costs)])

    def moments(self, params: PyTree) -> list[Moments | None] | None:
        """Returns each leaf's mean and precision, or `None` if this prior is not Gaussian.

        The entry for a leaf that is not selected is `None`.
        """
        return None

    def sharpened(self, factor: Array) -> "Prior":
        """Returns this Gaussian prior with its precision times `factor`. Other priors raise."""
        raise TypeError(f"{self!r} is not a Gaussian prior, and so has no precision to scale.")

    def __add__(self, other: Callable[[PyTree], Any]) -> "Prior":
        return SumPrior(self, as_prior(other))

    def __radd__(self, other: Any) -> "Prior":
        starts_a_sum = isinstance(other, int) and other == 0
        return self if starts_a_sum else SumPrior(as_prior(other), self)


class SumPrior(Prior):
    """Independent priors on disjoint leaves."""

    def __init__(self, *priors: Prior) -> None:
        self.parts: tuple[Prior, ...] = tuple(
            part for x in priors for part in (x.parts if isinstance(x, SumPrior) else (x,))
        )

    def __call__(self, params: PyTree) -> Array:
        self._refuse_overlap(params)
        return add_up(part(params) for part in self.parts)

    def split(self, params: PyTree) -> tuple[Array, Array]:
        self._refuse_overlap(params)
        costs, constants = zip(*(part.split(params) for part in self.parts), strict=True)
        return add_up(costs), add_up(constants)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    @property
    def normalized(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return all(part.normalized for part in self.parts)

    def selected(self, params: PyTree) -> list[bool]:
        self._refuse_overlap(params)
        masks = [part.selected(params) for part in self.parts]
        return [any(flags) for flags in zip(*masks, strict=True)]

    def smooth_part(self, params: PyTree) -> Array:
        self._refuse_overlap(params)
        return add_up(part.smooth_part(params) for part in self.parts)

    def kinks(self, params: PyTree) -> Kinks:
        each = zip(*(part.kinks(params) for part in self.parts), strict=True)
        return [next(filter(None, kinks), None) for kinks in each]

    def moments(self, params: PyTree) -> list[Moments | None] | None:
        self._refuse_overlap(params)
        each = [found for part in self.parts if (found := part.moments(params)) is not None]
        if len(each) < len(self.parts):
            return None
        return [next(filter(None, found), None) for found in zip(*each, strict=True)]

    def sharpened(self, factor: Array) -> Prior:
        return SumPrior(*(part.sharpened(factor) for part in self.parts))

    def _refuse_overlap(self, params: PyTree) -> None:
        # A term that is not normalised is just a factor, so it may overlap any other.
        masks = [x.selected(params) for x in self.parts if x.normalized]
        rows = zip(leaves_with_paths(params), *masks, strict=True)
        if twice := [path for (path, _), *flags in rows if sum(flags) > 1]:
            raise ValueError(
                f"The priors overlap: {show(twice)} would get a prior twice. Give each its own "
                "leaves with select=. For two Gaussians on one leaf use gaussian_product, and for "
                "L1 and L2 elastic_net_prior."
            )


class FunctionPrior(Prior):
    """A user's own function of the parameters. Its normalisation is unknown."""

    def __init__(self, function: Callable[[PyTree], Any]) -> None:
        self.function = as_pytree(function, "prior")

    def __call__(self, params: PyTree) -> Array:
        value = jnp.asarray(self.function(params))
        if value.ndim:
            raise ValueError(
                f"The prior returned shape {value.shape}, but log p(params) is one number. Sum "
                "it, or use prior_from(distribution)."
            )
        return value

    def __repr__(self) -> str:
        return name_of(self.function)


def as_prior(prior: Any) -> Prior:
    """Accepts a prior or a plain function, and catches the things mistaken for one."""
    if isinstance(prior, Prior):
        return prior
    if isinstance(prior, Penalty):
        raise TypeError(
            "A penalty is not a prior: it has the opposite sign and no strength. Use "
            "gaussian_prior or laplace_prior, or regularized_objective(loss, penalty, alpha)."
        )
    if hasattr(prior, "log_prob"):
        raise TypeError("A distribution is not yet a prior over a tree. Wrap it in prior_from().")
    return FunctionPrior(prior)
