"""Compiles a call on the user's behalf."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, is_float


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with every leaf that is not an array or a float taken as static."""

    @jax.jit(static_argnums=(1, 2))
    def run(arrays: list[Any], others: tuple[Any, ...], structure: Any) -> Any:
        leaves = (a if a is not None else b for a, (_, b) in zip(arrays, others, strict=True))
        return function(*structure.unflatten(leaves))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [_traced(x) for x in leaves]
        others = (x if a is None else None for a, x in zip(arrays, leaves, strict=True))
        return run(arrays, tuple((type(x), x) for x in others), structure)

    return call


def _traced(leaf: Any) -> Any:
    """The leaf as an argument of compiled code, or `None` if it is static."""
    if isinstance(leaf, Array | np.ndarray | np.generic | float):
        return leaf
    if hasattr(leaf, "tocsr"):
        raise TypeError(
            "A SciPy sparse matrix cannot enter compiled code. Pass x.toarray(), or "
            "jax.experimental.sparse.BCOO.from_scipy_sparse(x)."
        )
    if is_float(leaf):  # such as a pandas column among the parameters
        return as_array(leaf, "params")
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"A {type(leaf).__name__} is neither an array nor hashable, so it cannot enter "
            "compiled code. Convert it with np.asarray, or close over it."
        )
    return None
