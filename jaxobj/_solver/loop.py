"""The solver's loop: measure the curvature, assess the point, and let a method step."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxobj._core.progress import Progress
from jaxobj._solver.backend import ZERO, Array, first_that_holds, select, when, while_loop, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense, Quadratic
from jaxobj._solver.stationarity import SIGNIFICANT, Assessment, assess
from jaxobj._solver.status import RUNNING, Status

_ROUGH_STEPS = 4  # Steps on a first matrix that was estimated from some of the rows.
_MOST_POLISHING = 200  # Newton's method needs more only if roundoff hides some curvature.
_SHRINKING = 0.8  # Even where the Hessian vanishes, a step shrinks the decrement by more than this.
_IDLE_CHECKS = 2  # Stationary points in a row without progress, after which only roundoff is left.


class Method(Protocol):
    """A way to take steps. The loop measures the curvature, and decides when to stop."""

    polishes: bool
    """Whether steps are so cheap that it should go on until roundoff ends its progress."""
    patience: int
    """Steps without progress before giving up, or a quarter of all its steps if that is more."""

    def init(self, point: Point) -> Any:
        """The method's state at the start."""
        ...

    def advance(
        self, point: Point, state: Any, quadratic: Quadratic, found: Assessment, budget: Array
    ) -> tuple[Point, Any, Array]:
        """Steps until a new measurement is worth its cost. Returns how many steps that took."""
        ...

    def review(self, point: Point, state: Any, quadratic: Quadratic) -> tuple[Array, Any]:
        """Whether the last steps must be undone, given the curvature where they led."""
        ...


class Stage(NamedTuple):
    """One way to hold the curvature, and the step at which to give up on it."""

    form: Quadratic  # not yet measured
    curvature: Curvature
    max_steps: Array


class Stop(NamedTuple):
    """The last point that was assessed. A status of `CONVERGED` is yet to be confirmed."""

    point: Point
    quadratic: Quadratic
    assessment: Assessment
    steps: Array
    status: Array


class _Record(NamedTuple):
    """The best marks so far, and how long they have stood."""

    value: Array
    residual: Array
    decrement: Array
    steps: Array  # when they were set
    idle_checks: Array = ZERO  # at stationary points, since then


class _Loop(NamedTuple):
    stop: Stop
    point: Point  # where the steps from there led
    state: Any
    record: _Record
    is_rough: Array  # The next measurement may be an estimate.
    is_due: Array = np.True_  # The last one cannot serve again.
    stationary_checks: Array = ZERO  # in a row


def descend(
    method: Method, stage: Stage, start: Array, steps: Array, tol: Array, bar: Progress
) -> Stop:
    """Steps from `start`, after `steps` earlier ones, until there is a reason to stop."""
    form, curvature, max_steps = stage
    problem, coarseness = curvature.problem, 1.0
    if not method.polishes:  # A fall that the requested precision would not show is no progress.
        coarseness = xp.clip(tol ** (4 / 3), problem.eps, 2.0**-23) / problem.eps

    def iterate(loop: _Loop) -> _Loop:
        old, steps = loop.stop, loop.stop.steps
        stored = when(
            loop.is_due,
            lambda: old.quadratic.measured(curvature, loop.point, loop.is_rough, steps),
            old.quadratic,
        )
        undo, state = method.review(loop.point, loop.state, stored)
        point, stored = select(undo, (old.point, old.quadratic), (loop.point, stored))
        quadratic = stored.with_product(lambda: curvature.product(point.x))
        found = assess(problem, point, quadratic, tol)
        bar.report(steps, found.residual)

        record = _updated(loop.record, problem, point, found, coarseness, steps)
        stationary_checks = xp.where(found.is_stationary, loop.stationary_checks + 1, 0)
        is_stalled = steps - record.steps > xp.maximum(method.patience, steps // 4)
        is_stalled |= (stationary_checks > _MOST_POLISHING) & method.polishes
        is_last = (steps >= max_steps) | quadratic.gives_up(problem, point)
        is_polished = found.is_polished | (record.idle_checks >= _IDLE_CHECKS)
        is_polished |= is_stalled | is_last | (not method.polishes)
        is_finite = point.finite & xp.isfinite(problem.total(point)) & quadratic.is_finite
        outcomes = {
            RUNNING: loop.is_rough,  # No verdict may rest on an estimate.
            Status.NOT_FINITE: ~is_finite,
            Status.CONVERGED: found.is_stationary & found.is_located & is_polished,
            Status.ILL_CONDITIONED: found.is_stationary & is_stalled & method.polishes,
            Status.STALLED: is_stalled,
            Status.OUT_OF_STEPS: is_last,
        }
        status = first_that_holds(outcomes, RUNNING)

        budget = xp.where(status == RUNNING, max_steps - steps, 0)
        budget = xp.where(loop.is_rough, xp.minimum(budget, _ROUGH_STEPS), budget)
        new, state, taken = method.advance(point, state, quadratic, found, budget)
        is_due = loop.is_rough | ~stored.can_serve_again(point, new, is_fresh=loop.is_due)
        stop = Stop(point, stored, found, steps + taken, status)
        return _Loop(stop, new, state, record, np.False_, is_due, stationary_checks)

    point, worst = problem.point(start), xp.full_like(start[0], np.inf)
    is_rough = (
        (max_steps > steps) & point.finite & (isinstance(form, Dense) and curvature.in_batches)
    )
    stop = Stop(point, form, Assessment.unknown(start), steps, np.int32(RUNNING))
    first = _Loop(stop, point, method.init(point), _Record(worst, worst, worst, steps), is_rough)
    return while_loop(lambda loop: loop.stop.status == RUNNING, iterate, first).stop


def _updated(
    old: _Record, problem: Problem, point: Point, found: Assessment, coarseness: Array, steps: Array
) -> _Record:
    """Progress is a lower value, then half the residual, and at last a smaller decrement."""
    value = problem.total(point)
    is_lower = value < old.value - SIGNIFICANT * coarseness * found.value_roundoff
    matters = found.decrement > problem.eps * problem.negligible
    is_polished = matters & (found.decrement < _SHRINKING * old.decrement)
    is_nearer = xp.where(found.is_stationary, is_polished, found.residual < 0.5 * old.residual)
    decrement = xp.where(found.is_stationary, found.decrement, np.inf)
    new = _Record(xp.where(is_lower, value, old.value), found.residual, decrement, steps)
    idle = old._replace(idle_checks=old.idle_checks + found.is_stationary)
    return select(is_lower | is_nearer, new, idle)
