"""The solver's loop: measure the curvature, judge the point, and let a method step."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxobj._numerics.arrays import ArrayLike, PyTree, as_array
from jaxobj._numerics.checks import POSITIVE, is_concrete, whole_number
from jaxobj._numerics.derivatives import with_slopes
from jaxobj.fit.curvature import Curvature, has_fisher
from jaxobj.fit.first_order import FirstOrder
from jaxobj.fit.functions import as_objective
from jaxobj.fit.implicit import differentiable
from jaxobj.fit.newton import Newton
from jaxobj.fit.problem import Point, Problem, choose
from jaxobj.fit.progress import Progress
from jaxobj.fit.quadratic import Effort, Quadratic, blank_memory, measure, recall
from jaxobj.fit.trees import as_data, compiled, merged
from jaxobj.fit.verdict import MESSAGES, Assessment, ConvergenceWarning, Status, assess, conclude
from jaxobj.fit.weight_decay import require_optimizer
from jaxobj.objectives.objective import Objective

_RUNNING = -1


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
    sample_weight: ArrayLike = None,
    max_steps: int | None = None,
    tol: ArrayLike = None,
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

    >>> result = minimize(lambda w: jnp.cosh(w - 3.0), 0.0)
    >>> print(f"{result.params:.4f}", result.message)
    3.0000 Converged.
    """
    if optimizer is not None:
        require_optimizer(optimizer)
    if not isinstance(max_steps, Array):
        max_steps = 20_000 if max_steps is None else whole_number(max_steps, "max_steps", 0)
    tol = None if tol is None else POSITIVE.parameter(tol, "tol")
    weights = None if sample_weight is None else as_array(sample_weight, "sample_weight")
    limit = np.int32(min(max_steps, 2**30)) if isinstance(max_steps, int) else max_steps
    found = _minimize(
        as_objective(objective), params, as_data(data), weights, optimizer, limit, tol, progress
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
            problem, lambda x: _run(problem, method, x, max_steps, bound, bar)
        )
        steps, residual, status = lax.stop_gradient(report)
        x = with_slopes(x, (x, jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)))
        value = objective._evaluate(problem.params(x), data, weights, {}, smooth=False)[0]
    return Solution(problem.unravel(x), value, steps.astype(int), residual, status.astype(int))


class _Record(NamedTuple):
    """The best marks so far, and how long they have stood."""

    value: Array
    residual: Array
    decrement: Array
    idle_steps: Array
    idle_checks: Array  # those at a stationary point, with the damping no longer falling

    def after(self, problem: Problem, point: Point, model: Quadratic, found: Assessment) -> Self:
        """Progress is a lower value, then a smaller residual, and at last a smaller decrement."""
        value = problem.total(point)
        lower = value < self.value - 10 * problem.resolution(point, model.diagonal)
        matters = found.decrement > problem.eps * problem.negligible
        polished = matters & (found.decrement < 0.8 * self.decrement)
        better = lower | jnp.where(found.stationary, polished, found.residual < 0.5 * self.residual)
        decrement = jnp.where(found.stationary, found.decrement, jnp.inf)
        marks = jnp.where(lower, value, self.value), found.residual, decrement, 0, 0
        return type(self)(
            *(jnp.where(better, new, old) for new, old in zip(marks, self, strict=True))
        )


class _Loop(NamedTuple):
    point: Point
    method: Any
    memory: Array
    effort: Array
    record: _Record
    steps: Array
    found: Assessment
    status: Array


def _run(
    problem: Problem,
    method: Newton | FirstOrder,
    start: Array,
    max_steps: Array,
    tol: Array,
    bar: Progress,
) -> tuple[Array, Array]:
    curvature = Curvature(problem, has_fisher(problem))

    def iterate(loop: _Loop) -> _Loop:
        point = loop.point
        rough = loop.effort == Effort.ROUGH  # No verdict may rest on such a matrix.
        model = measure(curvature, point.x, loop.memory, loop.effort, loop.steps)
        found = assess(problem, point, model, tol)
        regretted = method.regrets(loop.method, model)
        record = choose(regretted, loop.record, loop.record.after(problem, point, model, found))
        bar.report(loop.steps, found.residual)

        stalled = record.idle_steps > jnp.maximum(method.patience, loop.steps // 4)
        last = loop.steps >= max_steps
        polished = found.exact | (record.idle_checks >= 2) | stalled | last | (not method.polishes)
        finite = (
            point.finite & jnp.isfinite(problem.total(point)) & jnp.isfinite(model.memory).all()
        )
        outcomes = {
            Status.NOT_FINITE: ~finite,
            Status.CONVERGED: found.stationary & found.located & polished,
            Status.ILL_CONDITIONED: found.stationary & stalled & method.polishes,
            Status.STALLED: stalled,
            Status.OUT_OF_STEPS: last,
        }
        status = jnp.select([*outcomes.values()], [*map(jnp.int32, outcomes)], _RUNNING)
        status = jnp.where(rough | (regretted & ~stalled & ~last), _RUNNING, status)
        memory = jnp.where(regretted & (status == _RUNNING), loop.memory, model.memory)

        budget = jnp.where(status == _RUNNING, max_steps - loop.steps, 0)
        budget = jnp.where(rough, budget.clip(max=4), budget)
        after = method.advance(point, loop.method, model, found.residual, budget)
        record = record._replace(
            idle_steps=record.idle_steps + after.steps,
            idle_checks=record.idle_checks + (found.stationary & ~after.easing),
        )
        effort = jnp.where(after.settled & (loop.effort == Effort.FULL), Effort.NONE, Effort.FULL)
        steps = loop.steps + after.steps
        return _Loop(
            after.point, after.state, memory, jnp.int32(effort), record, steps, found, status
        )

    worst, zero = jnp.full((), jnp.inf, start.dtype), jnp.int32(0)
    record = _Record(worst, worst, worst, zero, zero)
    first = problem.point(start)
    unknown = Assessment(worst, jnp.array(False), start, worst, jnp.array(False), jnp.array(False))
    hasty = (max_steps > 0) & first.finite & curvature.in_pieces
    effort = jnp.int32(jnp.where(hasty, Effort.ROUGH, Effort.FULL))
    memory, running = blank_memory(start), jnp.int32(_RUNNING)
    loop = _Loop(first, method.init(first), memory, effort, record, zero, unknown, running)
    loop = lax.while_loop(lambda loop: loop.status == _RUNNING, iterate, loop)
    model = recall(curvature, loop.point.x, loop.memory)
    status = conclude(curvature, loop.point, model, loop.found, loop.status, tol)
    bar.close(loop.steps, loop.found.residual)
    report = [x.astype(start.dtype) for x in (loop.steps, loop.found.residual, status)]
    return loop.point.x, jnp.stack(report)
