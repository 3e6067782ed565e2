"""The solver's loop: measure the curvature, judge the point, and let a method step."""

import enum
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._core.progress import Progress
from jaxobj._curvature.fisher import has_fisher
from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.products import Curvature, any_in_batch
from jaxobj._curvature.quadratic import Quadratic, blank_memory, measure, recall
from jaxobj.fit._solver.first_order import FirstOrder
from jaxobj.fit._solver.newton import Newton
from jaxobj.fit._solver.verdict import Assessment, Status, assess, conclude

_RUNNING = -1


class Effort(enum.IntEnum):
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


def run(
    problem: Problem,
    method: Newton | FirstOrder,
    start: Array,
    max_steps: Array,
    tol: Array,
    bar: Progress,
) -> tuple[Array, Array]:
    """The last point, and a vector of the steps taken, the residual and the status."""
    curvature = Curvature(problem, has_fisher(problem))

    def iterate(loop: _Loop) -> _Loop:
        point = loop.point
        rough = loop.effort == Effort.ROUGH  # No verdict may rest on such a matrix.
        renew = any_in_batch(
            loop.effort != Effort.NONE
        )  # Under vmap, all get a matrix if any asks.
        model = measure(curvature, point.x, loop.memory, renew, rough, loop.steps)
        found = assess(problem, point, model, tol)
        regretted = method.regrets(loop.method, model)
        record = optax.tree.where(
            regretted, loop.record, loop.record.after(problem, point, model, found)
        )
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
        reusable = after.settled & renew & ~rough  # A matrix serves twice at most.
        effort = jnp.where(reusable | (status != _RUNNING), Effort.NONE, Effort.FULL)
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
    residual = jnp.where(status == Status.NOT_FINITE, jnp.inf, loop.found.residual)
    bar.close(loop.steps, residual)
    report = [x.astype(start.dtype) for x in (loop.steps, residual, status)]
    return loop.point.x, jnp.stack(report)
