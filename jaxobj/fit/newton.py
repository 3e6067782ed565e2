"""Damped Newton steps: Levenberg-Marquardt for least squares, and IRLS for a GLM."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.fit import kinks
from jaxobj.fit.problem import Point, Problem
from jaxobj.fit.quadratic import Dense, Quadratic, positive

MU0 = 1e-3
FAST = 0.1
FADE = 1.0


class Damping(NamedTuple):
    amount: Array
    growth: Array  # the factor for the next rejected step; it doubles with each in a row
    scale: Array  # the largest curvature seen along each coordinate


class Newton:
    """Each step minimises the quadratic model plus a damping term, which is free of units."""

    polishes = True
    """Further steps are cheap, so go on until the answer is as exact as rounding allows."""
    patience = 50

    def __init__(self, problem: Problem, tol: Array) -> None:
        self.problem, self.tol = problem, tol

    def init(self, x: Array) -> Damping:
        return Damping(jnp.asarray(MU0, x.dtype), jnp.asarray(2, x.dtype), jnp.zeros_like(x))

    def advance(
        self, point: Point, damping: Damping, quadratic: Quadratic, residual: Array, budget: Array
    ) -> tuple[Point, Damping, Array, Array]:
        """Takes steps until new curvature is worth its cost. Returns how many, too, and whether
        the damping is still on its way down, so that the steps say little about progress."""
        problem, diagonal = self.problem, quadratic.diagonal
        # A matrix costs about as much as a gradient for every 10 parameters. Until the steps
        # have cost the same, BFGS updates keep it current.
        wanted = min(1 + point.x.size // 10, 30) if isinstance(quadratic, Dense) else 1
        scale = jnp.maximum(FADE * damping.scale, diagonal)
        floor = least_damping(problem)
        least = floor * jnp.where(diagonal > 0, diagonal / scale, 1).min()
        accuracy = jnp.clip(jnp.sqrt(residual), 1e-3, 0.1)

        def unfinished(state: tuple) -> Array:
            *_, accepted, steps, _ = state
            return (accepted < wanted) & (steps < jnp.minimum(budget, wanted + 10))

        def attempt(state: tuple) -> tuple:
            point, memory, amount, growth, accepted, steps, _ = state
            model = quadratic._replace(memory=memory)
            shift = amount * positive(scale) + floor * model.diagonal
            trial = problem.point(newton_point(problem, point, model, shift, accuracy, entry=0.5))
            step, in_kinks = trial.x - point.x, problem.kink_change(point.x, trial.x)
            predicted = (step * (point.gradient + 0.5 * model.product(step))).sum() + in_kinks
            gain = (problem.smooth_change(point, trial, diagonal) + in_kinks) / predicted
            good = trial.finite & (predicted < 0) & (gain > 1e-4)
            # Nielsen's rule: the better the model predicted, the less damping it needs.
            relief = jnp.maximum(
                1 - (2 * gain - 1) ** 3, jnp.where(jnp.abs(gain - 1) < 0.05, FAST, 1 / 3)
            )
            vanished = (step == 0).all()
            easing = (good & (jnp.abs(gain - 1) < 0.05) | vanished & (residual <= self.tol)) & (
                amount > least
            )
            amount = amount * jnp.where(good, relief, jnp.where(easing, 1e-3, growth))
            amount = jnp.clip(amount, jnp.maximum(least, 1e-30), 1 / problem.eps**2)
            if wanted > 1:
                memory = jnp.where(
                    good, model.updated(step, trial.gradient - point.gradient).memory, memory
                )
            negligible = (jnp.abs(step) <= self.tol * jnp.abs(point.x)).all()
            done = negligible | (~good & (residual <= self.tol))
            point = jax.tree.map(lambda new, old: jnp.where(good, new, old), trial, point)
            growth = jnp.where(good, 2, jnp.minimum(2 * growth, 1024))
            return (
                point,
                memory,
                amount,
                growth,
                jnp.where(done, wanted, accepted + good),
                steps + 1,
                easing,
            )

        zero = jnp.zeros_like(budget)
        state = (
            point,
            quadratic.memory,
            damping.amount,
            damping.growth,
            zero,
            zero,
            jnp.array(False),
        )
        point, _, amount, growth, _, steps, easing = lax.while_loop(unfinished, attempt, state)
        return point, Damping(amount, growth, scale), steps, easing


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
        return jnp.where(free, moved, kink.loc), free, crossed.any(), rounds + 1

    state = x, free, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda state: state[2] & (state[3] < 10), solve, state)[0]
