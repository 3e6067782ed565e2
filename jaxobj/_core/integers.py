"""Catches a parameter that was started as 1 and not as 1.0, which a fit would leave as it is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxobj._core.programs import flow
from jaxobj._core.types import PyTree


def refuse_integer_starts(function: Callable[[PyTree], Array], params: PyTree) -> None:
    """Raises if `function` computes with an integer leaf as it would with a float.

    Counters, indices, sizes and seeds are allowed, and so are the fields of a callable module.
    """
    found, structure = jax.tree.flatten_with_path(params, is_leaf=callable)
    leaves = [leaf for _, leaf in found]

    def operands(places: list[int]) -> list[int]:
        def replaced(*new: Array) -> Array:
            changes = dict(zip(places, new, strict=True))
            return function(structure.unflatten(changes.get(i, x) for i, x in enumerate(leaves)))

        try:
            jaxpr = jax.make_jaxpr(replaced)(*(jnp.asarray(leaves[i]) for i in places)).jaxpr
        except (TypeError, IndexError, ValueError, OverflowError):
            return []  # JAX raises these when a shape, a slice or a branch needs a concrete value.
        return [i for i in places if any(flow(jaxpr, [i == j for j in places])[0])]

    arrays = [i for i, x in enumerate(leaves) if _is_integer_array(x)]
    numbers = [[i] for i, x in enumerate(leaves) if type(x) is int]
    for places in filter(None, [arrays, *numbers]):
        for index in operands(places):
            raise TypeError(
                f"params{keystr(found[index][0])} is an integer, so it would not be fitted. Start "
                "it as a float (1.0, not 1). If it is a constant, take it out of params and close "
                "over it."
            )


def _is_integer_array(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.integer)
