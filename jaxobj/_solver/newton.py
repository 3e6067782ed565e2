"""Damped Newton steps: Levenberg-Marquardt for least squares, and IRLS for a GLM."""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, select, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj._solver.loop import Advance
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense, MatrixFree, Quadratic
from jaxobj._solver.stationarity import (
    attainable,
    is_negligible,
    newton_point,
    pulls,
    value_change,
)

FIRST_DAMPING = 1e-3
"""Marquardt's: nearly a full Newton step."""
FADING = 0.5
"""The damping's scale falls by this at most, so that no coordinate leaps as its curvature fades."""
PARAMETERS_PER_GRADIENT = 5
"""A matrix costs about as much as one gradient for every this many parameters."""

_LEAST_GAIN = 1e-4  # Armijo's share of the predicted fall that a step must achieve.
_FULL_RELIEF = 1e-3  # The least factor on the damping after one step.
_SPARE_TRIALS = 10  # Rejected steps in one run, after which the curvature is measured again.
_ERASED = 1e-4  # A step that leaves this share of a parameter's curvature has reached a plateau.
_SHORT_STEP_DAMPING = 1e6  # A step with more damping was no jump, and is never undone.
_LINEAR = 0.01  # A curvature below this share of g²/f says nothing of how far a step may go.
_ACTIVE_SET_ROUNDS = 30
_ENTRY = 0.5  # Only coordinates with this share of the strongest pull are freed, so few are free.
_EXACT_GAIN = 0.05  # A fall within this share of the predicted one shows that no damping is needed.
_CLOSE_GAIN = 0.2  # Within this share, no curvature is fading: an exponential's is off by 0.26.
_NEAR = 0.01  # After a relative move this small, the last matrix is as good as a new one.


class Damping(NamedTuple):
    amount: Array
    growth: Array  # the factor for the next rejected step; it doubles with each in a row
    scale: Array  # a fading maximum of the curvature along each coordinate
    anchor: Point  # where the curvature was last measured,
    diagonal: Array  # with its scale there,
    anchor_amount: Array  # and the damping


class _Trials(NamedTuple):
    point: Point
    matrix: Dense | None  # with its BFGS updates, if it gets any
    amount: Array
    growth: Array
    gain: Array  # the last step's change in value, over the predicted one
    accepted: Array = ZERO
    steps: Array = ZERO
    damping_is_falling: Array = np.False_
    step_is_small: Array = np.False_  # The last relative step is below √tol.


class Newton:
    """Each step minimises the quadratic plus a damping term, which is free of units."""

    polishes = True
    patience = 50

    def __init__(self, problem: Problem, tol: Array) -> None:
        self.problem, self.tol = problem, tol

    def init(self, point: Point) -> Damping:
        amount, growth = (xp.full_like(point.value, x) for x in (FIRST_DAMPING, 2))
        zeros = xp.zeros_like(point.x)
        return Damping(amount, growth, zeros, point, zeros, amount)

    def advance(
        self, point: Point, state: Damping, quadratic: Quadratic, residual: Array, budget: Array
    ) -> Advance:
        wanted, diagonal = _steps_per_matrix(quadratic), quadratic.diagonal
        own_scale = quadratic.damping_scale
        scale = xp.maximum(xp.maximum(FADING * state.scale, own_scale), _least_curvature(point))
        undo = self.should_undo_step(point, state, quadratic) & (budget > 0)
        most = xp.where(undo, 0, xp.minimum(budget, wanted + _SPARE_TRIALS))
        matrix = quadratic if isinstance(quadratic, Dense) and wanted > 1 else None
        last = while_loop(
            lambda trials: (trials.accepted < wanted) & (trials.steps < most),
            lambda trials: self._try_step(trials, quadratic, scale, residual),
            _Trials(point, matrix, state.amount, state.growth, xp.zeros_like(state.amount)),
        )
        can_reuse = np.False_
        if wanted > 1:
            moved = abs(last.point.x - point.x) * diagonal
            can_reuse = last.step_is_small & (moved <= _NEAR * quadratic.abs_matvec(point.x)).all()
        if isinstance(quadratic, MatrixFree):  # Only the scale is reused, which need not be exact.
            can_reuse = abs(last.gain - 1) < _CLOSE_GAIN
        onward = Damping(last.amount, last.growth, scale, point, own_scale, state.amount)
        # An undone step is retried with more damping, most of all where it erased the curvature.
        raised = 10 * xp.maximum(state.amount, state.anchor_amount)
        held = xp.where(own_scale < _ERASED * state.diagonal, 100 * state.scale, state.scale)
        back = state.anchor, state._replace(amount=raised, scale=held)
        point, state = select(undo, back, (last.point, onward))
        return Advance(point, state, last.steps + undo, last.damping_is_falling, can_reuse)

    def should_undo_step(self, point: Point, state: Damping, quadratic: Quadratic) -> Array:
        """A step that all but erases a parameter's influence has jumped onto a plateau.

        No gradient leads back from there. At a kink or a bound that may be just what is wanted.
        """
        is_broken = state.diagonal.any() & ~quadratic.is_finite
        if not isinstance(quadratic, Dense) or self.problem.region is not None:
            return is_broken
        least = _ERASED ** _steps_per_matrix(quadratic) * state.diagonal
        is_jump = state.anchor_amount < _SHORT_STEP_DAMPING
        scale = quadratic.damping_scale
        return is_broken | (is_jump & ((scale < least) & (scale >= _least_curvature(point))).any())

    def _try_step(
        self, old: _Trials, measured: Quadratic, scale: Array, residual: Array
    ) -> _Trials:
        problem, point, diagonal = self.problem, old.point, measured.diagonal
        quadratic = measured if old.matrix is None else old.matrix
        shift = old.amount * positive(scale) + problem.least_damping * quadratic.diagonal
        # Solving to √residual gives superlinear convergence.
        accuracy = attainable(problem, xp.clip(xp.sqrt(residual), 1e-3, 0.1), residual)
        trial = problem.point(_minimize_model(problem, point, quadratic, shift, accuracy))
        step = trial.x - point.x
        if isinstance(quadratic, MatrixFree) and problem.region is None:
            # The residual of conjugate gradients is orthogonal to the step, which saves a product.
            predicted = 0.5 * (step * (point.gradient - shift * step)).sum()
        else:
            predicted = _model_change(problem, point, quadratic, trial.x)
        gain = value_change(problem, point, trial, diagonal) / predicted
        is_good = trial.finite & (predicted < 0) & (gain > _LEAST_GAIN)

        # Nielsen's rule: the better the quadratic predicted, the less damping it needs.
        is_exact = is_good & (abs(gain - 1) < _EXACT_GAIN)
        # With few parameters a step is cheap, and the damping falls slowly to avoid plateaus.
        best = 0.1 if problem.size < 10 else xp.clip(2 * abs(gain - 1), _FULL_RELIEF, 0.1)
        relief = xp.maximum(1 - (2 * gain - 1) ** 3, xp.where(is_exact, best, 1 / 3))
        least = problem.least_damping * xp.where(diagonal > 0, diagonal / scale, 1).min()
        least, is_stationary = xp.maximum(least, 1e-30), residual <= self.tol
        is_falling = (is_exact | (is_stationary & (step == 0).all())) & (old.amount > least)
        factor = xp.where(is_good, relief, old.growth)
        factor = xp.where(is_falling & is_stationary, _FULL_RELIEF, factor)

        matrix = old.matrix
        if matrix is not None:
            matrix = select(is_good, matrix.updated(step, trial.gradient - point.gradient), matrix)
        is_last = is_negligible(problem, step, point.x, quadratic, self.tol)
        is_last |= is_stationary & ~is_good
        return _Trials(
            select(is_good, trial, point),
            matrix,
            xp.clip(old.amount * factor, least, problem.eps**-2),
            xp.where(is_good, 2, xp.minimum(2 * old.growth, 1024)),
            gain,
            xp.where(is_last, _steps_per_matrix(measured), old.accepted + is_good),
            old.steps + 1,
            is_falling,
            is_negligible(problem, step, point.x, quadratic, xp.sqrt(self.tol)),
        )


def _least_curvature(point: Point) -> Array:
    """A floor on each coordinate's scale, for where the objective is linear, as in Huber's tails.

    A sum of squares f has a curvature of at least g²/2f, so for most objectives it has no effect.
    """
    size = abs(point.value) + abs(point.gradient * point.x).sum()
    return xp.where(size > 0, _LINEAR * point.gradient * (point.gradient / size), 0)


def _steps_per_matrix(quadratic: Quadratic) -> int:
    """Until the steps have cost as much as a matrix, BFGS updates keep it current."""
    if not isinstance(quadratic, Dense) or len(quadratic.stored) < 2 * PARAMETERS_PER_GRADIENT:
        return 1
    return min(1 + len(quadratic.stored) // PARAMETERS_PER_GRADIENT, 30)


def _model_change(problem: Problem, point: Point, quadratic: Quadratic, x: Array) -> Array:
    """The change in the objective at `x` that the quadratic predicts."""
    step = x - point.x
    smooth = (step * (point.gradient + 0.5 * quadratic.product(step))).sum()
    return smooth + problem.l1_change(point.x, x)


def _minimize_model(
    problem: Problem, point: Point, quadratic: Quadratic, shift: Array, accuracy: Array
) -> Array:
    """The damped quadratic's minimiser with the L1 terms and bounds, by an active set method."""
    if problem.region is None or isinstance(quadratic, MatrixFree):
        return newton_point(problem, point, quadratic, shift, accuracy, entry=_ENTRY)

    def improve(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        old, rounds, _ = state
        x = newton_point(problem, old, quadratic, shift, accuracy, entry=_ENTRY)
        step = x - point.x
        value = _model_change(problem, point, quadratic, x) + 0.5 * (shift * step * step).sum()
        new = Point(x, value, point.gradient + quadratic.product(step) + shift * step)
        is_lower = value < old.value
        again = is_lower & pulls(problem, new, quadratic).any() & (rounds < _ACTIVE_SET_ROUNDS)
        return select(is_lower | (rounds == 0), new, old), rounds + 1, again

    first = point._replace(value=xp.zeros_like(point.value)), ZERO, np.True_
    return while_loop(lambda state: state[2], improve, first)[0].x
