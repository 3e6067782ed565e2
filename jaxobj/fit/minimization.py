"""`minimize`: from a user's objective to a solution with a verdict."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxobj._core.checks import POSITIVE, is_concrete, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.derivatives import with_slopes
from jaxobj._core.progress import Progress
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._curvature.problem import Problem
from jaxobj.fit._solver.first_order import FirstOrder
from jaxobj.fit._solver.implicit import differentiable
from jaxobj.fit._solver.loop import run
from jaxobj.fit._solver.newton import Newton
from jaxobj.fit._solver.verdict import MESSAGES, ConvergenceWarning, Status
from jaxobj.fit.weight_decay import require_optimizer
from jaxobj.objectives.functions import as_objective
from jaxobj.objectives.objective import Objective


class Solution(NamedTuple):
    """What `minimize` returns."""

    params: PyTree
    """The last point: the minimiser, if `converged`."""
    value: Array
    """The objective there."""
    steps: Array
    """The number of steps tried."""
    residual: Array
    """The distance from stationarity, free of units."""
    status: Array
    """An integer: see `Status`."""

    @property
    def converged(self) -> Array:
        """Whether `residual` is within `tol`, and nothing shows the point not to be a minimum."""
        return self.status == Status.CONVERGED

    @property
    def message(self) -> Any:
        """What happened and what to try: a string, or after `vmap` a list of them."""
        return np.vectorize(MESSAGES.get, otypes=[object])(np.asarray(self.status)).tolist()


def minimize(
    objective: Callable[..., Any],
    params: PyTree,
    *data: Any,
    optimizer: optax.GradientTransformation | None = None,
    sample_weight: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: ArrayLike | None = None,
    progress: bool = False,
) -> Solution:
    """Runs to the minimiser of a scalar function, and says honestly whether it got there.

    The default method is damped Newton: on the Fisher matrix if the objective was built from
    `log_likelihood` and its family has a closed-form KL, and otherwise on the Hessian. Above
    1,000 parameters it forms no matrix. L1 terms of a jaxobj objective end in exact zeros.

    It works under `jit` and `vmap`. The solution is differentiable in the data and in the
    objective's own numbers; if the fit did not converge, that derivative is NaN. An eager call
    that does not converge also warns.

    Args:
        objective: `objective(params, *data)`, twice differentiable apart from its L1 terms.
        params: The starting point. Its floating-point leaves are fitted, in float32 at least.
        *data: Arrays, pandas objects or trees of them.
        optimizer: An optax optimiser to use instead, with or without a line search.
        sample_weight: A weight for each observation.
        max_steps: By default 20,000.
        tol: The bound on `residual`; by default 2e-12 in float64 and 6e-6 in float32.
        progress: Whether to show a progress bar.

    Examples:
        >>> result = minimize(lambda w: jnp.cosh(w - 3.0), 0.0)
        >>> print(f"{result.params:.4f}", result.message)
        3.0000 Converged.
    """
    if optimizer is not None:
        require_optimizer(optimizer)
    if not isinstance(max_steps, Array):
        max_steps = 20_000 if max_steps is None else whole_number(max_steps, "max_steps", 0)
    tol = None if tol is None else POSITIVE.parameter(tol, "tol")
    data, weights = as_data(data, sample_weight)
    limit = np.int32(min(max_steps, 2**30)) if isinstance(max_steps, int) else max_steps
    found = _minimize(
        as_objective(objective, "objective"), params, data, weights, optimizer, limit, tol, progress
    )
    found = found._replace(params=merged(found.params, params))
    if progress:
        jax.effects_barrier()
    if is_concrete(found.status) and not found.converged:
        detail = (
            f"(residual {found.residual:.1e} after {found.steps} steps)"
            if is_concrete(found)
            else ""
        )
        warnings.warn(f"{found.message} {detail}", ConvergenceWarning, stacklevel=2)
    return found


@compiled
def _minimize(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    optimizer: optax.GradientTransformation | None,
    max_steps: Array,
    tol: Array | None,
    progress: bool,
) -> Solution:
    # On an accelerator, the default float32 product keeps only three digits.
    with jax.default_matmul_precision("highest"):
        problem = Problem(objective, params, data, weights)
        bound = jnp.asarray(problem.eps**0.75 if tol is None else tol, problem.start.dtype)
        method = Newton(problem, bound) if optimizer is None else FirstOrder(problem, optimizer)
        bar = Progress(progress, "residual", None)
        x, report = differentiable(
            problem, lambda x: run(problem, method, x, max_steps, bound, bar)
        )
        steps, residual, status = lax.stop_gradient(report)
        x = with_slopes(x, (x, jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)))
        value = objective.evaluate(problem.params(x), data, weights, {}, smooth=False)[0]
    return Solution(problem.unravel(x), value, steps.astype(int), residual, status.astype(int))
