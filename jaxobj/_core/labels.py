"""Names for the entries of a parameter tree, and for the rows of the data."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxobj._core.arrays import is_float
from jaxobj._core.trees import trainable
from jaxobj._core.types import PyTree

_SHOWN = 5  # entries or rows in one message
_SHARE = 0.3  # An entry is named if its contribution is at least this fraction of the largest.


def blamed(params: PyTree, parts: Any) -> str:
    """Names the entries that contribute most to a failure, given a flat vector of contributions."""
    parts = np.nan_to_num(np.abs(np.asarray(parts, float)), posinf=np.finfo(float).max)
    places = np.flatnonzero((parts > 0) & (parts >= _SHARE * parts.max(initial=0)))
    leaves = jax.tree.leaves_with_path(trainable(params))
    starts = np.cumsum([0] + [x.size for _, x in leaves])

    def name(place: int) -> str:
        number = np.searchsorted(starts, place, side="right") - 1
        path, leaf = leaves[number]
        return f"params{keystr(path)}{subscript(place - starts[number], leaf.shape)}"

    return _listed([name(int(place)) for place in places[:_SHOWN]], len(places))


def subscript(place: Any, shape: tuple[int, ...]) -> str:
    """The index of a flat place, as in `[0, 2]`. A scalar has none."""
    return str([int(i) for i in np.unravel_index(place, shape)]) if shape else ""


def bad_rows(log_probs: Any, data: tuple[Any, ...], weights: Any) -> str:
    """A sentence naming the rows of nonzero weight that are not finite, or "" if there are none."""
    arrays = [
        (f"data{keystr(path)}", np.asarray(x))
        for path, x in jax.tree.leaves_with_path(data)
        if is_float(x) and np.ndim(x)
    ]
    scores = [] if log_probs is None else [("The log-likelihood", np.asarray(log_probs))]
    for name, x in arrays + scores:
        bad = ~np.isfinite(x).all(tuple(range(1, x.ndim)))
        if weights is not None and np.shape(weights)[:1] == bad.shape:
            bad &= np.any(weights, tuple(range(1, np.ndim(weights))))
        if len(rows := np.flatnonzero(bad)):
            listed = _listed([*map(str, rows[:_SHOWN])], len(rows))
            return f"{name} is not finite in row{'s' * (len(rows) > 1)} {listed}."
    return ""


def _listed(shown: list[str], count: int) -> str:
    return ", ".join(shown) + f" and {count - len(shown):,} more" * (count > len(shown))
