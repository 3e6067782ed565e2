"""What priors and penalties share: a sum over selected leaves, with settings for each leaf."""

import abc
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, as_float, promote
from jaxobj._core.checks import Range, fits, is_concrete
from jaxobj._core.display import brief
from jaxobj._core.paths import leaves_with_paths, show, spread
from jaxobj._core.programs import inputs_read
from jaxobj._core.trees import float_arrays, floating, merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._core.value import Value
from jaxobj.priors.kinks import Kinks
from jaxobj.priors.selection import Select, as_selection

Entry = TypeVar("Entry")


class Term(Value, abc.ABC):
    """A function of the parameters: a smooth part, plus optional L1 terms (kinks).

    Optimisers handle the two separately, to reach exact zeros.
    """

    @abc.abstractmethod
    def __call__(self, params: PyTree) -> Array: ...

    def mask(self, params: PyTree) -> PyTree:
        """Returns a tree of bools like `params`, True where this applies, as for optax's `mask`."""
        return jax.tree.unflatten(jax.tree.structure(params), self.selected(params))

    def selected(self, params: PyTree) -> list[bool]:
        """Returns a list with a bool for each leaf. By default, whether the value depends on it."""
        program = jax.make_jaxpr(lambda x: self(merged(x, params)))(trainable(params))
        read = iter(inputs_read(program.jaxpr, [True]))
        return [moved and next(read) for moved in floating(params)]

    def smooth_part(self, params: PyTree) -> Array:
        """Returns the scalar value without the L1 terms, up to a constant."""
        return self(params)

    def kinks(self, params: PyTree) -> Kinks:
        """Returns a list with the L1 term of each leaf, or `None` for a leaf that has none."""
        return [None] * len(jax.tree.leaves(params))


class Selective(Term):
    """A term over the leaves that `select` names."""

    static_fields = ("selection",)

    selection = as_selection(None)

    _builder: ClassVar[str] = ""
    """The public function that builds one, if there is one."""

    def __init__(self, select: Select) -> None:
        self.selection = as_selection(select)

    def __repr__(self) -> str:
        fields = {name: x for name, x in vars(self).items() if name != "selection"}
        shown = [f"{name}={self._show(x)}" for name, x in fields.items() if x is not None]
        if self.selection != as_selection(None):
            shown.append(f"select={self.selection!r}")
        return f"{self._builder or type(self).__name__}({', '.join(shown)})"

    def _show(self, setting: Any) -> str:
        return brief(setting)

    def selected(self, params: PyTree) -> list[bool]:
        return self.selection.of(params)

    def _leaves(self, params: PyTree, **settings: PyTree) -> list[tuple[Any, ...]]:
        """Each selected leaf, followed by its share of each of the prefix trees `settings`."""
        found, chosen = leaves_with_paths(params), self.selected(params)
        paths = [path for path, _ in found]
        columns = []
        for name, tree in settings.items():
            entries = leaves_with_paths(tree, frozenset(paths))
            column = spread({path: as_array(x, name) for path, x in entries}, paths, name)
            for (path, leaf), entry, used in zip(found, column, chosen, strict=True):
                if used and tree is not None:
                    _check_entry(entry, name, path, jnp.shape(leaf))
            columns.append(column)
        rows = zip(float_arrays([leaf for _, leaf in found]), *columns, strict=True)
        return [(promote(w), *entries) for w, *entries in itertools.compress(rows, chosen)]

    def _place(self, params: PyTree, entries: Iterable[Entry]) -> list[Entry | None]:
        """Spreads an entry for each selected leaf over all the leaves."""
        remaining = iter(entries)
        return [next(remaining) if used else None for used in self.selected(params)]


def as_setting(tree: PyTree, name: str, allowed: Range | None = None) -> PyTree:
    """Copies a tree, so that updating or donating the original model does not affect it."""
    if isinstance(tree, str):
        raise TypeError(f"{name} must be a number or a tree of them, but is the text {tree!r}.")

    def convert(leaf: Any) -> Array | None:
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if is_key or not (isinstance(leaf, int | float | np.generic) or hasattr(leaf, "__array__")):
            return None  # such as an Equinox module's activation function
        return as_float(leaf, name) if allowed is None else allowed.parameter(leaf, name)

    return jax.tree.map(convert, copied(tree))


def copied(tree: PyTree) -> PyTree:
    """The tree, with its arrays copied. Concrete arrays stay concrete under `jit`."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Array) or not is_concrete(leaf):
            return leaf
        with jax.ensure_compile_time_eval():
            return jnp.copy(leaf)

    return jax.tree.map(copy, tree)


def add_up(terms: Iterable[Array]) -> Array:
    """The pairwise sum of scalars, which keeps the rounding error and the graph's depth small."""
    terms = promote(list(terms))
    while len(terms) > 1:
        terms = [functools.reduce(operator.add, terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return terms[0]


def _check_entry(entry: Array | None, name: str, path: tuple[str, ...], shape: Any) -> None:
    if entry is None:
        raise ValueError(
            f"{name} has no entry for the selected leaf {show([path])}. Add one, or leave the "
            "leaf out with select=."
        )
    if not fits(entry.shape, shape):
        raise ValueError(
            f"{name} has shape {entry.shape}, which does not broadcast to the shape {shape} of "
            f"the leaf {show([path])}. Give a scalar, or a tree with an entry for each leaf."
        )
