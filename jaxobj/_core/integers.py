"""Catches a parameter that was started as 0 and not as 0.0, which a fit would leave as it is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import DictKey, SequenceKey, keystr

from jaxobj._core.types import PyTree


def refuse_integer_zeros(function: Callable[[PyTree], Array], params: PyTree) -> None:
    """Raises if `function` computes with a Python 0 among the leaves as it would with a float.

    A counter that it ignores passes, and so do an index and the fields of a module. Any other
    integer may well be meant as a constant.
    """
    found, structure = jax.tree.flatten_with_path(params)

    def at(index: int, new: Any) -> Array:
        leaves = (new if i == index else leaf for i, (_, leaf) in enumerate(found))
        return function(structure.unflatten(leaves))

    for index, (path, leaf) in enumerate(found):
        plain = all(isinstance(key, DictKey | SequenceKey) for key in path)
        if plain and type(leaf) is int and leaf == 0 and _is_operand(functools.partial(at, index)):
            raise TypeError(
                f"params{keystr(path)} is an integer, so it would not be fitted. Start it as a "
                "float (0.0, not 0). If it is a constant, take it out of params and close over it."
            )


def _is_operand(function: Callable[[Any], Array]) -> bool:
    try:
        jax.eval_shape(function, 0.0)
    except Exception:  # The user's code needs an integer, or a value known while tracing.
        return False
    try:
        # With out_axes=None, vmap raises exactly when the result depends on the argument. That
        # stays an integer here, so that a prior on every floating leaf does not count as a use.
        jax.eval_shape(jax.vmap(function, out_axes=None), jnp.zeros(1, int))
    except (TypeError, ValueError):
        return True
    return False
