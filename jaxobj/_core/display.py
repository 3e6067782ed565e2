"""Short descriptions of trees and functions, for reprs."""

import math
from typing import Any

import jax
import numpy as np

from jaxobj._core.arrays import is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.types import PyTree


def brief(tree: PyTree) -> str:
    """A scalar's value, an array's dtype and shape, or a tree's size."""
    leaves = jax.tree.leaves(tree)
    if not jax.tree_util.all_leaves([tree]):
        size = sum(math.prod(np.shape(x)) for x in leaves if is_float(x))
        return f"<{type(tree).__name__} of {size:,} number{'s' * (size != 1)}>"
    if not hasattr(tree, "dtype"):
        return repr(tree)
    if not tree.shape and is_concrete(tree) and not isinstance(tree, jax.ShapeDtypeStruct):
        return f"{float(tree):.6g}"
    return f"{tree.dtype}{list(tree.shape)}"


def name_of(function: Any) -> str:
    """A function's name, or the `repr` of a callable value."""
    while isinstance(function, jax.tree_util.Partial):
        function = function.func
    return getattr(function, "__name__", None) or repr(function)
