"""The minimisers of many perturbed copies of a linearised MAP objective, found side by side.

`minimize` seeks one minimiser to full precision, and must prove that it is one. These objectives
are many, share their passes over the data, and need only a tenth of a standard deviation.
"""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, norm, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj.posterior.networks.linear_model import (
    MOST_ERROR,
    RELATIVE_ERROR,
    LinearModel,
    Point,
    System,
)

_LOOSEST = 0.3  # Far from the minimum, Newton's system is solved to this relative residual.
_MOST_NEWTON_STEPS = 100
_MOST_HALVINGS = 40
_MOST_LBFGS_STEPS = 150
_HISTORY = 2  # With the preconditioner, more pairs save less time than they cost.


class _Iterate(NamedTuple):
    """Each copy's step, its likelihood's value, and its gradient in units of the scale."""

    steps: Array
    values: Array
    gradients: Array


class _Newton(NamedTuple):
    point: Point
    accuracy: Array  # the relative residual of the next system
    arrived: Array
    failed: Array
    number: Array


class _Lbfgs(NamedTuple):
    iterate: _Iterate
    pairs: tuple[tuple[Array, Array, Array], ...]  # a move, its change in gradient, 1/their product
    share: Array  # of the next direction; halved after a move that did not descend
    number: Array


class Perturbed:
    """The objective of a `System`, less pull·step, for each row of `pull`."""

    def __init__(self, model: LinearModel, system: System, pull: Array | float = 0.0) -> None:
        self._model, self._system = model, system
        self._scale, self._precision = system.scale[None], system.precision[None]
        self._offset = self._precision * model.center[None] + pull

    def newton(self, start: Point) -> tuple[Point, Array]:
        """The minimisers, and whether all were reached.

        This is Newton's method on the Fisher matrix, with Eisenstat and Walker's tolerances.
        """

        def iterate(state: _Newton) -> _Newton:
            old = self._iterate(state.point)
            g = xp.where(state.arrived[:, None], 0, old.gradients)
            size = norm(g, -1)
            length = norm((old.steps - self._model.center[None]) / self._scale, -1)
            tight = xp.minimum(RELATIVE_ERROR * length, MOST_ERROR / 2)
            tight = xp.maximum(tight, RELATIVE_ERROR**2 * xp.minimum(size, 1))
            goal = xp.maximum(tight, state.accuracy * size)
            move, residual, solved = self._model.solve(self._system, state.point, -g, goal)
            # The squared distance to the minimum is at most decrement + residual².
            decrement = -_dot(g, move)
            close = decrement <= MOST_ERROR**2

            def halve(search: tuple) -> tuple:
                _, share, good, number = search
                share = xp.where(good, share, share / 2)
                new = self._model.point(old.steps + self._scale * share[:, None] * move)
                good = self._descends(old, self._iterate(new), share[:, None] * move)
                return new, share, good | (close & new.finite), number + 1

            first = state.point, xp.full_like(size, 2), xp.zeros_like(close), ZERO
            new, _, good, _ = while_loop(
                lambda search: ~search[2].all() & (search[3] < _MOST_HALVINGS), halve, first
            )
            mismatch = abs(norm(self._iterate(new).gradients, -1) - residual) / positive(size)
            accuracy = xp.where(decrement < 1, 0, xp.minimum(mismatch, _LOOSEST))
            arrived = state.arrived | (close & (residual <= 2 * tight))
            return _Newton(new, accuracy, arrived, ~(solved & good.all()), state.number + 1)

        def unfinished(state: _Newton) -> Array:
            return ~state.arrived.all() & ~state.failed & (state.number < _MOST_NEWTON_STEPS)

        loosest, arrived = xp.full_like(start.values, _LOOSEST), xp.zeros_like(start.values, bool)
        last = while_loop(unfinished, iterate, _Newton(start, loosest, arrived, np.False_, ZERO))
        return last.point, last.arrived.all() & ~last.failed

    def lbfgs(self, steps: Array) -> Point:
        """Points near the minimisers, from which Newton's method needs a step or two.

        Far away the curvature changes fast, and preconditioned L-BFGS gets there with a quarter of
        the passes over the data. Each copy backtracks by itself, so that none waits for another.
        """

        def iterate(state: _Lbfgs) -> _Lbfgs:
            old = state.iterate
            move = -state.share[:, None] * self._inverse(state.pairs, old.gradients)
            new = self._iterate(self._model.point(old.steps + self._scale * move))
            change = new.gradients - old.gradients
            curvature = _dot(move, change)
            good = self._descends(old, new, move) & (curvature > 0)
            pair = move, change, 1 / curvature
            shifted = zip((*state.pairs[1:], pair), state.pairs, strict=True)
            pairs = tuple(tuple(_where(good, a, b)) for a, b in shifted)
            share = xp.where(good, 1, state.share / 2)
            return _Lbfgs(_Iterate(*_where(good, new, old)), pairs, share, state.number + 1)

        def unfinished(state: _Lbfgs) -> Array:
            far = norm(state.iterate.gradients, -1) > MOST_ERROR
            return far.any() & (state.number < _MOST_LBFGS_STEPS)

        start = self._iterate(self._model.point(steps))
        blank = xp.zeros_like(steps), xp.zeros_like(steps), xp.zeros_like(start.values)
        first = _Lbfgs(start, (blank,) * _HISTORY, xp.full_like(start.values, 0.1), ZERO)
        return self._model.point(while_loop(unfinished, iterate, first).iterate.steps)

    def _inverse(self, pairs: tuple[tuple[Array, Array, Array], ...], v: Array) -> Array:
        """L-BFGS's two loops: its estimate of the inverse curvature, times `v`."""
        factors = []
        for move, change, inverse in reversed(pairs):
            factors.append(inverse * _dot(move, v))
            v = v - factors[-1][:, None] * change
        _, change, inverse = pairs[-1]
        v = self._system.precondition(v)
        v = v / positive(inverse * _dot(change, self._system.precondition(change)))[:, None]
        for move, change, inverse in pairs:
            v = v + (factors.pop() - inverse * _dot(change, v))[:, None] * move
        return v

    def _iterate(self, point: Point) -> _Iterate:
        whole = self._system.weight * point.gradients + self._precision * point.steps - self._offset
        return _Iterate(point.steps, self._system.weight * point.values, self._scale * whole)

    def _descends(self, old: _Iterate, new: _Iterate, move: Array) -> Array:
        """Whether a move lowers the objective. Where values drown in rounding, gradients tell."""
        middle = self._precision * (old.steps + new.steps) / 2 - self._offset
        rise = new.values - old.values + _dot(self._scale * middle, move)
        rounding = 100 * np.finfo(move.dtype).eps * abs(old.values)
        return (rise <= rounding) & (_dot(new.gradients, move) <= -0.9 * _dot(old.gradients, move))


def _dot(a: Array, b: Array) -> Array:
    return xp.einsum("ij,ij->i", a, b)


def _where(rows: Array, chosen: tuple[Array, ...], others: tuple[Array, ...]) -> list[Array]:
    pairs = zip(chosen, others, strict=True)
    return [xp.where(rows.reshape(-1, *(1,) * (a.ndim - 1)), a, b) for a, b in pairs]
