"""Works in float64 inside a plain call, so that raw columns need no setting from the user."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import is_float, working_dtype
from jaxobj._core.checks import is_concrete
from jaxobj._core.compilation import Trace, trace, traced_leaves, under_jit
from jaxobj._core.programs import coarsest_eps, equations
from jaxobj._core.trees import settings, trainable
from jaxobj._core.types import PyTree
from jaxobj._kernels.platform import has_float64

Arguments = TypeVar("Arguments", bound=tuple)
Result = TypeVar("Result")

WIDE_ENTRIES = 2**24
"""Data of more entries, 128 MiB in float64, are tried in the caller's precision first."""


def precisely(
    given: Any,
    convert: Callable[[], Arguments],
    witness: Callable[[Arguments], Any],
    compute: Callable[[Arguments, Trace | None], Result],
    trusted: Callable[[Result], bool],
) -> Result:
    """`compute(arguments, the witness's trace)`, in float64 where that computes the same thing.

    Under a transformation the precision is the caller's, and there is no trace.

    Args:
        given: The caller's arguments.
        convert: Makes arrays of them, in the precision in force. The parameters come first.
        witness: As for `compiled`.
        compute: The work.
        trusted: Whether a result in the caller's precision needs no second try.
    """
    if under_jit() or not is_concrete(given):
        return compute(convert(), None)

    def wide() -> list[Result]:
        with jax.enable_x64(True):
            arguments = widened(convert())
            seen = _trace_wide(witness, arguments)
            return [] if seen is None else [compute(arguments, seen)]

    # This trace must come first. Where a jitted function of the user's captures a NumPy array, JAX
    # keeps the first conversion of it for good, and one in float64 would break the caller's code.
    arguments = convert()
    seen = trace(witness, arguments)
    if not is_concrete(seen.captured):
        return compute(arguments, None)
    if (
        all(x == np.float64 for x in jax.tree.leaves(caller_dtypes(arguments[0])))
        or not has_float64()
    ):
        return compute(arguments, seen)
    small = _entries((seen.inputs, seen.captured)) <= WIDE_ENTRIES
    if small and (found := wide()):
        return found[0]
    result = compute(arguments, seen)
    return result if small or trusted(result) else next(iter(wide()), result)


def widened(tree: Any) -> Any:
    """The tree with its floats in float64."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, settings(tree), strict=True)
    return structure.unflatten(x if kept else _cast(x, np.float64) for x, kept in pairs)


def caller_dtypes(params: PyTree) -> PyTree:
    """The dtype in which each fitted leaf comes back: its own, but float32 at least."""
    return jax.tree.map(working_dtype, trainable(params))


def narrowed(x: Array, dtype: Any) -> Array:
    """A result in the caller's dtype."""
    return jax.device_put(_cast(x, dtype) if is_float(x) else np.asarray(x, dtype))


def _cast(x: Any, dtype: Any) -> Any:
    if not is_float(x) or (isinstance(x, Array) and x.dtype == dtype and not x.weak_type):
        return x
    if isinstance(x, Array) and x.committed:
        return x.astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype)  # On the host nothing has to be compiled.


def _trace_wide(witness: Callable[[Any], Any], arguments: Any) -> Trace | None:
    """The witness in float64, or `None` if the user's code does not follow its inputs there."""
    try:
        with warnings.catch_warnings(action="error", category=FutureWarning):
            seen = trace(witness, arguments)
    except (TypeError, ValueError, FutureWarning):
        return None  # It mixes in float32 where JAX allows no mixing, or is wrong in any precision.
    # Random draws differ between the precisions, and a callback may expect the caller's.
    names = {step.primitive.name for step in equations(seen.jaxpr)}
    if not is_concrete(seen.captured) or names & {"random_bits", "random_gamma", "pure_callback"}:
        return None
    # The parameters' arrays are the first inputs.
    own = traced_leaves(arguments[0])
    marked = [is_float(x) for x in own] + [False] * (len(seen.inputs) - len(own))
    return seen if coarsest_eps(seen.jaxpr, marked) == np.finfo(np.float64).eps else None


def _entries(tree: Any) -> int:
    return sum(np.size(x) for x in jax.tree.leaves(tree))
