"""A table of estimates and their errors, as text and as HTML."""

import html
import math
from collections import Counter
from typing import Any, Self

import jax
import numpy as np

from jaxobj._core.labels import subscript
from jaxobj._core.paths import Path, leaves_with_paths, show, spread
from jaxobj._core.types import PyTree


class Summary(str):
    """The table as text. It shows itself without quotes, and in a notebook as HTML."""

    _html: str

    @classmethod
    def of(cls, columns: dict[str, Any], labels: list[str], notes: list[str]) -> Self:
        """A row for each label, and the notes below."""
        cells = ([f"{x:.6g}" for x in np.asarray(column)] for column in columns.values())
        head, body = ["", *columns], [[*row] for row in zip(labels, *cells, strict=True)]
        rows = [[_printable(cell) for cell in row] for row in (head, *body)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
        summary = cls("\n".join([*lines, "", *notes]))

        def tags(name: str, texts: list[str]) -> str:
            return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)

        entries = "".join(f"<tr>{tags('th', row[:1])}{tags('td', row[1:])}</tr>" for row in body)
        summary._html = (
            f"<table><thead><tr>{tags('th', head)}</tr></thead><tbody>{entries}</tbody></table>"
            f"{tags('p', notes)}"
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def labels(tree: PyTree, names: PyTree) -> list[str]:
    """A label for each entry of a tree of arrays, from a prefix tree of names or else its path."""
    found = leaves_with_paths(tree)
    paths = [path for path, _ in found]
    names = jax.tree.map(lambda x: np.asarray(x) if hasattr(x, "__array__") else x, names)
    given = spread(dict(leaves_with_paths(names, frozenset(paths))), paths, "names")
    uses = Counter(map(id, given))
    each = []
    for (path, leaf), entry in zip(found, given, strict=True):
        own = _leaf_labels(path, leaf.shape, entry)
        shared = entry is not None and uses[id(entry)] > 1
        each += [f"{'/'.join(path)}: {label}" for label in own] if shared else own
    return each


def _leaf_labels(path: Path, shape: tuple[int, ...], entry: Any) -> list[str]:
    given = np.asarray(("/".join(path) or "params") if entry is None else entry, object)
    if given.size == math.prod(shape):
        return [str(label) for label in given.flat]
    if given.shape != shape[: given.ndim]:
        raise ValueError(
            f"names has {given.size} labels for the leaf {show([path])}, of shape {shape}. Give "
            "one for each entry, or for each index of its first axis."
        )
    rest = shape[given.ndim :]
    return [f"{x}{subscript(place, rest)}" for x in given.flat for place in range(math.prod(rest))]


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
