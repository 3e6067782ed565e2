"""How far a point is from stationary, by measures that are free of units."""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.active_set import minimize_model
from jaxobj._solver.backend import Array, norm, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Quadratic

ACCURACY = 1e-3
"""Converged means that each parameter is this close to the minimiser's, relatively."""
STEP_SHARE = 0.3
"""The last step may take this share of the allowed error, which leaves the rest to roundoff."""
SUM_ROUNDOFF, GRADIENT_ROUNDOFF = 8, 4
"""The roundoff of a long sum and of a gradient, in eps times the size of their terms."""
SIGNIFICANT = 10
"""A change of this many times its roundoff is real."""

_LENGTH_ACCURACY = 0.1  # An assessment needs only the length of the step.
_SHORT_POWER = 0.6  # After a step below tol to this power, Newton's next would be below tol.
_DAMPED = 0.9  # If damping is this share of the curvature, the minimiser may be any distance away.


class Assessment(NamedTuple):
    """What the curvature says about a point. The last four matter only if it is stationary."""

    gradient_scale: Array  # what a relative error of 1 could make of each entry of the gradient
    step_scale: Array  # the move in each coordinate that would change its gradient by as much
    value_roundoff: Array
    residual: Array
    is_stationary: Array  # The residual is within tol.
    step: Array  # the undamped Newton step
    decrement: Array  # twice the fall in value that it promises
    is_polished: Array  # The step is not worth taking.
    is_located: Array  # The step is short, or it follows nothing but roundoff.

    @classmethod
    def unknown(cls, x: Array) -> "Assessment":
        """What a loop holds before its first."""
        worst, no = xp.full_like(x[0], np.inf), np.False_
        return cls(x, x, worst, worst, no, x, worst, no, no)


def assess(problem: Problem, point: Point, quadratic: Quadratic, tol: Array) -> Assessment:
    """Measures the distance from stationarity.

    The residual compares each entry of the gradient with what roundoff can make of it: a relative
    change in the position gives |H|·|x|, and one in the terms of the value gives √|f·Hᵢᵢ|.
    """
    gradient, diagonal = problem.subgradient(point), quadratic.diagonal
    noise = xp.sqrt(abs(problem.total(point)) + problem.negligible) * xp.sqrt(diagonal)
    noise = noise if problem.region is None else noise + problem.region.rate
    scale = quadratic.abs_matvec(point.x) + noise
    residual = xp.where(gradient == 0, 0, abs(gradient) / scale).max()

    # A small residual bounds the error only by the condition number. A Newton step shows it.
    def solve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        accuracy = attainable(problem, _LENGTH_ACCURACY, residual)
        target = minimize_model(problem, point, quadratic, state[1] * positive(diagonal), accuracy)
        return target - point.x, SUM_ROUNDOFF * state[1]

    def unsolved(state: tuple[Array, Array]) -> Array:
        return (residual <= tol) & ~xp.isfinite(state[0]).all() & (state[1] < 1)

    first = xp.full_like(gradient, np.nan), xp.full_like(residual, problem.least_damping)
    step = while_loop(unsolved, solve, first)[0]
    decrement = -(gradient * step).sum()

    share = xp.maximum(tol, xp.maximum(tol, problem.default_tol) ** _SHORT_POWER)
    is_short = diagonal * abs(step) <= share * scale
    is_short &= abs(step) <= STEP_SHARE * allowed_error(problem, point, diagonal, tol)
    is_damped = problem.least_damping * (diagonal * step * step).sum() > _DAMPED * decrement
    # Along a duplicated column the step is long, but only roundoff gives it a gradient.
    step_is_roundoff = decrement <= GRADIENT_ROUNDOFF * problem.eps * (abs(step) * noise).sum()
    is_located = (is_short.all() & ~is_damped) | step_is_roundoff

    step_scale, floor = scale / positive(diagonal), GRADIENT_ROUNDOFF * problem.eps
    is_polished = (abs(step) <= xp.maximum(tol * abs(point.x), floor * step_scale)).all()
    if quadratic.is_iterative:  # Polishing by products is costly, so it ends sooner.
        is_polished |= (residual <= floor) | (abs(step) <= tol * step_scale).all()
    scales = scale, step_scale, value_roundoff(problem, point, diagonal)
    return Assessment(*scales, residual, residual <= tol, step, decrement, is_polished, is_located)


def attainable(problem: Problem, accuracy: Array, residual: Array) -> Array:
    """The accuracy to ask of a step's system: the gradient's roundoff cannot be solved for."""
    return xp.maximum(accuracy, xp.minimum(problem.eps / residual, 0.5))


def relative_accuracy(tol: Array) -> Array:
    """The relative error that a converged parameter may have. A loose `tol` loosens it."""
    return xp.maximum(ACCURACY, SIGNIFICANT * tol)


def allowed_error(problem: Problem, point: Point, diagonal: Array, tol: Array) -> Array:
    """How far each coordinate may be from the minimiser's.

    One near 0 has no relative accuracy, so it is held to about √eps of the objective's largest
    term, and to the accuracy of the largest coordinate.
    """
    x, accuracy = abs(point.x), relative_accuracy(tol)
    share, largest = xp.maximum(STEP_SHARE * problem.eps**0.5, tol), (x * xp.sqrt(diagonal)).max()
    nothing = share * xp.sqrt(abs(problem.total(point))) + problem.negligible**0.5
    floor = (share * largest + nothing) * positive(diagonal) ** -0.5
    floor = xp.where(largest <= nothing, floor, xp.minimum(floor, accuracy * x.max()))
    return xp.maximum(accuracy * x, floor)


def value_roundoff(problem: Problem, point: Point, diagonal: Array) -> Array:
    """The least change in the value that is not roundoff, of the sum or of the model."""
    size, position = abs(problem.total(point)), norm(xp.sqrt(diagonal) * point.x)
    terms = size + (xp.sqrt(size) + problem.eps * position) * position
    return SUM_ROUNDOFF * problem.eps * terms + problem.negligible


def value_change(problem: Problem, old: Point, new: Point, found: Assessment) -> Array:
    """The objective's change. Near a minimum the gradients give it better than the values do."""
    step, by_values = new.x - old.x, new.value - old.value
    by_gradients = 0.5 * ((old.gradient + new.gradient) * step).sum()
    # Terms that cancel inside the objective give it more roundoff than its size shows. Over a short
    # step nothing else can explain a difference.
    is_short = (abs(step) <= problem.eps**0.5 * found.step_scale).all()
    allowed = found.value_roundoff * xp.where(is_short, problem.eps**-0.5, GRADIENT_ROUNDOFF)
    agree = abs(by_values - by_gradients) <= allowed
    return xp.where(agree, by_gradients, by_values) + problem.l1_change(old.x, new.x)
