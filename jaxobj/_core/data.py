"""A fit's data, from what users pass to JAX arrays."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array
from jaxobj._core.types import ArrayLike

Dataset = tuple[tuple[Any, ...], Array | None]
"""The data, and the weights of their observations."""


def as_data(data: tuple[Any, ...], sample_weight: ArrayLike | None) -> Dataset:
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
