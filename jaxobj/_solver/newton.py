"""Damped Newton steps: Levenberg-Marquardt for least squares, and IRLS for a GLM."""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.active_set import minimize_model
from jaxobj._solver.backend import ZERO, Array, select, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense, Quadratic
from jaxobj._solver.stationarity import Assessment, attainable, value_change

FIRST_DAMPING = 1e-3
"""Marquardt's: nearly a full Newton step."""
FADING = 0.5
"""The damping's scale falls by this at most, so that no coordinate leaps as its curvature fades."""

_LEAST_GAIN = 1e-4  # Armijo's share of the predicted fall that a step must achieve.
_EXACT_GAIN = 0.05  # A fall within this share of the predicted one shows that no damping is needed.
_FULL_RELIEF = 1e-3  # The least factor on the damping after one step.
_SPARE_TRIALS = 10  # Rejected steps in one run, after which the curvature is measured again.
_ERASED = 1e-4  # A step that leaves this share of a parameter's curvature has reached a plateau.
_MOST_UNDONE = 10  # No shorter step avoids a curvature that drops at an edge, as Huber's does.
_NO_DAMPING = 1e-30  # It is not 0, so that a rejected step can raise it.
_LINEAR = 0.01  # A curvature below this share of g²/f says nothing of how far a step may go.


class Damping(NamedTuple):
    amount: Array
    growth: Array  # the factor for the next rejected step; it doubles with each in a row
    scale: Array  # a fading maximum of the curvature along each coordinate
    last_scale: Array  # the curvature before the last run of steps,
    last_amount: Array  # the damping then,
    was_stationary: Array = np.False_  # and whether that point was stationary
    undone: Array = ZERO  # how many runs were taken back


class _Trials(NamedTuple):
    point: Point
    matrix: Dense | None  # with its BFGS updates, if it gets any
    amount: Array
    growth: Array
    wanted: Array  # how many more steps the measurement can serve
    steps: Array = ZERO


class Newton:
    """Each step minimises the quadratic plus a damping term, which is free of units."""

    polishes = True
    patience = 50

    def __init__(self, problem: Problem, tol: Array) -> None:
        self.problem, self.tol = problem, tol

    def init(self, point: Point) -> Damping:
        amount, growth = (xp.full_like(point.value, x) for x in (FIRST_DAMPING, 2))
        zeros = xp.zeros_like(point.x)
        return Damping(amount, growth, zeros, zeros, amount)

    def advance(
        self, point: Point, state: Damping, quadratic: Quadratic, found: Assessment, budget: Array
    ) -> tuple[Point, Damping, Array]:
        wanted, own_scale = quadratic.steps_per_measurement, quadratic.damping_scale
        scale = xp.maximum(xp.maximum(FADING * state.scale, own_scale), _least_curvature(point))
        # Near the end only weak directions are left, and any damping would hide them.
        amount = xp.where(found.is_stationary & ~state.was_stationary, _NO_DAMPING, state.amount)
        matrix = quadratic if isinstance(quadratic, Dense) and wanted > 1 else None
        most = xp.minimum(budget, wanted + _SPARE_TRIALS)
        last = while_loop(
            lambda trials: (trials.wanted > 0) & (trials.steps < most),
            lambda trials: self._try_step(trials, quadratic, scale, found),
            _Trials(point, matrix, amount, state.growth, np.int32(wanted)),
        )
        before = own_scale, amount, found.is_stationary
        return (
            last.point,
            Damping(last.amount, last.growth, scale, *before, state.undone),
            last.steps,
        )

    def review(self, point: Point, state: Damping, quadratic: Quadratic) -> tuple[Array, Damping]:
        """A step that all but erases a parameter's influence has jumped onto a plateau.

        No gradient leads back from there. At a kink or a bound that may be just what is wanted.
        The step is retried with more damping, most of all where it erased the curvature.
        """
        scale, undo = quadratic.damping_scale, state.last_scale.any() & ~quadratic.is_finite
        if not quadratic.is_iterative and self.problem.region is None:
            least = _ERASED**quadratic.steps_per_measurement * state.last_scale
            is_erased = (scale < least) & (scale >= _least_curvature(point))
            undo |= is_erased.any() & (state.undone < _MOST_UNDONE)
        raised = state._replace(
            amount=10 * xp.maximum(state.amount, state.last_amount),
            scale=xp.where(scale < _ERASED * state.last_scale, 100 * state.scale, state.scale),
            undone=state.undone + 1,
        )
        return undo, select(undo, raised, state)

    def _try_step(
        self, old: _Trials, measured: Quadratic, scale: Array, found: Assessment
    ) -> _Trials:
        problem, point, diagonal = self.problem, old.point, measured.diagonal
        quadratic = measured if old.matrix is None else old.matrix
        shift = old.amount * positive(scale) + problem.least_damping * quadratic.diagonal
        # Solving to √residual gives superlinear convergence.
        accuracy = attainable(problem, xp.clip(xp.sqrt(found.residual), 1e-3, 0.1), found.residual)
        trial = problem.point(minimize_model(problem, point, quadratic, shift, accuracy))
        step = trial.x - point.x
        # The residual of conjugate gradients is orthogonal to the step, which saves a product.
        is_orthogonal = quadratic.is_iterative and problem.region is None
        change = -point.gradient - shift * step if is_orthogonal else quadratic.product(step)
        predicted = (step * (point.gradient + change / 2)).sum()
        predicted += problem.l1_change(point.x, trial.x)
        gain = value_change(problem, point, trial, found) / predicted
        is_good = trial.finite & (predicted < 0) & (gain > _LEAST_GAIN)

        # Nielsen's rule: the better the quadratic predicted, the less damping it needs.
        # It falls slowly after a rejected step, and with few parameters, where steps are cheap.
        best = 0.1 if problem.size < 10 else xp.clip(2 * abs(gain - 1), _FULL_RELIEF, 0.1)
        best = xp.where((abs(gain - 1) < _EXACT_GAIN) & (old.growth == 2), best, 1 / 3)
        factor = xp.where(is_good, xp.maximum(1 - (2 * gain - 1) ** 3, best), old.growth)
        least = problem.least_damping * xp.where(diagonal > 0, diagonal / scale, 1).min()

        matrix = old.matrix
        if matrix is not None:
            matrix = select(is_good, matrix.updated(step, trial.gradient - point.gradient), matrix)
        is_last = (abs(step) <= self.tol * found.step_scale).all()
        is_last |= found.is_stationary & ~is_good
        return _Trials(
            select(is_good, trial, point),
            matrix,
            xp.clip(old.amount * factor, xp.maximum(least, _NO_DAMPING), problem.eps**-2),
            xp.where(is_good, 2, xp.minimum(2 * old.growth, 1024)),
            xp.where(is_last, 0, old.wanted - is_good.astype(np.int32)),
            old.steps + 1,
        )


def _least_curvature(point: Point) -> Array:
    """A floor on each coordinate's scale, for where the objective is linear, as in Huber's tails.

    A sum of squares f has a curvature of at least g²/2f, so for most objectives it has no effect.
    """
    size = abs(point.value) + abs(point.gradient * point.x).sum()
    return xp.where(size > 0, _LINEAR * point.gradient * (point.gradient / size), 0)
