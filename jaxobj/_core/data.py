"""Converts the data of a fit to JAX arrays."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxobj._core.arrays import as_array, as_numpy, is_outside
from jaxobj._core.checks import require_one_index
from jaxobj._core.types import ArrayLike, PyTree

Dataset = tuple[tuple[Any, ...], Array | None]
"""The data, and the weights of their observations."""


def as_data(data: tuple[Any, ...], sample_weight: ArrayLike | None) -> Dataset:
    """Turns NumPy arrays, frames, columns and lists of numbers into JAX arrays, at any depth."""
    found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_numbers)
    named = [(f"data{keystr(path)}", leaf) for path, leaf in found]
    require_one_index({**dict(named), "sample_weight": sample_weight})

    def convert(name: str, leaf: Any) -> Any:
        wanted = _is_numbers(leaf) or (hasattr(leaf, "__array__") and not isinstance(leaf, Array))
        return as_array(leaf, name) if wanted else leaf

    weights = None if sample_weight is None else as_array(sample_weight, "sample_weight")
    return structure.unflatten(convert(*entry) for entry in named), weights


def from_frames(tree: PyTree, name: str) -> PyTree:
    """The tree, with NumPy arrays for the columns and frames of pandas, polars and the like."""
    if not any(map(is_outside, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map_with_path(
        lambda path, x: as_numpy(x, name + keystr(path)) if is_outside(x) else x, tree
    )


@contextlib.contextmanager
def explaining_frames(data: tuple[Any, ...]) -> Iterator[None]:
    """Says what to do when a model asks for a column of a frame that has become an array."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        frames = [x for x in jax.tree.leaves(data) if hasattr(x, "columns")]
        missing, text = getattr(error, "name", None), str(error)
        by_attribute = isinstance(getattr(error, "obj", None), Array | np.ndarray) and any(
            hasattr(frame, missing or "") for frame in frames
        )
        if by_attribute or (
            frames and re.search("string index|non-tuple sequence|only integers, slices", text)
        ):
            raise TypeError(
                "A DataFrame reaches the model as one array, without its names. To use columns "
                'by name, as in x["age"], pass dict(frame) in place of the frame, or with polars '
                "frame.to_dict()."
            ) from error
        raise


def _is_numbers(node: Any) -> bool:
    return (
        isinstance(node, list)
        and bool(node)
        and (isinstance(node[0], int | float | np.generic) or _is_numbers(node[0]))
    )
