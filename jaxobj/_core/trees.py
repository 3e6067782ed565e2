"""Extracts the leaves of a parameter tree that are fitted, and puts them back."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, is_float, working_dtype
from jaxobj._core.types import PyTree


def settings(tree: PyTree) -> list[bool]:
    """Whether each leaf is a Python float in an Equinox module, such as a dropout rate.

    Equinox trains a module's arrays alone, and so does jaxobj.
    """
    return [
        _is_module(node) and type(leaf) is float
        for node in jax.tree.leaves(tree, is_leaf=_is_module)
        for leaf in jax.tree.leaves(node)
    ]


def floating(params: PyTree) -> list[bool]:
    """Whether each leaf is fitted."""
    pairs = zip(jax.tree.leaves(params), settings(params), strict=True)
    return [is_float(leaf) and not setting for leaf, setting in pairs]


def trainable(params: PyTree) -> PyTree:
    """The floating leaves as arrays, with `None` in place of the others."""
    leaves, structure = jax.tree.flatten(params)
    if any(
        isinstance(x, complex)
        or (isinstance(x, Array | np.ndarray) and x.dtype in ("complex64", "complex128"))
        for x in leaves
    ):
        raise TypeError("params has complex leaves. Store the real and imaginary parts apart.")
    moved = floating(params)
    if not any(moved):
        raise ValueError(
            "params has no floating-point leaf, so there is nothing to fit. Start from floats, "
            "such as 0.0 or jnp.zeros(3), and in an Equinox module from arrays."
        )
    kept = [x if flag else None for x, flag in zip(leaves, moved, strict=True)]
    return structure.unflatten(float_arrays(kept))


def merged(trained: PyTree, params: PyTree) -> PyTree:
    """`params` with its floating leaves replaced: the inverse of `trainable`."""
    new, (leaves, structure) = iter(jax.tree.leaves(trained)), jax.tree.flatten(params)
    pairs = zip(leaves, floating(params), strict=True)
    return structure.unflatten([next(new) if moved else x for x, moved in pairs])


def float_arrays(params: PyTree) -> PyTree:
    """Makes the floating leaves arrays. Python floats take the working dtype of the others."""
    params = jax.tree.map(lambda x: as_array(x, "params") if is_float(x) else x, params)
    dtype = working_dtype(params)
    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) and x.weak_type else x, params)


def _is_module(node: Any) -> bool:
    return any(
        kind.__module__.startswith("equinox.") and kind.__name__ == "Module"
        for kind in type(node).__mro__
    )
