"""`minimize`: from a user's objective to a solution with a verdict."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj._core.checks import POSITIVE, is_concrete, whole_number
from jaxobj._core.compilation import Trace, compiled
from jaxobj._core.data import as_data, explaining_frames
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._curvature.precision import caller_dtypes, narrowed, precisely
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.stages import Task, solve_now, solve_traced, task_witness
from jaxobj.fit._solver.status import ConvergenceWarning, Status
from jaxobj.fit.bounds import as_bounds
from jaxobj.fit.solution import Solution, cause, params_of
from jaxobj.fit.weight_decay import require_optimizer
from jaxobj.objectives.functions import as_objective

_solve_traced = compiled(solve_traced, task_witness)


def minimize(
    objective: Callable[..., Any],
    params: PyTree,
    *data: Any,
    optimizer: optax.GradientTransformation | None = None,
    sample_weight: ArrayLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    max_steps: int | None = None,
    tol: ArrayLike | None = None,
    progress: bool = False,
) -> Solution:
    """Runs to the minimiser of a scalar function, and says honestly whether it got there.

    The default method is damped Newton: on the Fisher matrix if the objective was built from
    `log_likelihood` and its family has a closed-form KL, and otherwise on the Hessian. L1 terms of
    a jaxobj objective end in exact zeros, and a bound is met exactly.

    A plain call works in float64, answers in the dtype of `params`, and warns if it does not
    converge. Under `jit`, `vmap` and `grad` the precision is the caller's. The solution is
    differentiable in the data, the bounds and the objective's own numbers; if the fit did not
    converge, that derivative is NaN.

    Args:
        objective: `objective(params, *data)`, twice differentiable apart from its L1 terms.
        params: The starting point, or an earlier `Solution`. Its floating-point leaves are fitted.
        *data: Arrays, pandas objects or trees of them.
        optimizer: An optax optimiser to use instead, with or without a line search.
        sample_weight: A weight for each observation.
        bounds: `(lower, upper)`. Each is `None`, a number, or a prefix tree of `params` whose
            missing leaves have no bound. A start outside them is moved onto them.
        max_steps: By default 20,000.
        tol: The bound on `residual`; by default 2e-12 in float64 and 6e-6 in float32.
        progress: Whether to show a progress bar.

    Examples:
        >>> result = minimize(lambda w: jnp.cosh(w - 3.0), 0.0)
        >>> print(f"{result.params:.4f}", result.message)
        3.0000 Converged.
        >>> print(minimize(lambda w: jnp.cosh(w - 3.0), 0.0, bounds=(None, 2.0)).params)
        2.0
    """
    if optimizer is not None:
        require_optimizer(optimizer)
    if not isinstance(max_steps, Array):
        max_steps = (
            limits.MAX_STEPS if max_steps is None else whole_number(max_steps, "max_steps", 0)
        )
    limit = np.int32(min(max_steps, 2**30)) if isinstance(max_steps, int) else max_steps
    if isinstance(objective, jax.stages.Wrapped):  # Its cache would hide what it captures now.
        objective = getattr(objective, "__wrapped__", objective)
    function, params = as_objective(objective, "objective"), params_of(params)
    dtypes, integer = caller_dtypes(params), jnp.result_type(int)
    widest = np.result_type(*jax.tree.leaves(dtypes))
    if tol is None and optimizer is not None:
        # Most optimisers cannot reach a precision that their caller did not ask for.
        tol = max(limits.default_tol(float(np.finfo(x).eps)) for x in jax.tree.leaves(dtypes))

    def convert() -> Task:
        bound = None if tol is None else POSITIVE.parameter(tol, "tol")
        box = as_bounds(bounds, params)
        return Task(params, function, *as_data(data, sample_weight), box, optimizer, limit, bound)

    def compute(task: Task, seen: Trace | None) -> Solution:
        if seen is None:
            fitted, value, report = _solve_traced(task, progress=progress)
            return Solution(merged(fitted, params), value, *report[1:4])
        fitted, value, report = solve_now(task, seen, progress)
        found = Solution(
            merged(jax.tree.map(narrowed, fitted, dtypes), params),
            *map(narrowed, (value, *report[1:4]), (widest, integer, widest, integer)),
        )
        status = Status(int(report.status))
        found.cause = cause(task, merged(fitted, task.params), status, report.blame)
        return found

    def trusted(found: Solution) -> bool:
        return int(found.status) in (Status.CONVERGED, Status.OUT_OF_STEPS)

    with explaining_frames(data):
        given = params, function, data, sample_weight, bounds, limit, tol
        found = precisely(given, convert, task_witness, compute, trusted)
    if progress:
        jax.effects_barrier()
    if is_concrete(found.status) and int(found.status) != Status.CONVERGED:
        known = is_concrete(found)
        detail = f" (residual {found.residual:.1e} after {found.steps} steps)" if known else ""
        warnings.warn(found.message + detail, ConvergenceWarning, stacklevel=2)
    return found
