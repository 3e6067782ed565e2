"""Converts what users pass into JAX arrays with a common dtype."""

import decimal
import numbers
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.types import ArrayLike, PyTree

Tree = TypeVar("Tree")

_MISSING = ("NoneType", "NAType")


def as_array(x: ArrayLike, name: str) -> Array:
    """Converts an array-like of real numbers or bools to a JAX array.

    Text, dates and complex numbers raise a `TypeError`.

    Args:
        x: A JAX or NumPy array, a column or data frame, a list or a scalar.
        name: What error messages call `x`.

    Returns:
        An array with the shape of `x`. Missing values become NaN. Integers that are too large for
        JAX's default integer type become floats.
    """
    if isinstance(x, list | tuple) and any(isinstance(v, Array) for v in jax.tree.leaves(x)):
        x = jnp.asarray(x)
    elif not isinstance(x, Array | bool | int | float):
        x = as_numpy(x, name)
    if not isinstance(x, int) and jnp.iscomplexobj(x):
        raise TypeError(f"{name} is complex. Pass its real and imaginary parts separately.")
    if type(x) is int or (not isinstance(x, Array) and np.asarray(x).dtype.kind in "iu"):
        # Without x64 JAX would wrap these around, and a huge count would become a small one.
        limit = np.iinfo(jnp.result_type(int))
        if np.any(x > limit.max) or np.any(x < limit.min):
            x = np.asarray(x, float)
    return jnp.asarray(x)


def as_exact(x: ArrayLike, name: str) -> Array:
    """As `as_array`, for counts and identities: an integer is never rounded."""
    array = as_array(x, name)
    if is_float(array) and not isinstance(x, Array) and (lost := rounding(x, name)) is not None:
        given = as_numpy(x, name) if not isinstance(x, int) else np.asarray(x)
        if given.dtype.kind in "iuO" and lost.any():
            raise ValueError(
                f"{name} holds the integer {given[lost != 0].flat[0]}, which fits in neither "
                'int32 nor float32. Turn on x64, with jax.config.update("jax_enable_x64", True), '
                "or pass float32 numbers if rounding does no harm."
            )
    return array


def rounding(x: ArrayLike, name: str) -> np.ndarray | None:
    """The rounding error of converting large host numbers to JAX's default float.

    A number is large if the float cannot hold every integer up to it. Returns `None` if none is.
    """
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)):
        return None
    dtype, given = jnp.result_type(float), as_numpy(float(x) if isinstance(x, int) else x, name)
    if given.dtype.itemsize < 4:
        return None
    limits, size = np.finfo(dtype), np.abs(given.astype(float))
    large = (size > 2 / limits.eps) & (size < limits.max)
    if not large.any():
        return None
    given = np.where(large, given, 0).astype(np.longdouble)
    return (given - given.astype(dtype)).astype(dtype)


def as_float(x: ArrayLike, name: str) -> Array:
    """Converts like `as_array`, and then turns integers and bools into floats.

    Args:
        x: An array-like.
        name: What error messages call `x`.

    Returns:
        A float array with the shape of `x`. Converted integers are weakly typed, so combining them
        with float32 gives float32.
    """
    x = as_array(x, name)
    if is_float(x):
        return x
    with jax.numpy_dtype_promotion("standard"):
        return x * 1.0


def is_float(x: Any) -> bool:
    """Whether `x` is a Python float or an array of floats."""
    if is_outside(x):
        x = as_numpy(x, "An array")
    return isinstance(x, float) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating))


def working_dtype(tree: PyTree) -> np.dtype:
    """float32, or float64 if a leaf is. With no float array at all, JAX's default float."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    sizes = [kind.dtype.itemsize for kind in types if not kind.weak_type]
    if not sizes:
        return jnp.result_type(float)
    return np.dtype(np.float64 if max(sizes) == 8 else np.float32)


def promote(tree: Tree) -> Tree:
    """Casts the floating leaves of a tree of arrays to their working dtype."""
    dtype = working_dtype(tree)
    return jax.tree.map(lambda x: jnp.asarray(x).astype(dtype) if is_float(x) else x, tree)


def with_rank(tree: Tree, rank: int) -> Tree:
    """Gives every leaf leading axes of size 1, since implicit rank promotion may be an error."""
    return jax.tree.map(lambda x: jnp.expand_dims(x, tuple(range(rank - x.ndim))), tree)


def cast_like(leaf: Array, setting: Array) -> Array:
    """A setting in the leaf's dtype, and ready to broadcast against it."""
    setting = setting.astype(leaf.dtype)
    return jnp.broadcast_to(setting, leaf.shape) if setting.ndim else setting


def is_outside(x: Any) -> bool:
    """Whether `x` is another library's array, such as a column or a frame of pandas or polars."""
    ours = isinstance(x, Array | np.ndarray | np.generic) or type(x).__module__.startswith("jax.")
    return not ours and hasattr(x, "__array__") and not hasattr(x, "__jax_array__")


def as_numpy(x: Any, name: str) -> np.ndarray:
    """Converts any host data to NumPy. Missing values become NaN. Text and dates raise an error."""
    try:
        array = _converted(x)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers ({error}). Encode text and dates as "
            "numbers."
        ) from None
    return array.view()  # JAX would reuse its conversion of the same object.


def _converted(x: Any) -> np.ndarray:
    # Asked for a whole frame, polars and Arrow would turn dates into numbers.
    columns = getattr(x, "iter_columns", None) or getattr(x, "itercolumns", None)
    if columns is not None:
        return np.stack([*map(_converted, columns())], axis=1)
    array = np.asarray(x)
    if array.dtype == object and hasattr(x, "columns"):  # pandas: mixed or nullable columns
        return np.stack([_converted(column) for _, column in x.items()], axis=1)
    if array.dtype == object and array.ndim:
        return _from_objects(array)
    if array.dtype.kind in "OSTUMm":
        raise TypeError(f"it is a {type(x).__name__} of dtype {array.dtype}")
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):  # What is masked is not data.
        return np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
    return array


def _from_objects(array: np.ndarray) -> np.ndarray:
    for kind in set(map(type, array.flat)):
        is_number = issubclass(kind, numbers.Real | decimal.Decimal | np.bool_ | Array)
        if kind is np.timedelta64 or not (is_number or kind.__name__ in _MISSING):
            raise TypeError(f"it holds a {kind.__name__}")
    found = np.array([np.nan if type(x).__name__ in _MISSING else x for x in array.flat])
    return (found.astype(float) if found.dtype == object else found).reshape(array.shape)
