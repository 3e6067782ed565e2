"""Array functions and control flow that follow their arguments.

On NumPy arrays they run at once, with Python's own loops and branches. On JAX tracers they are
traced. Code that is written with them must suit both, so it never changes an array in place, and
its constants are Python floats or NumPy's integers and bools, which widen no float32.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import lapack

from jaxobj._core.branches import any_in_batch
from jaxobj._core.checks import is_concrete

Array = Any
"""A NumPy array on the host, or a JAX array while tracing."""

State = TypeVar("State")

ZERO = np.int32(0)

_HOST_TYPES = {np.ndarray, np.float64, np.bool_, np.int32, np.int64, float, int}  # a quick test


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a JAX tracer."""
    return not _HOST_TYPES.issuperset(map(type, trees)) and not is_concrete(trees)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` or `numpy`, for a function such as `arange` that takes no array."""
    return jnp if is_traced(*trees) else np


class _Dispatcher:
    def __getattr__(self, name: str) -> Callable[..., Array]:
        def function(*arguments: Any, **options: Any) -> Array:
            return getattr(namespace(*arguments), name)(*arguments, **options)

        setattr(self, name, function)
        return function


xp: Any = _Dispatcher()
"""`xp.where(...)` is `jnp.where(...)` if an argument is a tracer, and else `np.where(...)`."""


def while_loop(
    condition: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    """As `lax.while_loop`. To be traced, the first state must hold a tracer."""
    if is_traced(state):
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def repeat(count: Array, body: Callable[[Array, State], State], state: State) -> State:
    """`state = body(i, state)` for each `i` below `count`."""
    if is_traced(count, state):
        return lax.fori_loop(ZERO, jnp.int32(count), body, state)
    for index in range(count):
        state = body(np.int32(index), state)
    return state


def map_rows(function: Callable[[Array], Array], rows: Array) -> Array:
    """The stacked results of a function of each row, one row at a time."""
    return lax.map(function, rows) if is_traced(rows) else np.stack([*map(function, rows)])


def when(condition: Array, compute: Callable[[], State], otherwise: State) -> State:
    """`compute()` if the condition holds. Under `vmap` it runs only if some member needs it."""
    if not is_traced(condition):
        return compute() if condition else otherwise
    needed = any_in_batch(lax.stop_gradient(condition))
    return select(condition, lax.cond(needed, compute, lambda: otherwise), otherwise)


def select(condition: Array, chosen: State, otherwise: State) -> State:
    """`where`, for two trees and one bool."""
    if not is_traced(condition):
        return chosen if condition else otherwise
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


def first_that_holds(outcomes: dict[Any, Array], otherwise: Array) -> Array:
    """The first integer key whose condition is true."""
    result = namespace(otherwise).int32(otherwise)
    for outcome, holds in reversed(outcomes.items()):
        result = select(holds, np.int32(outcome), result)
    return result


def stop_gradient(tree: State) -> State:
    """As `lax.stop_gradient`. The host has no gradients to stop."""
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def set_at(array: Array, index: Any, values: Array) -> Array:
    """A copy of the array with `values` at `index`."""
    if is_traced(array, index, values):
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def norm(x: Array, axis: int | None = None) -> Array:
    """The Euclidean norm."""
    return xp.sqrt((x * x).sum(axis))


def matvec(matrix: Array, v: Array) -> Array:
    """matrix @ v. On the host it avoids BLAS, whose idle threads spin and take XLA's cores."""
    return matrix @ v if is_traced(matrix, v) else np.einsum("ij,j->i", matrix, v)


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor, or NaN if the matrix is not positive definite."""
    if is_traced(matrix):
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    factor, failure = lapack.dpotrf(matrix.T, lower=True)  # pyright: ignore[reportAttributeAccessIssue]
    return np.full_like(matrix, np.nan) if failure else factor


def solve_triangular(factor: Array, v: Array, transposed: bool = False) -> Array:
    """factor⁻¹·v, or factor⁻ᵀ·v, for a lower triangular factor."""
    if is_traced(factor, v):
        return jax.scipy.linalg.solve_triangular(factor, v, trans=int(transposed), lower=True)
    return lapack.dtrtrs(factor, v, lower=True, trans=transposed)[0]  # pyright: ignore[reportAttributeAccessIssue]


def cho_solve(factor: Array, v: Array) -> Array:
    """Solves with the matrix whose Cholesky factor this is."""
    return solve_triangular(factor, solve_triangular(factor, v), transposed=True)
