"""`minimize`: from a user's objective to a solution with a verdict."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj._core.checks import POSITIVE, is_concrete, whole_number
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.causes import cause
from jaxobj._solver.entry import Outcome, Task, run
from jaxobj._solver.flat import Layout
from jaxobj._solver.kinked.model import relax
from jaxobj._solver.newton import Newton
from jaxobj._solver.problem import Problem, default_tol
from jaxobj._solver.stages import MAX_STEPS, Solver
from jaxobj._solver.status import ConvergenceWarning, Status
from jaxobj.fit.optax_method import OptaxMethod
from jaxobj.fit.solution import Solution, params_of
from jaxobj.fit.weight_decay import require_optimizer
from jaxobj.objectives.functions import as_objective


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
    """Runs to the minimiser of a scalar function, and says whether it got there.

    The default method is damped Newton. A likelihood with kinks, such as `Laplace` or
    `AsymmetricLaplace`, is solved exactly by an interior-point method. L1 terms of a jaxobj
    objective end in exact zeros, and a bound is met exactly.

    A plain call works in float64, answers in the dtype of `params`, and warns if it does not
    converge. Under `jit`, `vmap` and `grad` the precision is the caller's. The solution is
    differentiable in the data, the bounds and the objective's own numbers; if the fit did not
    converge, that derivative is NaN. A fit of a likelihood with kinks has no derivative.

    Args:
        objective: `objective(params, *data)`, a scalar. It must be twice differentiable, apart
            from its L1 terms and the kinks of jaxobj's families.
        params: The starting point, or an earlier `Solution`. Its floating-point leaves are fitted.
        *data: Arrays, pandas objects or trees of them.
        optimizer: An optax optimiser to use instead, with or without a line search.
        sample_weight: A weight for each observation.
        bounds: `(lower, upper)`. Each is `None`, a number, or a prefix tree of `params` whose
            missing leaves have no bound. A start outside them is moved onto them.
        max_steps: By default 20,000.
        tol: The bound on `residual`; by default 2e-12 in float64 and 6e-6 in float32.
        progress: Whether to show a progress bar.

    Returns:
        A `Solution`. Its `params` have the structure of the start, and are the minimiser if it
        has `converged`.

    Examples:
        >>> result = minimize(lambda w: jnp.cosh(w - 3.0), 0.0)
        >>> print(f"{result.params:.4f}", result.message)
        3.0000 Converged.
        >>> print(minimize(lambda w: jnp.cosh(w - 3.0), 0.0, bounds=(None, 2.0)).params)
        2.0
    """
    if not isinstance(max_steps, Array):
        max_steps = min(
            whole_number(MAX_STEPS if max_steps is None else max_steps, "max_steps", 0), 2**30
        )
    if isinstance(objective, jax.stages.Wrapped) and not inspect.ismethod(objective):
        # jit's cache would hide a captured value that has changed.
        objective = getattr(objective, "__wrapped__", objective)
    function, params = as_objective(objective, "objective"), params_of(params)
    layout, integer, method = Layout(params), jnp.result_type(int), Newton
    if tol is not None:
        checked = POSITIVE.parameter(tol, "tol")
        tol = tol if isinstance(tol, float) else checked
    if optimizer is not None:
        require_optimizer(optimizer)
        method = functools.partial(OptaxMethod, optimizer)
        if tol is None:  # Most optimisers cannot reach a precision that nobody asked for.
            tol = max(default_tol(float(np.finfo(x).eps)) for x in layout.dtypes)

    def solve(problem: Problem) -> Outcome:
        report = Solver(problem, max_steps, tol, method, progress).solve_with_derivatives()
        value, residual = (
            x.astype(layout.dtype) for x in (problem.value(report.x), report.residual)
        )
        steps, status = report.steps.astype(integer), report.status.astype(integer)
        found = Solution(layout.unravel(report.x), value, steps, residual, status)
        if not problem.on_host:
            return Outcome(found)
        found = jax.device_put(found)
        found.cause = cause(problem, report)
        return Outcome(
            found,
            report.x,
            report.diagonal,
            succeeded=status == Status.CONVERGED,
            is_final=status == Status.OUT_OF_STEPS,
            restate=lambda other: relax(other, report.relaxation),
        )

    fitted = run(solve, Task(function, params, data, sample_weight, bounds), (max_steps, tol))
    found = fitted._replace(params=merged(fitted.params, params))
    found.cause = fitted.cause
    if progress:
        jax.effects_barrier()
    if is_concrete(found.status) and int(found.status) != Status.CONVERGED:
        known = is_concrete(found)
        detail = f" (residual {found.residual:.1e} after {found.steps} steps)" if known else ""
        warnings.warn(found.message + detail, ConvergenceWarning, stacklevel=2)
    return found
