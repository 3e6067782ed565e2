"""Damped Newton steps: Levenberg-Marquardt for least squares, and IRLS for a GLM."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.quadratic import Dense, Quadratic, positive
from jaxobj.priors import kinks


class Advance(NamedTuple):
    """What a method's run of steps leaves."""

    point: Point
    state: Any
    steps: Array
    easing: Array  # The damping is still falling, so a short step is no sign of the end.
    settled: Array  # The steps died out close to where the curvature was measured.


class Damping(NamedTuple):
    amount: Array
    growth: Array  # the factor for the next rejected step; it doubles with each in a row
    scale: Array  # a fading maximum of the curvature along each coordinate
    anchor: Point  # where the curvature was last measured,
    diagonal: Array  # and what it was


class _Trials(NamedTuple):
    point: Point
    memory: Array
    amount: Array
    growth: Array
    accepted: Array
    steps: Array
    easing: Array
    fading: Array  # The last step left half of the wanted digits as they were.


class Newton:
    """Each step minimises the quadratic model plus a damping term, which is free of units."""

    polishes = True
    """Further steps are cheap, so go on until the answer is as exact as rounding allows."""
    patience = 50
    """Steps without progress before giving up."""

    def __init__(self, problem: Problem, tol: Array) -> None:
        self.problem, self.tol = problem, tol

    def init(self, point: Point) -> Damping:
        amount, growth = (jnp.asarray(x, point.x.dtype) for x in (1e-3, 2))
        return Damping(amount, growth, jnp.zeros_like(point.x), point, jnp.zeros_like(point.x))

    def advance(
        self, point: Point, damping: Damping, model: Quadratic, residual: Array, budget: Array
    ) -> Advance:
        """Takes steps until new curvature is worth its cost."""
        wanted, scale = _steps_per_matrix(model), jnp.maximum(0.5 * damping.scale, model.diagonal)
        retreat = self.regrets(damping, model) & (budget > 0)
        most = jnp.where(retreat, 0, budget.clip(max=wanted + 10))
        zero = jnp.zeros_like(budget)
        last = lax.while_loop(
            lambda trials: (trials.accepted < wanted) & (trials.steps < most),
            lambda trials: self._try(trials, model, scale, residual),
            _Trials(point, model.memory, *damping[:2], zero, zero, *[jnp.array(False)] * 2),
        )
        onward = last.point, Damping(last.amount, last.growth, scale, point, model.diagonal)
        back = damping.anchor, damping._replace(amount=30 * damping.amount)
        near = (
            jnp.abs(last.point.x - point.x) * model.diagonal <= 0.01 * model.reach(point.x)
        ).all()
        settled = last.fading & near & (wanted > 1)
        point, damping = optax.tree.where(retreat, back, onward)
        return Advance(point, damping, last.steps + retreat, last.easing, settled)

    def regrets(self, damping: Damping, model: Quadratic) -> Array:
        """Whether the last steps are to be taken again, shorter.

        A step that all but erases a parameter's influence has jumped onto a plateau, from which
        no gradient leads back. Under an L1 term that may be just what is wanted.
        """
        broken = damping.diagonal.any() & ~jnp.isfinite(model.memory).all()
        if not isinstance(model, Dense) or self.problem.kink is not None:
            return broken
        return broken | (model.diagonal < 1e-4 ** _steps_per_matrix(model) * damping.diagonal).any()

    def _try(self, trials: _Trials, measured: Quadratic, scale: Array, residual: Array) -> _Trials:
        problem, point, amount = self.problem, trials.point, trials.amount
        model, diagonal = measured._replace(memory=trials.memory), measured.diagonal
        floor, wanted = least_damping(problem), _steps_per_matrix(model)
        shift = amount * positive(scale) + floor * model.diagonal
        accuracy = jnp.clip(jnp.sqrt(residual), 1e-3, 0.1)
        trial = problem.point(newton_point(problem, point, model, shift, accuracy, entry=0.5))
        step, in_kinks = trial.x - point.x, problem.kink_change(point.x, trial.x)
        predicted = (step * (point.gradient + 0.5 * model.product(step))).sum() + in_kinks
        gain = (problem.smooth_change(point, trial, diagonal) + in_kinks) / predicted
        good = trial.finite & (predicted < 0) & (gain > 1e-4)

        # Nielsen's rule: the better the model predicted, the less damping it needs.
        exact = good & (jnp.abs(gain - 1) < 0.05)
        least_relief = jnp.clip(2 * jnp.abs(gain - 1), 1e-3, 0.1) if wanted > 1 else 0.1
        relief = jnp.maximum(1 - (2 * gain - 1) ** 3, jnp.where(exact, least_relief, 1 / 3))
        least = jnp.maximum(floor * jnp.where(diagonal > 0, diagonal / scale, 1).min(), 1e-30)
        stationary = residual <= self.tol
        easing = (exact | (stationary & (step == 0).all())) & (amount > least)
        amount *= jnp.where(easing & stationary, 1e-3, jnp.where(good, relief, trials.growth))
        memory = trials.memory
        if wanted > 1:
            learned = model.updated(step, trial.gradient - point.gradient)
            memory = jnp.where(good, learned.memory, memory)
        negligible = is_negligible(problem, step, point.x, model, self.tol)
        return _Trials(
            optax.tree.where(good, trial, point),
            memory,
            jnp.clip(amount, least, problem.eps**-2),
            jnp.where(good, 2, jnp.minimum(2 * trials.growth, 1024)),
            jnp.where(negligible | (stationary & ~good), wanted, trials.accepted + good),
            trials.steps + 1,
            easing,
            is_negligible(problem, step, point.x, model, jnp.sqrt(self.tol)),
        )


def _steps_per_matrix(model: Quadratic) -> int:
    """A matrix costs about a gradient for every 5 parameters. Until the steps have cost the same,
    BFGS updates keep it current. With few parameters, a fresh one is worth more than it costs."""
    size = len(model.memory)
    return min(1 + size // 5, 30) if isinstance(model, Dense) and size >= 10 else 1


def is_negligible(problem: Problem, step: Array, x: Array, model: Quadratic, tol: Array) -> Array:
    """Whether each coordinate moves by less than `tol` of itself, or than the others' rounding."""
    small = jnp.abs(step) <= tol * jnp.abs(x)
    if isinstance(model, Dense):
        small |= model.diagonal * jnp.abs(step) < problem.eps * model.reach(x)
    return small.all()


def least_damping(problem: Problem) -> float:
    """Enough, relative to the diagonal, to cover the rounding of a singular matrix."""
    return problem.eps * min(problem.start.size, 1000) ** 0.5


def newton_point(
    problem: Problem,
    point: Point,
    model: Quadratic,
    shift: Array,
    accuracy: Array | float,
    entry: float = 0.0,
) -> Array:
    """The minimiser of the damped quadratic model, with no coordinate crossing its kink.

    A coordinate leaves its kink only if it is pulled at least `entry` times as hard as the most
    pulled, which keeps the working set small when there are more features than rows. One that
    would cross is pinned to its kink, and the others are solved for again.
    """
    x, kink, slope = point.x, problem.kink, problem.subgradient(point)
    free = problem.off_kinks(x)
    if kink is None:
        return x - model.solve(slope, shift, free, accuracy)
    pull = jnp.where(free, 0, jnp.abs(slope) * lax.rsqrt(positive(model.diagonal)))
    free |= (pull > 0) & (pull >= entry * pull.max())
    side = kinks.heading(slope, x, kink)

    def solve(state: tuple) -> tuple:
        _, free, _, rounds = state
        pinned = jnp.where(free, 0, -kinks.offset(x, kink))
        moved = x - model.solve(slope + model.product(pinned), shift, free, accuracy)
        crossed = free & (kink.rate != 0) & (side * kinks.offset(moved, kink) < 0)
        free &= ~crossed
        return jnp.where(free, moved, kink.center), free, crossed.any(), rounds + 1

    state = x, free, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda state: state[2] & (state[3] < 10), solve, state)[0]
