"""The solver's loop: measure the curvature, assess the point, and let a method step."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxobj._core.progress import Progress
from jaxobj._solver.backend import ZERO, Array, first_that_holds, select, while_loop, xp
from jaxobj._solver.forms import Effort, Form, Products
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Quadratic
from jaxobj._solver.stationarity import SIGNIFICANT, Assessment, assess, value_roundoff
from jaxobj._solver.status import RUNNING, Status

_ROUGH_STEPS = 4  # Steps on a first matrix that was estimated from some of the rows.
_MOST_POLISHING = 200  # Newton's method needs more only if roundoff hides some curvature.
_SHRINKING = 0.8  # Even where the Hessian vanishes, a step shrinks the decrement by more than this.
_IDLE_CHECKS = 2  # Stationary points in a row without progress, after which only roundoff is left.


class Advance(NamedTuple):
    """What a method's run of steps leaves."""

    point: Point
    state: Any
    steps: Array
    damping_is_falling: Array = np.False_  # Then a short step is no sign of the end.
    can_reuse_matrix: Array = np.False_  # The steps died out close to where it was measured.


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
        self, point: Point, state: Any, quadratic: Quadratic, residual: Array, budget: Array
    ) -> Advance:
        """Takes at most `budget` steps, and stops when a new measurement is worth its cost."""
        ...

    def should_undo_step(self, point: Point, state: Any, quadratic: Quadratic) -> Array:
        """Whether the next `advance` will take the last steps back."""
        ...


class Stop(NamedTuple):
    """Where the loop ended, and why. A status of `CONVERGED` is yet to be confirmed."""

    point: Point
    curvature: Any  # the state of the `Form`
    assessment: Assessment
    steps: Array
    status: Array


class _Record(NamedTuple):
    """The best marks so far, and how long they have stood."""

    value: Array
    residual: Array
    decrement: Array
    idle_steps: Array = ZERO
    last_steps: Array = ZERO  # those of the last advance, which are not idle if they are undone
    idle_checks: Array = ZERO  # those at a stationary point, with the damping no longer falling

    def after(self, problem: Problem, point: Point, roundoff: Array, found: Assessment) -> Self:
        """Progress is a lower value, then half the residual, and at last a smaller decrement."""
        value = problem.total(point)
        is_lower = value < self.value - SIGNIFICANT * roundoff
        matters = found.decrement > problem.eps * problem.negligible
        is_polished = matters & (found.decrement < _SHRINKING * self.decrement)
        is_nearer = xp.where(found.is_stationary, is_polished, found.residual < 0.5 * self.residual)
        decrement = xp.where(found.is_stationary, found.decrement, np.inf)
        new = type(self)(xp.where(is_lower, value, self.value), found.residual, decrement)
        return select(is_lower | is_nearer, new, self)


class _Loop(NamedTuple):
    stop: Stop
    method: Any
    effort: Array
    record: _Record
    stationary_checks: Array = ZERO  # in a row


def descend(
    method: Method,
    form: Form,
    start: Array,
    steps: Array,
    max_steps: Array,
    tol: Array,
    bar: Progress,
) -> Stop:
    """Steps from `start`, after `steps` earlier ones, until there is a reason to stop."""
    problem, coarseness = form.problem, 1.0
    if not method.polishes:  # A fall that the requested precision would not show is no progress.
        coarseness = xp.clip(tol ** (4 / 3), problem.eps, 2.0**-23) / problem.eps

    def iterate(loop: _Loop) -> _Loop:
        point, steps = loop.stop.point, loop.stop.steps
        quadratic, curvature = form.measure(point, loop.stop.curvature, loop.effort, steps)
        found = assess(problem, point, quadratic, tol)
        undo = method.should_undo_step(point, loop.method, quadratic)
        roundoff = coarseness * value_roundoff(problem, point, quadratic.diagonal)
        undone = loop.record._replace(idle_steps=loop.record.idle_steps - loop.record.last_steps)
        record = select(undo, undone, loop.record.after(problem, point, roundoff, found))
        bar.report(steps, found.residual)

        is_stalled = record.idle_steps > xp.maximum(method.patience, steps // 4)
        stationary_checks = xp.where(found.is_stationary, loop.stationary_checks + 1, 0)
        is_stalled |= (stationary_checks > _MOST_POLISHING) & method.polishes
        is_last = (steps >= max_steps) | form.gives_up(point, quadratic)
        is_polished = (
            found.step_is_negligible | (record.idle_checks >= _IDLE_CHECKS) | is_stalled | is_last
        )
        is_done = found.is_stationary & found.is_located & (is_polished | (not method.polishes))
        is_finite = point.finite & xp.isfinite(problem.total(point)) & quadratic.is_finite
        outcomes = {
            Status.NOT_FINITE: ~is_finite,
            Status.CONVERGED: is_done,
            Status.ILL_CONDITIONED: found.is_stationary & is_stalled & method.polishes,
            Status.STALLED: is_stalled,
            Status.OUT_OF_STEPS: is_last,
        }
        is_rough = loop.effort == Effort.ROUGH  # No verdict may rest on such a matrix.
        goes_on = is_rough | (undo & ~is_stalled & ~is_last)
        status = select(goes_on, np.int32(RUNNING), first_that_holds(outcomes, RUNNING))
        running = status == RUNNING

        budget = xp.where(running, max_steps - steps, 0)
        budget = xp.where(is_rough, xp.minimum(budget, _ROUGH_STEPS), budget)
        after = method.advance(point, loop.method, quadratic, found.residual, budget)
        record = record._replace(
            idle_steps=record.idle_steps + after.steps,
            last_steps=after.steps,
            idle_checks=record.idle_checks + (found.is_stationary & ~after.damping_is_falling),
        )
        # A matrix serves twice at most. Products are always new, and only their scale is reused.
        reuse = after.can_reuse_matrix & ((loop.effort == Effort.FULL) | isinstance(form, Products))
        effort = select(reuse | ~running, np.int32(Effort.NONE), np.int32(Effort.FULL))
        curvature = select(undo & running, loop.stop.curvature, curvature)
        stop = Stop(after.point, curvature, found, steps + after.steps, status)
        return _Loop(stop, after.state, effort, record, stationary_checks)

    first = problem.point(start)
    worst = xp.full_like(first.value, np.inf)
    is_rough = (max_steps > steps) & first.finite & form.can_be_rough
    loop = _Loop(
        Stop(first, form.init(first), Assessment.unknown(start), steps, np.int32(RUNNING)),
        method.init(first),
        select(is_rough, np.int32(Effort.ROUGH), np.int32(Effort.FULL)),
        _Record(worst, worst, worst),
    )
    return while_loop(lambda loop: loop.stop.status == RUNNING, iterate, loop).stop
