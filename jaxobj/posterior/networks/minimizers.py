"""The minimisers of many perturbed copies of a linearised MAP objective, found side by side.

`minimize` seeks one minimiser to full precision, and must prove that it is one. These objectives
are many, share their passes over the data, and need only a tenth of a standard deviation.
"""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, norm, when, while_loop, xp
from jaxobj._solver.krylov import positive
from jaxobj.posterior.networks.system import MOST_ERROR, RELATIVE_ERROR, System

_MOST_BFGS_STEPS = 100  # An objective that needs more is too ill-conditioned for BFGS.
_MOST_STEPS = 300
_LOOSE = 0.1  # Far from the minimum, Newton's system is solved to this relative residual.


class _Search(NamedTuple):
    """Each array has a row for each copy. Moves and gradients are in units of the scale."""

    steps: Array
    values: Array  # of the likelihood alone
    gradients: Array
    move: Array  # the last one that was taken
    change: Array  # in the gradient, over that move
    share: Array  # of the next move; it is halved after one that did not descend
    is_near: Array  # within a standard deviation, by the last Newton step
    arrived: Array
    uses_newton: Array = np.False_
    solved: Array = np.True_
    number: Array = ZERO


def minimizers(system: System, start: Array, pull: Array = 0.0) -> tuple[Array, Array]:
    """Minimises the objective less pull·step for each row, and says whether all were reached.

    Far away the curvature changes fast, and BFGS needs half the passes over the data that Newton's
    method does. But only a Newton step shows how far the minimum is, so the last steps are those.
    Each copy backtracks by itself, so that none waits for another.
    """
    scale, center = system.scale, system.model.center[None]

    def prior_gradient(steps: Array) -> Array:
        return system.prior_curvature((steps - center) / scale) - pull

    def evaluate(steps: Array) -> tuple[Array, Array]:
        values, gradients = system.model.evaluate(steps)
        return system.weight * values, system.weight * scale * gradients + prior_gradient(steps)

    def advance(old: _Search) -> _Search:
        g = xp.where(old.arrived[:, None], 0, old.gradients)
        size, length = norm(g, -1), norm((old.steps - center) / scale, -1)
        tight = xp.minimum(RELATIVE_ERROR * length, MOST_ERROR / 2)
        tight = xp.maximum(tight, RELATIVE_ERROR**2 * xp.minimum(size, 1))
        goal = xp.where(old.is_near, tight, xp.maximum(tight, _LOOSE * size))
        move = when(~old.uses_newton, lambda: _bfgs_move(system, old, g), g)
        bfgs = move, xp.full_like(goal, np.inf), np.True_
        move, residual, solved = when(
            old.uses_newton, lambda: system.solve(old.steps, -g, goal), bfgs
        )
        # The squared distance to the minimum is at most Newton's decrement + residual².
        decrement = -_dot(g, move)
        is_close = decrement <= MOST_ERROR**2
        is_last = is_close & (residual <= 2 * tight)

        move = xp.where(is_last, 1, old.share)[:, None] * move
        steps = old.steps + scale * move
        values, gradients = evaluate(steps)
        # Where the values drown in rounding, the gradients tell whether the move descends.
        rise = values - old.values + _dot(prior_gradient((old.steps + steps) / 2), move)
        rounding = 100 * np.finfo(move.dtype).eps * abs(old.values)
        slope, is_near = _dot(gradients, move), old.uses_newton & (decrement < 1)
        descends = ((rise <= rounding) & (slope <= -0.9 * _dot(g, move))) | (is_near & (slope < 0))
        descends |= is_last & (rise < 1 + rounding)  # Even so short a move may run into a wall.
        taken = descends & xp.isfinite(values) & xp.isfinite(gradients).all(-1)
        return _Search(
            steps=xp.where(taken[:, None], steps, old.steps),
            values=xp.where(taken, values, old.values),
            gradients=xp.where(taken[:, None], gradients, old.gradients),
            move=xp.where(taken[:, None], move, old.move),
            change=xp.where(taken[:, None], gradients - old.gradients, old.change),
            share=xp.where(taken, xp.minimum(2 * old.share, 1), old.share / 2),
            is_near=is_near,
            arrived=old.arrived | is_last,
            uses_newton=old.uses_newton | is_close.all() | (old.number >= _MOST_BFGS_STEPS),
            solved=solved,
            number=old.number + 1,
        )

    def unfinished(search: _Search) -> Array:
        return ~search.arrived.all() & search.solved & (search.number < _MOST_STEPS)

    values, gradients = evaluate(start)
    zeros, none = xp.zeros_like(gradients), xp.zeros_like(values, bool)
    first = _Search(start, values, gradients, zeros, zeros, xp.ones_like(values), none, none)
    last = while_loop(unfinished, advance, first)
    return last.steps, last.arrived.all() & last.solved


def _bfgs_move(system: System, search: _Search, gradients: Array) -> Array:
    """Memoryless BFGS: the preconditioner, rescaled and updated to agree with the last move."""
    move, change = search.move, search.change
    curvature = _dot(move, change)
    inverse = xp.where(curvature > 0, 1 / curvature, 0)
    along = inverse * _dot(move, gradients)
    v = system.precondition(gradients - along[:, None] * change)
    v = v / positive(inverse * _dot(change, system.precondition(change)))[:, None]
    return -v - (along - inverse * _dot(change, v))[:, None] * move


def _dot(a: Array, b: Array) -> Array:
    return xp.einsum("ij,ij->i", a, b)
