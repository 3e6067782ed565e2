"""Which leaves of a parameter tree a prior or penalty covers."""

import dataclasses
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.display import name_of
from jaxobj._core.paths import Path, leaves_with_paths, show, spread
from jaxobj._core.trees import floating
from jaxobj._core.types import PyTree

Select: TypeAlias = str | Sequence[str] | Callable[[PyTree], PyTree] | PyTree | None
"""`None`, a glob, a list of globs, a prefix tree of bools, or a function that returns one."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """A `select` argument in hashable form. With no field set it is every floating leaf."""

    globs: tuple[str, ...] | None = None
    flags: tuple[tuple[Path, bool], ...] | None = None
    function: Callable[[PyTree], PyTree] | None = None

    def __repr__(self) -> str:
        if self.globs is not None:
            return repr(self.globs[0] if len(self.globs) == 1 else list(self.globs))
        if self.flags is not None:
            return f"[{show([path for path, flag in self.flags if flag], most=3)}]"
        return "None" if self.function is None else name_of(self.function)

    def of(self, params: PyTree) -> list[bool]:
        """Whether each leaf of `params` is selected."""
        found = leaves_with_paths(params)
        paths = [path for path, _ in found]
        pairs = zip(found, floating(params), strict=True)
        usable = [moved or _is_complex(leaf) for (_, leaf), moved in pairs]
        candidates = [path for path, ok in zip(paths, usable, strict=True) if ok]
        for glob in self.globs or ():
            if not any(_matches(path, glob) for path in candidates):
                raise ValueError(
                    f"select={glob!r} matches no floating-point leaf. A glob matches whole "
                    f"components at the end of a path, and the paths are {show(candidates)}."
                )
        chosen = [
            ok and wanted for ok, wanted in zip(usable, self._wanted(params, paths), strict=True)
        ]
        if not any(chosen):
            raise ValueError(
                f"No floating-point leaf is selected among {show(paths)}. Select at least one; "
                "integer leaves are passed over, so start parameters as floats (0.0, not 0)."
            )
        if bad := [
            path for (path, x), ok in zip(found, chosen, strict=True) if ok and _is_complex(x)
        ]:
            raise TypeError(
                f"The leaves {show(bad)} are complex. Store their real and imaginary parts as "
                "separate leaves, or leave them out with select=."
            )
        return chosen

    def _wanted(self, params: PyTree, paths: list[Path]) -> list[bool]:
        if self.globs is not None:
            return [any(_matches(path, glob) for glob in self.globs) for path in paths]
        flags = self.flags if self.function is None else _as_flags(self.function(params))
        if flags is None:
            return [True] * len(paths)
        return [bool(flag) for flag in spread(dict(flags), paths, "select")]


def as_selection(select: Select) -> Selection:
    """Tells the forms of `select` apart."""
    if select is None:
        return Selection()
    globs = [select] if isinstance(select, str) else select
    if isinstance(globs, list | tuple | set) and all(isinstance(glob, str) for glob in globs):
        return Selection(globs=tuple(globs))
    # An Equinox module of bools is callable too.
    leaves = jax.tree.leaves(select)
    if callable(select) and not (leaves and all(isinstance(x, bool | np.bool_) for x in leaves)):
        return Selection(function=select)
    return Selection(flags=_as_flags(select))


def _as_flags(tree: PyTree) -> tuple[tuple[Path, bool], ...]:
    found = leaves_with_paths(tree)
    for path, flag in found:
        if np.shape(flag) != () or not (
            isinstance(flag, bool) or getattr(flag, "dtype", 0) == np.bool_
        ):
            raise TypeError(
                f"select holds a {type(flag).__name__} at {show([path])}, but takes globs, or "
                "one bool for each leaf. To leave out single entries give them a precision or rate "
                "of 0."
            )
    return tuple((path, bool(flag)) for path, flag in found)


def _matches(path: Path, glob: str) -> bool:
    name = "/".join(path)
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*/{glob}")


def _is_complex(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, complex) or (
        dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating)
    )
