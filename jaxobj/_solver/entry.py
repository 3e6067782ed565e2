"""The way into the solver: converts the arguments, picks the precision, and runs the work.

A plain call works in float64, so that raw columns need no setting from the user. That is a changed
copy of the problem: a comparison may fall the other way, and a random draw is another. So its
result stands only if the user's own function, in the user's precision, has the same gradient.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxobj._core.arrays import is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.compilation import compiled, inputs_of, under_jit
from jaxobj._core.data import as_data, explaining_frames
from jaxobj._core.trees import settings
from jaxobj._core.types import PyTree
from jaxobj._kernels.platform import has_float64
from jaxobj._solver.backend import Array, norm
from jaxobj._solver.bounds import as_bounds
from jaxobj._solver.flat import FlatObjective, Layout
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.runner import exact_products
from jaxobj._solver.stationarity import ACCURACY, STEP_SHARE, SUM_ROUNDOFF

WIDE_ENTRIES = 2**24
"""Data of more entries, 128 MiB in float64, are tried in the caller's precision first."""

_FLOAT32 = np.finfo(np.float32)
_MODEL_ROUNDOFF = 50  # The roundoff of one row's gradient, in eps.
_CHEAP_CHECK = 2**18  # Below this many entries, two gradients are not worth optimised code.


class Task(NamedTuple):
    """A call's arguments, as the user gave them."""

    objective: Any
    params: PyTree
    data: tuple[Any, ...]
    sample_weight: Any
    bounds: Any = None
    hyper: PyTree = None
    """If given, `objective` is a function that makes an objective of it."""


class Outcome(NamedTuple):
    """A result in the caller's dtypes and, from a plain call, what is needed to check it."""

    result: Any
    x: Array = None  # the point that it describes
    diagonal: Array = None  # of the curvature there
    succeeded: Any = True
    is_final: Any = False  # Whether a failure is one that float64 would not mend.
    restate: Callable[[Problem], Problem] = lambda problem: problem
    """Gives the problem that is stationary at `x`, if that is not the one at the start."""


def run(compute: Callable[[Problem], Outcome], task: Task, others: Any = None) -> Any:
    """The result of `compute(problem)`: on the host in a plain call, and otherwise traced.

    `others` holds the further arguments that `compute` closes over, which may be tracers.
    """

    def work(own: Problem) -> Any:
        own = own.without_padding()
        return (_in_float64(compute, task, own) if own.on_host else compute(own.prepare())).result

    return run_as_given(work, task, others)


def run_as_given(
    compute: Callable[[Problem], Any], task: Task, others: Any, on_host: bool = True
) -> Any:
    """As `run`, but in the caller's precision, and without evaluating all the rows at once.

    If not `on_host`, a plain call is compiled whole.
    """
    with explaining_frames(task.data), np.errstate(all="ignore"):
        if on_host and not under_jit() and is_concrete((task, others)):
            # This trace must come first. Where a jitted function of the user's captures a NumPy
            # array, JAX keeps its first conversion, and one to float64 would break their code.
            own = _problem(task)
            if own.is_plain:
                with jax.debug_nans(False):  # A trial step may well overflow.
                    return compute(own)
        with exact_products():
            return compiled(lambda: compute(_problem(task)))()


def widened(tree: Any) -> Any:
    """The tree with its floats in float64."""

    def cast(x: Any) -> Any:
        if not is_float(x) or (
            isinstance(x, jax.Array) and x.dtype == np.float64 and not x.weak_type
        ):
            return x
        if isinstance(x, jax.Array) and x.committed:
            return x.astype(np.float64)
        return jax.device_put(np.asarray(x, np.float64))  # On the host nothing has to be compiled.

    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, settings(tree), strict=True)
    return structure.unflatten(x if is_setting else cast(x) for x, is_setting in pairs)


def if_it_traces(make: Callable[[], Any]) -> Any:
    """`make()`, or `None` if the user's code mixes in float32 where JAX allows no mixing."""
    try:
        return make()
    except (TypeError, ValueError, FutureWarning):
        return None


def _problem(task: Task, cast: Callable[[Any], Any] = lambda tree: tree) -> Problem:
    data = as_data(jax.tree.map(_aligned, task.data, is_leaf=_is_list), task.sample_weight)
    bounds = as_bounds(task.bounds, task.params)
    source, params, (data, weights), hyper, bounds = cast((*task[:2], data, task.hyper, bounds))
    given = None if weights is None else data
    flat = FlatObjective(source, params, data, weights, Layout(params), hyper, given)
    return Problem(flat, bounds)


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _aligned(x: Any) -> Any:
    """A large NumPy array, in memory that JAX uses in place. Its own copy is 5 times slower."""
    if type(x) is not np.ndarray or x.dtype.kind != "f" or x.size < 2**16 or under_jit():
        return x
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    memory = np.empty(x.size * dtype.itemsize + 64, np.uint8)
    result = np.ndarray(x.shape, dtype, memory, offset=-memory.ctypes.data % 64)
    result[...] = x
    return jax.device_put(result)


def _in_float64(compute: Callable[[Problem], Outcome], task: Task, own: Problem) -> Outcome:
    """The outcome in float64 if that stands, and otherwise that of the user's `own` problem."""
    in_own_precision = functools.cache(lambda: compute(own.prepare()))
    if all(x == np.float64 for x in own.flat.layout.dtypes) or not has_float64():
        return in_own_precision()
    captured = own.program(FlatObjective.value_and_grad, own.start).captured
    arrays = *inputs_of(own.flat._replace(given_data=None)), *captured
    if sum(map(np.size, arrays)) > WIDE_ENTRIES:
        found = in_own_precision()
        if found.succeeded or found.is_final:
            return found

    with jax.enable_x64(True):
        wide = if_it_traces(lambda: _problem(task, widened))
    if wide is None or wide.eps > np.finfo(np.float64).eps:
        return in_own_precision()  # The user's code does not follow its inputs into float64.
    with jax.enable_x64(True):
        wide = wide.without_padding().prepare()
        found = compute(wide)

    checker = copy.copy(own)
    checker.optimized &= own.entries > _CHEAP_CHECK
    pair = found.restate(checker), found.restate(wide)
    roundoff = (_MODEL_ROUNDOFF + own.flat.rows**0.5) * _FLOAT32.eps  # A longer sum has more.
    points = [wide.start, found.x] if found.succeeded else [wide.start]
    difference = max(_difference(*pair, x, found, roundoff) for x in points)
    if difference <= roundoff:
        return found
    # A small difference may be roundoff that the model amplifies, as sin(2π·year) does. Then the
    # user's precision decides, if it can.
    other = in_own_precision()
    is_refuted = difference > ACCURACY or (other.succeeded and not _is_same_point(other.x, found))
    return other if is_refuted else found


def _difference(own: Problem, wide: Problem, x: Array, found: Outcome, enough: float) -> float:
    """The relative difference between the two precisions' gradients at `x`.

    Data that came in float64 are exact there, so a difference that their rounding explains is none.
    """
    theirs = own.point(x)
    if not theirs.finite:  # Far from the solution, float32 may overflow.
        return np.inf if x is found.x else 0.0
    with jax.enable_x64(True):
        difference = _compare(wide, theirs, wide.point(theirs.x), found.diagonal)
        if difference <= enough:
            return difference
        rounded = wide.point_on_rounded_inputs(theirs.x)
        return min(difference, _compare(wide, theirs, rounded, found.diagonal))


def _compare(problem: Problem, theirs: Point, ours: Point, diagonal: Array) -> float:
    """The difference is relative to what causes roundoff: the value, gradient and position."""
    root = np.sqrt(diagonal)
    known = root > 0
    size = max(abs(ours.value) ** 0.5, *abs(ours.gradient / root)[known], norm(root * ours.x))
    errors = abs(theirs.gradient - ours.gradient) - _FLOAT32.tiny / _FLOAT32.eps
    # Where the curvature is 0 or was not measured, both must agree that nothing pulls.
    rate = 0 if problem.region is None else problem.region.rate
    pull = np.where(problem.subgradient(ours) == 0, abs(problem.subgradient(theirs)), 0)
    errors = np.where(known, errors / (size * root), pull / rate)
    return errors.max(initial=0, where=errors > 0) if ours.finite else np.inf


def _is_same_point(x: Array, found: Outcome) -> bool:
    """Whether each entry agrees to well within `ACCURACY`, or is tiny beside the largest term."""
    root = np.sqrt(found.diagonal)
    terms = abs(found.x) * root
    allowed = STEP_SHARE * ACCURACY * terms + SUM_ROUNDOFF * _FLOAT32.eps * terms.max()
    return bool((abs(x - found.x) * root <= allowed).all())
