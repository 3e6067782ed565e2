"""Minimises a damped quadratic model of the objective, with its L1 terms and within its bounds."""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, select, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Quadratic

_MOST_SOLVES, _MOST_ITERATIVE_SOLVES = 100, 10
_ENTRY = 0.5  # Only coordinates with this share of the strongest pull are freed, so few are free.


class _Round(NamedTuple):
    at: Point  # with the model's value and gradient
    best: Point  # the lowest that a solve reached without crossing a kink or a bound
    free: Array
    goes_on: Array = np.True_
    solves: Array = ZERO


def minimize_model(
    problem: Problem, point: Point, quadratic: Quadratic, shift: Array, accuracy: Array
) -> Array:
    """The minimiser, by an active set method.

    A coordinate that would cross a kink or a bound is pinned there, and the others are solved for
    again. Once none crosses, those that the gradient pulls hardest are freed.
    """
    if (region := problem.region) is None:
        # A unit that was started at 0 may never get a gradient. Its negative curvature would only
        # force damping on the others.
        free = (point.x != 0) | (point.gradient != 0)
        return point.x - quadratic.solve(point.gradient, shift, free, accuracy)

    def model(x: Array) -> Point:
        step = x - point.x
        change = quadratic.product(step) + shift * step
        value = (step * (point.gradient + 0.5 * change)).sum() + region.change(point.x, x)
        return Point(x, value, point.gradient + change)

    def freed(at: Point) -> Array:
        pull = abs(problem.subgradient(at)) / xp.sqrt(positive(quadratic.diagonal))
        pull = xp.where(quadratic.members & ~region.free(at.x), pull, 0)
        return (pull > 0) & (pull >= _ENTRY * pull.max())

    def solve(old: _Round) -> _Round:
        low, high = region.interval(region.side(old.at.x, old.at.gradient))
        target = old.at.x - quadratic.solve(problem.subgradient(old.at), shift, old.free, accuracy)
        crosses = (old.free & ((target < low) | (target > high))).any()
        at = model(xp.where(old.free, xp.clip(target, low, high), old.at.x))
        is_best, entering = ~crosses & (at.value < old.best.value), freed(at) & ~crosses
        goes_on = crosses | (is_best & entering.any() & (not quadratic.is_iterative))
        free = xp.where(crosses, old.free & (target == at.x), region.free(at.x) | entering)
        return _Round(at, select(is_best, at, old.best), free, goes_on, old.solves + 1)

    most = _MOST_ITERATIVE_SOLVES if quadratic.is_iterative else _MOST_SOLVES
    nothing = point._replace(value=xp.full_like(point.value, np.inf))
    first = _Round(point, nothing, region.free(point.x) | freed(point))
    last = while_loop(lambda state: state.goes_on & (state.solves < most), solve, first)
    return xp.where(last.best.value < np.inf, last.best.x, last.at.x)
