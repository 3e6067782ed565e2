"""A minimiser for a function of log scales, each of whose values costs a whole fit.

Newton's method would need fourth derivatives of the model, and a line search could not hand one
fit's result on to the next. Far from the minimum the derivatives span many decades, and a step
that trusts their sizes strands a scale on the plateau at 0. So the search first follows their
signs alone, until each has changed twice, and only then turns to BFGS. A scale that starts on that
plateau has no derivative to follow, and is tried further and further to each side until it has one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxobj._solver.backend import ZERO, Array, namespace, select, while_loop, xp
from jaxobj._solver.problem import Point
from jaxobj._solver.quadratic import Dense

_OFFSETS = (0, 1, -1, 2, -2, 4, -4, 8, -8, 16, -16, 32, -32, 0)  # from the start, and back
_FAINT = 0.01  # A derivative of this share of the tolerance still has a sign worth following.
_LAST_STRIDE = 0.3  # Strides start at 1, so this is after two changes of sign.
_POWELL = 0.2  # The curvature falls to this share of itself at most in a step, and stays positive.


class _Search(NamedTuple):
    point: Point
    fit: Any  # at that point
    strides: Array  # each coordinate's step by sign; it halves when the sign changes
    quadratic: Dense
    radius: Array  # the cap on a BFGS step, which keeps each refit near its start
    on_plateau: Array  # the coordinates that have not shown a derivative yet
    steps: Array


def descend(
    function: Callable[[Array, Any], tuple[Point, Any]],
    start: Array,
    fit: Any,
    eps: float,
    most: Array,
) -> tuple[Point, Any, Array]:
    """Minimises `function(x, last fit) -> (point, fit)`, and says whether the gradient vanished."""

    def is_steep(point: Point, share: float = 1.0) -> Array:
        return abs(point.gradient) > share * xp.sqrt(eps * xp.maximum(abs(point.value), 1))

    def follows_signs(search: _Search) -> Array:
        return ((search.strides > _LAST_STRIDE) & is_steep(search.point, _FAINT)).any()

    def leaves_plateau(search: _Search) -> Array:
        return search.on_plateau.any() & (search.steps < len(_OFFSETS))

    def unfinished(search: _Search) -> Array:
        can_descend = is_steep(search.point).any() & (search.radius > eps**0.5)
        undecided = follows_signs(search) | can_descend | leaves_plateau(search)
        return (search.steps == 0) | (search.point.finite & undecided & (search.steps <= most))

    def attempt(search: _Search) -> _Search:
        point, quadratic, by_sign = search.point, search.quadratic, follows_signs(search)
        step = -quadratic.solve(point.gradient, eps * quadratic.diagonal, xp.ones_like(start, bool))
        step = step * xp.minimum(1, search.radius / abs(step).max())
        signs = xp.where(is_steep(point, _FAINT), xp.sign(point.gradient), 0)
        step = xp.where(by_sign, -search.strides * signs, step)
        by_offset = leaves_plateau(search)
        offsets = namespace(search.steps).array(_OFFSETS, start.dtype)
        offset = offsets[xp.minimum(search.steps, len(_OFFSETS) - 1)]
        x = xp.where(
            by_offset, xp.where(search.on_plateau, start + offset, point.x), point.x + step
        )
        trial, fit = function(x, search.fit)

        # Gradients judge the step. Values drown in roundoff, and jump when a fit changes its mode.
        fell = (point.gradient + trial.gradient) @ step < 0
        is_good = (search.steps == 0) | (trial.finite & (by_offset | by_sign | fell))
        change, length = trial.gradient - point.gradient, abs(step).max()
        secants, same_sign = abs(change / step), is_good & (trial.gradient * signs >= 0)
        known = xp.isfinite(secants) & (secants > 0)
        after_signs = search._replace(
            strides=xp.where(same_sign, search.strides, search.strides / 2),
            quadratic=Dense(xp.diag(xp.where(known, secants, quadratic.diagonal))),
        )
        after_bfgs = search._replace(
            strides=xp.zeros_like(start),
            quadratic=_damped_update(quadratic, step, change),
            radius=xp.where(is_good, xp.clip(2 * length, search.radius, 1), length / 3),
        )
        on_plateau = search.on_plateau & ~(trial.finite & is_steep(trial))
        after = select(by_sign, after_signs, after_bfgs)
        after = select(by_offset, search._replace(on_plateau=on_plateau), after)
        point, fit = select(is_good, (trial, fit), (point, search.fit))
        return after._replace(point=point, fit=fit, steps=search.steps + 1)

    # The first step is to the start, so that a trace holds the function only once.
    ones = xp.ones_like(start)
    blank, identity = Point(start, 0 * ones[0], 0 * ones), Dense(xp.diag(ones))
    first = _Search(blank, fit, ones, identity, ones[0] / 2, ones > 0, ZERO)
    last = while_loop(unfinished, attempt, first)
    is_settled = last.point.finite & ~is_steep(last.point).any() & ~leaves_plateau(last)
    return last.point, last.fit, is_settled


def _damped_update(quadratic: Dense, step: Array, change: Array) -> Dense:
    """BFGS with Powell's damping."""
    expected = quadratic.product(step)
    ratio = (change @ step) / (expected @ step)
    trust = xp.where(ratio < _POWELL, (1 - _POWELL) / (1 - ratio), 1)
    return quadratic.updated(step, trust * change + (1 - trust) * expected)
