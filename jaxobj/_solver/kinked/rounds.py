"""The loop of a kinked fit: assess the point, solve the model there, and move if that gains."""

from typing import NamedTuple

import numpy as np

from jaxobj._core.progress import Progress
from jaxobj._solver.backend import (
    ZERO,
    Array,
    first_that_holds,
    matvec,
    select,
    when,
    while_loop,
    xp,
)
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.implicit import refusing_derivatives
from jaxobj._solver.kinked import interior_point
from jaxobj._solver.kinked.model import Model, is_on_kink, linearize, relax
from jaxobj._solver.kinked.rows import Linearization
from jaxobj._solver.krylov import positive
from jaxobj._solver.loop import Stop
from jaxobj._solver.newton import FADING, FIRST_DAMPING
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense
from jaxobj._solver.stationarity import SIGNIFICANT, Assessment, assess
from jaxobj._solver.status import RUNNING, Status
from jaxobj._solver.verdict import Report, judge

MOST_PARAMETERS = 5000

_PATIENCE = 20  # rounds without progress before giving up
_LEAST_GAIN = 0.1  # The first step has no damping, so it must earn more than Armijo's share.
_GOOD_GAIN = 0.9  # A step that earns this share of the predicted fall needs no correction.
_NO_DERIVATIVE = (
    "A fit of a likelihood with kinks has no derivative here: its minimiser jumps, or stands "
    "still, as the rows on the kinks change. Use a smooth family such as Huber or Logistic, or "
    "compare fits with jax.vmap."
)


class _Round(NamedTuple):
    x: Array
    at: Linearization
    share: Array
    damping: Array
    scale: Array  # a fading maximum of the curvature along each coordinate
    best: tuple[Array, Array]  # the lowest value and residual so far
    assessment: Assessment
    is_settled: Array = np.False_  # The same rows stay on their kinks: the exact Hessian is safe.
    idle_rounds: Array = ZERO
    steps: Array = ZERO
    status: Array = np.int32(RUNNING)


def solve(problem: Problem, max_steps: Array, tol: Array, bar: Progress) -> Report:
    """Takes rounds until there is a reason to stop. Each interior-point iteration is a step."""
    if problem.size > MOST_PARAMETERS:
        raise ValueError(
            f"params has {problem.size:,} entries, but a likelihood with kinks is solved with a "
            f"full matrix, and the limit is {MOST_PARAMETERS:,}. Use fit.train, or a smooth family "
            "such as Huber."
        )

    def iterate(old: _Round) -> _Round:
        model = Model(problem, old.x, old.at, old.share)
        hessian, convex = model.hessians(coupling=old.is_settled)
        quadratic = Dense(model.data_matrix + convex)
        found = assess(problem, model.point, quadratic, tol)
        residual = xp.maximum(found.residual, model.gap() / SIGNIFICANT)
        found = found._replace(residual=residual, is_stationary=residual <= tol)
        bar.report(old.steps, residual)

        value, roundoff = problem.total(model.point), found.value_roundoff
        is_better = (value < old.best[0] - SIGNIFICANT * roundoff) | (residual < 0.5 * old.best[1])
        idle = xp.where(is_better, 0, old.idle_rounds + 1)
        outcomes = {
            Status.NOT_FINITE: ~(model.point.finite & xp.isfinite(value) & quadratic.is_finite),
            Status.CONVERGED: found.is_stationary & found.is_located,
            Status.ILL_CONDITIONED: found.is_stationary & (idle > _PATIENCE),
            Status.STALLED: idle > _PATIENCE,
            Status.OUT_OF_STEPS: old.steps >= max_steps,
        }
        new = old._replace(
            scale=xp.maximum(FADING * old.scale, quadratic.diagonal),
            best=select(is_better, (value, residual), old.best),
            idle_rounds=idle,
            status=first_that_holds(outcomes, RUNNING),
            assessment=found,
        )
        curvatures = select(old.is_settled, hessian, convex), quadratic.diagonal
        limits = roundoff, tol, xp.where(new.status == RUNNING, max_steps - old.steps, 0)
        return when(new.status == RUNNING, lambda: _try_step(model, new, *curvatures, *limits), new)

    start = refusing_derivatives(problem, _NO_DERIVATIVE)
    at = linearize(problem, start)
    zero, share = xp.zeros_like(at.value), (1 + xp.sign(at.rows.residual)) / 2
    best = zero + np.inf, zero + np.inf
    first = _Round(start, at, share, zero, xp.zeros_like(start), best, Assessment.unknown(start))
    last = while_loop(lambda state: state.status == RUNNING, iterate, first)
    return _verdict(Model(problem, last.x, last.at, last.share), last, tol)


def _verdict(model: Model, last: _Round, tol: Array) -> Report:
    """The usual verdict on a smooth stand-in, and two faults that the stand-in would hide."""
    relaxation, matrix, downwards = model.stand_in()
    smooth = relax(model.problem, relaxation)
    stop = Stop(smooth.point(model.x), matrix, last.assessment, last.steps, last.status)
    report = judge(Curvature(smooth, fisher=False), stop, tol)
    is_converged = report.status == Status.CONVERGED
    outcomes = {
        Status.SADDLE: is_converged & downwards.any(),
        Status.ILL_CONDITIONED: is_converged & model.scale_is_roundoff,
    }
    return report._replace(
        status=first_that_holds(outcomes, report.status),
        blame=xp.where(outcomes[Status.SADDLE], downwards, report.blame),
        relaxation=model.relaxation(),
    )


def _try_step(
    model: Model,
    old: _Round,
    hessian: Array,
    diagonal: Array,
    roundoff: Array,
    tol: Array,
    budget: Array,
) -> _Round:
    """Solves the damped model, and moves there if the objective falls about as predicted."""
    problem, (value, gradient, rows, _), x = model.problem, old.at, old.x
    shift = old.damping * positive(old.scale) + problem.least_damping * positive(diagonal)
    terms, jacobian = model.subproblem(diagonal + shift)
    damped, count = hessian + xp.diag(shift), model.share.size
    found = interior_point.solve(gradient, damped, terms, jacobian, 0.1 * tol, budget)

    def move(step: Array) -> tuple[Array, Linearization, Array]:
        """The new point, and the change in value."""
        target = x + step
        if (region := problem.region) is not None:  # A coordinate ends exactly on what holds it.
            is_held = found.stiffness * terms.length**2 > terms.weight
            l1, lower, upper = is_held[count:].reshape(3, -1)
            target = xp.where(l1, region.center, target)
            target = xp.where(lower, region.lower, xp.where(upper, region.upper, target))
        target = problem.rounded(problem.inside(target))
        at = linearize(problem, target)
        change = at.value - value + problem.l1_change(x, target)
        return target, at, xp.where(Point(target, at.value, at.gradient).finite, change, np.inf)

    trial = move(found.step)
    step = trial[0] - x
    expected = rows.residual + model.matvec(step)
    costs = xp.where(model.weights > 0, rows.cost(expected) - rows.cost(rows.residual), 0)
    predicted = (step * (gradient + 0.5 * matvec(hessian, step))).sum()
    predicted += (model.weights * costs).sum() + problem.l1_change(x, trial[0])

    def corrected() -> tuple[Array, Linearization, Array]:
        """The second-order correction puts back the rows that curvature took off their kinks."""
        error = xp.concatenate([trial[1].rows.residual - expected, 0 * terms.residual[count:]])
        force = jacobian.rmatvec(found.stiffness * error)
        second = move(found.step - interior_point.inverse_of(found.system)(force))
        return select(second[2] < trial[2], second, trial)

    good_change = _GOOD_GAIN * predicted + roundoff
    target, at, change = when(trial[2] > good_change, corrected, trial)
    is_good = change <= xp.minimum(_LEAST_GAIN * predicted, 0) + roundoff
    is_good &= found.infeasibility < problem.eps**0.5
    share = xp.where(is_good, (found.slacks[1] / found.slacks.sum(0))[:count], old.share)
    is_same = (is_on_kink(share, problem.eps) == is_on_kink(old.share, problem.eps)).all()
    lowered = old.damping * xp.where(change <= good_change, 0.1, 0.5)
    # If the exact Hessian failed, the convex one gets its turn before the damping rises.
    raised = xp.where(old.is_settled, old.damping, xp.maximum(10 * old.damping, FIRST_DAMPING))
    return old._replace(
        x=select(is_good, target, x),
        at=select(is_good, at, old.at),
        share=share,
        damping=xp.where(is_good, lowered, raised),
        is_settled=is_good & is_same,
        steps=old.steps + xp.maximum(found.iterations, 1),
    )
