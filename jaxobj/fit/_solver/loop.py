"""The solver's loop: measure the curvature, judge the point, and let a method step."""

import enum
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._core.branches import any_in_batch
from jaxobj._core.progress import Progress
from jaxobj._curvature.krylov import equilibrate
from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.products import Curvature
from jaxobj._curvature.quadratic import Dense, MatrixFree, Quadratic
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.method import Method
from jaxobj.fit._solver.stationarity import Assessment, assess, resolution
from jaxobj.fit._solver.status import Status

RUNNING = -1


class Stop(NamedTuple):
    """Where the loop ended, and why. A status of `CONVERGED` is yet to be confirmed."""

    point: Point
    stored: Array  # the matrix there, or its diagonal
    found: Assessment
    steps: Array
    status: Array


class _Effort(enum.IntEnum):
    """How much work the next measurement of a dense matrix deserves."""

    NONE = 0  # The point has hardly moved since the last.
    ROUGH = 1  # Far from the minimum, some of the rows steer as well as all.
    FULL = 2


class _Record(NamedTuple):
    """The best marks so far, and how long they have stood."""

    value: Array
    residual: Array
    decrement: Array
    idle_steps: Array
    idle_checks: Array  # those at a stationary point, with the damping no longer falling

    def after(self, problem: Problem, point: Point, rounding: Array, found: Assessment) -> Self:
        """Progress is a lower value, then a smaller residual, and at last a smaller decrement."""
        value = problem.total(point)
        lower = value < self.value - limits.CLEAR * rounding
        matters = found.decrement > problem.eps * problem.negligible
        polished = matters & (found.decrement < limits.LOWER_DECREMENT * self.decrement)
        nearer = found.residual < limits.LOWER_RESIDUAL * self.residual
        better = lower | jnp.where(found.stationary, polished, nearer)
        decrement = jnp.where(found.stationary, found.decrement, jnp.inf)
        marks = jnp.where(lower, value, self.value), found.residual, decrement, 0, 0
        return type(self)(
            *(jnp.where(better, new, old) for new, old in zip(marks, self, strict=True))
        )


class _Loop(NamedTuple):
    stop: Stop
    method: Any
    effort: Array
    record: _Record


def run(
    method: Method,
    curvature: Curvature,
    iterations: int | None,
    start: Array,
    steps: Array,
    max_steps: Array,
    tol: Array,
    bar: Progress,
) -> Stop:
    """Steps from `start`, after `steps` earlier ones, until a reason to stop.

    The curvature is a matrix, or with `iterations` that many products for each system.
    """
    problem, coarseness = method.problem, 1.0
    if not method.polishes:  # A crawl is no progress, if the precision asked for would not show it.
        coarseness = limits.eps_for(tol).clip(problem.eps, jnp.finfo(jnp.float32).eps) / problem.eps

    def measure(stop: Stop, renew: Array, rough: Array) -> Quadratic:
        x = stop.point.x
        if iterations is None:
            return Dense(lax.cond(renew, lambda: curvature.matrix(x, rough), lambda: stop.stored))
        product = curvature.product(x)
        return MatrixFree(equilibrate(product, stop.stored, stop.steps), product, iterations)

    def iterate(loop: _Loop) -> _Loop:
        point, steps = loop.stop.point, loop.stop.steps
        rough = loop.effort == _Effort.ROUGH  # No verdict may rest on such a matrix.
        renew = any_in_batch(loop.effort != _Effort.NONE)
        quadratic = measure(loop.stop, renew, rough)
        found = assess(problem, point, quadratic, tol)
        regretted = method.regrets(loop.method, quadratic)
        rounding = coarseness * resolution(problem, point, quadratic.diagonal)
        record = loop.record.after(problem, point, rounding, found)
        record = optax.tree.where(regretted, loop.record, record)
        bar.report(steps, found.residual)

        stalled = record.idle_steps > jnp.maximum(method.patience, steps // limits.PATIENCE_SHARE)
        last = steps >= max_steps
        polished = found.exact | (record.idle_checks >= limits.IDLE_CHECKS) | stalled | last
        finite = point.finite & jnp.isfinite(problem.total(point))
        outcomes = {
            Status.NOT_FINITE: ~(finite & jnp.isfinite(quadratic.stored).all()),
            Status.CONVERGED: found.stationary & found.located & (polished | (not method.polishes)),
            Status.ILL_CONDITIONED: found.stationary & stalled & method.polishes,
            Status.STALLED: stalled,
            Status.OUT_OF_STEPS: last,
        }
        status = first_that_holds(outcomes, RUNNING)
        status = jnp.where(rough | (regretted & ~stalled & ~last), RUNNING, status)
        stored = jnp.where(regretted & (status == RUNNING), loop.stop.stored, quadratic.stored)

        budget = jnp.where(status == RUNNING, max_steps - steps, 0)
        budget = jnp.where(rough, budget.clip(max=limits.ROUGH_STEPS), budget)
        after = method.advance(point, loop.method, quadratic, found.residual, budget)
        record = record._replace(
            idle_steps=record.idle_steps + after.steps,
            idle_checks=record.idle_checks + (found.stationary & ~after.easing),
        )
        reusable = after.settled & renew & ~rough  # A matrix serves twice at most.
        effort = jnp.where(reusable | (status != RUNNING), _Effort.NONE, _Effort.FULL)
        stop = Stop(after.point, stored, found, steps + after.steps, status)
        return _Loop(stop, after.state, jnp.int32(effort), record)

    worst, zero, no = jnp.full((), jnp.inf, start.dtype), jnp.int32(0), jnp.array(False)
    first = problem.point(start)
    hasty = (max_steps > steps) & first.finite & (iterations is None and curvature.in_pieces)
    stored = jnp.zeros(start.shape * (2 if iterations is None else 1), start.dtype)
    unknown = Assessment(start, worst, no, start, worst, no, no)
    loop = _Loop(
        Stop(first, stored, unknown, steps, jnp.int32(RUNNING)),
        method.init(first),
        jnp.int32(jnp.where(hasty, _Effort.ROUGH, _Effort.FULL)),
        _Record(worst, worst, worst, zero, zero),
    )
    return lax.while_loop(lambda loop: loop.stop.status == RUNNING, iterate, loop).stop


def first_that_holds(outcomes: dict[Status, Array], otherwise: Array | int) -> Array:
    """The first status whose condition is true."""
    status = jnp.int32(otherwise)
    for outcome, holds in reversed(outcomes.items()):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status
