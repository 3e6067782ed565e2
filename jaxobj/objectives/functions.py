"""Any scalar function of the parameters, seen as an objective."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.display import name_of
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj.objectives.calls import split_aux
from jaxobj.objectives.objective import Objective, Terms


def as_objective(function: Callable[..., Any], name: str, has_aux: bool = False) -> Objective:
    """Leaves an objective as it is, and wraps any other function. Errors call it `name`."""
    return function if isinstance(function, Objective) else PlainObjective(function, name, has_aux)


class PlainObjective(Objective):
    """A user's own function. It is handed `sample_weight` only when one is given."""

    static_fields = ("has_aux", "name")

    def __init__(self, function: Callable[..., Any], name: str, has_aux: bool) -> None:
        self.function = as_pytree(function, name)
        self.name = name
        self.has_aux = has_aux

    def __repr__(self) -> str:
        return name_of(self.function)

    def split(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Terms, Any]:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        output = self.function(params, *data, **weights, **kwargs)
        value, aux = split_aux(output, self.has_aux, self.name)
        value = as_scalar(value, self.name)
        return Terms(value, jnp.zeros_like(value), jnp.zeros_like(value)), aux


def as_scalar(output: Any, name: str) -> Array:
    """Converts what a function to be minimised returned."""
    value = as_float(output, f"{name}'s result")
    if value.ndim:
        raise ValueError(
            f"{name} returned shape {value.shape}, but must return a scalar. Reduce it, for "
            "example with weighted_mean, or wrap a log-likelihood in mle_objective."
        )
    return value
