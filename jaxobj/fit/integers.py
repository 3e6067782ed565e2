"""Catches a parameter that was started as 0 and not as 0.0, which a fit would leave as it is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import DictKey, SequenceKey, keystr

from jaxobj._numerics.arrays import PyTree
from jaxobj._numerics.checks import Shape


def refuse_integer_parameters(function: Callable[[PyTree], Array], params: PyTree) -> None:
    """Raises if `function` computes with an integer leaf as it would with a float.

    A counter that it ignores passes, and so do a size, an index and the fields of a module.
    """
    found, structure = jax.tree.flatten_with_path(params)

    def at(index: int, new: Any) -> Array:
        leaves = (new if i == index else leaf for i, (_, leaf) in enumerate(found))
        return function(structure.unflatten(leaves))

    for index, (path, leaf) in enumerate(found):
        plain = all(isinstance(key, DictKey | SequenceKey) for key in path)
        if not (plain and _is_integer(leaf)):
            continue
        if _is_operand(functools.partial(at, index), jnp.shape(leaf)):
            raise TypeError(
                f"params{keystr(path)} is an integer, so it would not be fitted. Start it as a "
                "float (0.0, not 0). If it is a constant, take it out of params and close over it."
            )


def _is_integer(leaf: Any) -> bool:
    return type(leaf) is int or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer))


def _is_operand(function: Callable[[Any], Array], shape: Shape) -> bool:
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct(shape, jnp.float32))
    except Exception:  # The user's code needs an integer, or a value known while tracing.
        return False
    try:
        # With out_axes=None, vmap raises exactly when the result depends on the argument. That
        # stays an integer here, so that a prior on every floating leaf does not count as a use.
        batch = jax.ShapeDtypeStruct((1, *shape), jnp.int32)
        jax.eval_shape(jax.vmap(function, out_axes=None), batch)
    except (TypeError, ValueError):
        return True
    return False
