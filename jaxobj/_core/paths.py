"""Paths to the leaves of a parameter tree, written the same way for dicts, Flax and Equinox."""

from typing import Any

import jax

from jaxobj._core.data import from_frames
from jaxobj._core.types import PyTree

Path = tuple[str, ...]


def leaves_with_paths(
    tree: PyTree, stop_at: frozenset[Path] = frozenset()
) -> list[tuple[Path, Any]]:
    """The leaves in JAX's order. A list at one of the paths `stop_at` is one leaf."""

    def is_leaf(keys: tuple[Any, ...], node: Any) -> bool:
        return _is_box(node) or (isinstance(node, list | tuple) and _path(keys) in stop_at)

    found = jax.tree.leaves_with_path(from_frames(tree, "params"), is_leaf, is_leaf_takes_path=True)
    boxes = ((_path(keys), jax.tree.leaves(x) if _is_box(x) else [x]) for keys, x in found)
    return [(path, leaf) for path, leaves in boxes for leaf in leaves]


def spread(entries: dict[Path, Any], paths: list[Path], name: str) -> list[Any]:
    """For each path, the entry of the prefix tree that covers it, or `None`."""
    prefixes = {path[:end] for path in paths for end in range(len(path) + 1)}
    if stray := [path for path in entries if path not in prefixes]:
        raise ValueError(
            f"{name} has an entry at {show(stray)}, but the parameters have {show(paths)}. "
            "It must have the parameters' structure, or that of their upper levels."
        )
    covers = ((path[:end] for end in range(len(path) + 1)) for path in paths)
    return [next((entries[x] for x in cover if x in entries), None) for cover in covers]


def show(paths: list[Path], most: int = 30) -> str:
    """Paths for an error message."""
    shown = ", ".join(repr("/".join(path)) for path in paths[:most]) or "no leaves"
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most} more"


def _path(keys: tuple[Any, ...]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_box(node: Any) -> bool:
    """Whether this is one of Flax's wrappers of a single array, which add `value` to its path."""
    return any(
        kind.__module__.startswith("flax.") and kind.__name__ in ("Variable", "AxisMetadata")
        for kind in type(node).__mro__
    )
