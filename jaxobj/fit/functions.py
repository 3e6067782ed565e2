"""Any scalar function of the parameters, seen as an objective."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxobj._numerics.arrays import ArrayLike, PyTree, as_float, is_float
from jaxobj._numerics.value import as_pytree
from jaxobj.objectives.objective import Objective
from jaxobj.priors.terms import Kinks


class PlainObjective(Objective):
    """A user's own function. It is handed `sample_weight` only when one is given."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = as_pytree(function, "objective")
        self.has_aux = False

    def _evaluate(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Array, Any]:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        output = self.function(params, *data, **weights, **kwargs)
        if isinstance(output, tuple):
            raise TypeError("The objective returned a tuple. Return the scalar alone.")
        value = as_float(output, "The objective's result")
        if value.ndim:
            raise ValueError(
                f"The objective returned shape {value.shape}, but must return a scalar. If it is a "
                "log-likelihood, wrap it in mle_objective or map_objective."
            )
        return value, None


def as_objective(function: Callable[..., Any]) -> Objective:
    """Leaves an objective as it is, and wraps any other function."""
    return function if isinstance(function, Objective) else PlainObjective(function)


def trainable_kinks(objective: Objective, params: PyTree) -> Kinks:
    """The objective's kinks, for the floating leaves alone."""
    pairs = zip(objective._kinks(params), jax.tree.leaves(params), strict=True)
    return [kink for kink, leaf in pairs if is_float(leaf)]
