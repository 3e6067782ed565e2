"""What every objective shares."""

import abc
from typing import Any

import jax
from jax import Array

from jaxobj._core.arrays import is_float
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import Value
from jaxobj.priors.kinks import Kinks


class Objective(Value, abc.ABC):
    """`objective(params, *data, sample_weight=None, **kwargs)` is a scalar to minimise.

    With `has_aux` it is `(scalar, aux)`. Other keywords go to the log-likelihood or loss.
    """

    static_fields = ("has_aux",)
    has_aux: bool

    def __call__(
        self, params: PyTree, *data: Any, sample_weight: ArrayLike | None = None, **kwargs: Any
    ) -> Any:
        value, aux = self.evaluate(params, data, sample_weight, kwargs, smooth=False)
        return (value, aux) if self.has_aux else value

    @abc.abstractmethod
    def evaluate(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Array, Any]:
        """The value and the auxiliary output. `smooth` leaves out the terms in `kinks`."""

    def kinks(self, params: PyTree) -> Kinks:
        return [None] * len(jax.tree.leaves(params))

    def _split_aux(self, output: Any, name: str) -> tuple[Any, Any]:
        if self.has_aux:
            if not isinstance(output, tuple | list) or len(output) != 2:
                raise TypeError(f"With has_aux=True, {name} must return a pair, (values, aux).")
            return output[0], output[1]
        if isinstance(output, tuple):
            raise TypeError(
                f"{name} returned a tuple. Return the values alone, or for (values, aux) build "
                "the objective with has_aux=True."
            )
        return output, None


def trainable_kinks(objective: Objective, params: PyTree) -> Kinks:
    """The objective's kinks, for the floating leaves alone."""
    pairs = zip(objective.kinks(params), jax.tree.leaves(params), strict=True)
    return [kink for kink, leaf in pairs if is_float(leaf)]
