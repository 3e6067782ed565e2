"""Damped Newton steps: Levenberg-Marquardt for least squares, and IRLS for a GLM."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._curvature.krylov import positive
from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.quadratic import Dense, Quadratic
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.method import Advance
from jaxobj.fit._solver.stationarity import (
    attainable,
    change,
    is_negligible,
    least_damping,
    newton_point,
)


class Damping(NamedTuple):
    amount: Array
    growth: Array  # the factor for the next rejected step; it doubles with each in a row
    scale: Array  # a fading maximum of the curvature along each coordinate
    anchor: Point  # where the curvature was last measured,
    diagonal: Array  # and what it was


class _Trials(NamedTuple):
    point: Point
    stored: Array
    amount: Array
    growth: Array
    accepted: Array
    steps: Array
    easing: Array
    fading: Array  # The last step left half of the wanted digits as they were.


class Newton:
    """Each step minimises the quadratic plus a damping term, which is free of units."""

    polishes = True
    patience = limits.NEWTON_PATIENCE

    def __init__(self, problem: Problem, tol: Array) -> None:
        self.problem, self.tol = problem, tol

    def init(self, point: Point) -> Damping:
        amount, growth = (jnp.asarray(x, point.x.dtype) for x in (limits.FIRST_DAMPING, 2))
        return Damping(amount, growth, jnp.zeros_like(point.x), point, jnp.zeros_like(point.x))

    def advance(
        self, point: Point, state: Damping, quadratic: Quadratic, residual: Array, budget: Array
    ) -> Advance:
        wanted, diagonal = _steps_per_matrix(quadratic), quadratic.diagonal
        scale = jnp.maximum(limits.SCALE_FADING * state.scale, diagonal)
        retreat = self.regrets(state, quadratic) & (budget > 0)
        most = jnp.where(retreat, 0, budget.clip(max=wanted + limits.SPARE_TRIALS))
        zero = jnp.zeros_like(budget)
        last = lax.while_loop(
            lambda trials: (trials.accepted < wanted) & (trials.steps < most),
            lambda trials: self._try(trials, quadratic, scale, residual),
            _Trials(point, quadratic.stored, *state[:2], zero, zero, *[jnp.array(False)] * 2),
        )
        onward = last.point, Damping(last.amount, last.growth, scale, point, diagonal)
        back = state.anchor, state._replace(amount=limits.RETREAT * state.amount)
        settled = jnp.array(False)
        if wanted > 1:
            moved = jnp.abs(last.point.x - point.x) * diagonal
            settled = last.fading & (moved <= limits.NEAR * quadratic.reach(point.x)).all()
        point, state = optax.tree.where(retreat, back, onward)
        return Advance(point, state, last.steps + retreat, last.easing, settled)

    def regrets(self, state: Damping, quadratic: Quadratic) -> Array:
        """A step that all but erases a parameter's influence has jumped onto a plateau.

        No gradient leads back from there. At a kink or a bound that may be just what is wanted.
        """
        broken = state.diagonal.any() & ~jnp.isfinite(quadratic.stored).all()
        if not isinstance(quadratic, Dense) or self.problem.region is not None:
            return broken
        least = limits.ERASED ** _steps_per_matrix(quadratic) * state.diagonal
        return broken | (quadratic.diagonal < least).any()

    def _try(self, trials: _Trials, measured: Quadratic, scale: Array, residual: Array) -> _Trials:
        problem, point, amount = self.problem, trials.point, trials.amount
        quadratic, diagonal = measured._replace(stored=trials.stored), measured.diagonal
        floor, wanted = least_damping(problem), _steps_per_matrix(quadratic)
        shift = amount * positive(scale) + floor * quadratic.diagonal
        accuracy = attainable(problem, jnp.sqrt(residual).clip(*limits.STEP_ACCURACY), residual)
        target = newton_point(problem, point, quadratic, shift, accuracy, limits.ENTRY)
        trial, step = problem.point(target), target - point.x
        predicted = (step * (point.gradient + 0.5 * quadratic.product(step))).sum()
        predicted += problem.kink_change(point.x, target)
        gain = change(problem, point, trial, diagonal) / predicted
        good = trial.finite & (predicted < 0) & (gain > limits.LEAST_GAIN)

        # Nielsen's rule: the better the quadratic predicted, the less damping it needs.
        exact, best = good & (jnp.abs(gain - 1) < limits.EXACT_GAIN), limits.EXACT_RELIEF
        if wanted > 1:
            best = jnp.clip(2 * jnp.abs(gain - 1), limits.FULL_RELIEF, best)
        relief = jnp.maximum(1 - (2 * gain - 1) ** 3, jnp.where(exact, best, limits.RELIEF))
        least = floor * jnp.where(diagonal > 0, diagonal / scale, 1).min()
        least, stationary = jnp.maximum(least, limits.TINY_DAMPING), residual <= self.tol
        easing = (exact | (stationary & (step == 0).all())) & (amount > least)
        factor = jnp.where(good, relief, trials.growth)
        amount *= jnp.where(easing & stationary, limits.FULL_RELIEF, factor)
        stored = trials.stored
        if wanted > 1:
            learned = quadratic.updated(step, trial.gradient - point.gradient)
            stored = jnp.where(good, learned.stored, stored)
        negligible = is_negligible(problem, step, point.x, quadratic, self.tol)
        return _Trials(
            optax.tree.where(good, trial, point),
            stored,
            jnp.clip(amount, least, problem.eps**-2),
            jnp.where(good, 2, jnp.minimum(2 * trials.growth, limits.MOST_GROWTH)),
            jnp.where(negligible | (stationary & ~good), wanted, trials.accepted + good),
            trials.steps + 1,
            easing,
            is_negligible(problem, step, point.x, quadratic, jnp.sqrt(self.tol)),
        )


def _steps_per_matrix(quadratic: Quadratic) -> int:
    size = len(quadratic.stored)
    if not isinstance(quadratic, Dense) or size < limits.BFGS_SIZE:
        return 1
    return min(1 + size // limits.PARAMETERS_PER_GRADIENT, limits.MOST_BFGS_STEPS)
