"""Users' trees on their way into compiled code, and back."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj._numerics.arrays import ArrayLike, PyTree, as_array, is_float
from jaxobj.priors.terms import float_arrays

Rows = tuple[tuple[Any, ...], Array | None]
"""The data, and the weights of their observations."""


def as_data(data: tuple[Any, ...], sample_weight: ArrayLike) -> Rows:
    """Turns NumPy arrays, pandas objects and lists of numbers into JAX arrays, at any depth."""

    def is_numbers(node: Any) -> bool:
        return (
            isinstance(node, list)
            and bool(node)
            and (isinstance(node[0], int | float | np.generic) or is_numbers(node[0]))
        )

    def convert(leaf: Any) -> Any:
        wanted = is_numbers(leaf) or (hasattr(leaf, "__array__") and not isinstance(leaf, Array))
        return as_array(leaf, "data") if wanted else leaf

    weights = None if sample_weight is None else as_array(sample_weight, "sample_weight")
    return jax.tree.map(convert, data, is_leaf=is_numbers), weights


def trainable(params: PyTree) -> PyTree:
    """The floating leaves as arrays, with `None` in place of the others."""
    leaves = jax.tree.leaves(params)
    if any(
        isinstance(x, complex)
        or (isinstance(x, Array | np.ndarray) and x.dtype in ("complex64", "complex128"))
        for x in leaves
    ):
        raise TypeError("params has complex leaves. Store the real and imaginary parts apart.")
    if not any(map(is_float, leaves)):
        raise ValueError(
            "params has no floating-point leaf, so there is nothing to fit. Start from floats, "
            "such as 0.0 or jnp.zeros(3)."
        )
    return jax.tree.map(lambda x: x if is_float(x) else None, float_arrays(params))


def merged(trained: PyTree, params: PyTree) -> PyTree:
    """`params` with its floating leaves replaced: the inverse of `trainable`."""
    new = iter(jax.tree.leaves(trained))
    return jax.tree.map(lambda x: next(new) if is_float(x) else x, params)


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
