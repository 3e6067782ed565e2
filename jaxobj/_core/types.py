"""The types that appear in public signatures."""

from typing import Any, Protocol, TypeAlias

import jax
import numpy as np


class _Convertible(Protocol):
    def __array__(self) -> np.ndarray: ...


ArrayLike: TypeAlias = jax.Array | _Convertible | float | list[Any] | tuple[Any, ...] | range
"""A JAX or NumPy array, a pandas column or frame, a list or a Python scalar."""

PyTree: TypeAlias = Any
"""Any nest of containers that JAX can flatten, such as a dict of arrays or a module."""

Shape: TypeAlias = tuple[int, ...]
"""The sizes of an array's axes."""
