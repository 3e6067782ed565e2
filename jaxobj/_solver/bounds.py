"""`bounds=`, from what users pass to a bound for each fitted leaf."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.checks import fits, is_concrete
from jaxobj._core.paths import leaves_with_paths, show, spread
from jaxobj._core.trees import floating
from jaxobj._core.types import PyTree

Bounds = tuple[list[Array | None], list[Array | None]]
"""A lower and an upper bound, or `None`, for each fitted leaf."""


def as_bounds(bounds: Any, params: PyTree) -> Bounds | None:
    """Spreads a pair of prefix trees over the fitted leaves."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            "bounds must be a pair, (lower, upper). Each is a number, None, or a tree like the "
            "parameters or their upper levels, as in bounds=({'w': 0.0}, None)."
        )
    found, moved = leaves_with_paths(params), floating(params)
    paths = [path for path, _ in found]

    def side(tree: PyTree, name: str) -> list[Array | None]:
        given = leaves_with_paths(tree, frozenset(paths))
        column = spread({path: as_float(x, name) for path, x in given}, paths, name)
        for (path, leaf), bound in zip(found, column, strict=True):
            if bound is not None and np.ndim(bound) and not fits(bound.shape, np.shape(leaf)):
                raise ValueError(
                    f"{name} has shape {bound.shape}, which does not broadcast to the shape "
                    f"{np.shape(leaf)} of the leaf {show([path])}. Give a scalar, or one for each "
                    "entry."
                )
        return list(itertools.compress(column, moved))

    lower, upper = side(bounds[0], "The lower bound"), side(bounds[1], "The upper bound")
    for path, low, high in zip(itertools.compress(paths, moved), lower, upper, strict=True):
        low, high = -jnp.inf if low is None else low, jnp.inf if high is None else high
        if is_concrete((low, high)) and not (np.asarray(low) <= np.asarray(high)).all():
            where = f" for the leaf {show([path])}" * bool(path)
            raise ValueError(
                f"bounds must have lower ≤ upper and no NaN, but do not{where}. Pass (lower, "
                "upper), with None or an infinity for no bound."
            )
    return lower, upper
