"""The leaves of a parameter tree that a fit moves, and the way back to the whole tree."""

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, is_float, working_dtype
from jaxobj._core.types import PyTree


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


def float_arrays(params: PyTree) -> PyTree:
    """Makes the floating leaves arrays. Python floats take the working dtype of the others."""
    params = jax.tree.map(lambda x: as_array(x, "params") if is_float(x) else x, params)
    dtype = working_dtype(params)
    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) and x.weak_type else x, params)
