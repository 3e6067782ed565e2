"""Tries the objective's values around a point, for what its derivatives cannot show."""

from typing import NamedTuple

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import ZERO, Array, map_rows, repeat, select, when, while_loop, xp
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Quadratic
from jaxobj._solver.stationarity import (
    ACCURACY,
    GRADIENT_ROUNDOFF,
    SIGNIFICANT,
    Assessment,
    value_roundoff,
)

_VISIBLE = 100  # A rise of this many times the roundoff has two digits, which show how it grows.
_PLATEAU = 30  # On a plateau the value rises this many times more inwards than outwards.
_PARABOLA = 16  # A parabola rises this many times more at 4 times the length.


class Profile(NamedTuple):
    """The shape of the objective along a line."""

    is_flat: Array  # as along a duplicated column
    is_quadratic: Array  # as along a nearly duplicated one, which has a minimum somewhere
    is_one_sided: Array  # It rises on one side only.
    is_bowl: Array  # It is quadratic further out too, which the edge of a plateau is not.
    is_wall: Array  # It rises faster than a parabola, as on a straight line out of a curved valley.


class _Trial(NamedTuple):
    """The shortest length so far at which the objective is seen to rise."""

    length: Array
    rise: Array
    growth: Array  # of the rise, from here to the length before
    outer_growth: Array  # from that length to the one before it
    is_one_sided: Array
    is_visible: Array
    number: Array


class Probes:
    """Each method answers one question about the objective near `point`."""

    def __init__(self, problem: Problem, point: Point, quadratic: Quadratic) -> None:
        self.problem, self.point, self.quadratic = problem, point, quadratic
        self.roundoff = value_roundoff(problem, point, quadratic.diagonal)

    def falls_beyond(self, found: Assessment, wanted: Array) -> Array:
        """Whether the value falls far along the Newton step, as it does past an inflection.

        It is tried where the curvature predicts a rise that is clearly visible.
        """
        stretch = _VISIBLE * xp.sqrt(self.roundoff / found.decrement)
        is_far = wanted & (stretch > SIGNIFICANT) & (stretch < np.inf)
        least = -SIGNIFICANT * self.roundoff
        return when(is_far, lambda: self._rise(stretch * found.step) < least, np.False_)

    def valley_runs_off(self, direction: Array, wanted: Array) -> Array:
        """Whether a valley that seems level is so in one direction only.

        A fit that has run off to infinity along a valley has a gradient below any roundoff. This
        follows the curve that keeps a product of powers constant, as most such valleys do, for
        factors of e, e², e⁴ and so on, up to 14 decades.
        """
        x = self.point.x
        rates = xp.where(abs(direction) > 0, direction / xp.where(x == 0, np.inf, x), 0)
        rates = xp.stack([-rates, rates]) / abs(rates).max()

        def is_uneven(index: Array, found: Array) -> Array:
            rises = map_rows(self._rise, x[None] * xp.expm1(rates * 2 ** index.astype(x.dtype)))
            low, visible = rises.min(), _VISIBLE * self.roundoff
            return found | ((low < self.roundoff) & (rises.max() > visible)) | (low < -visible)

        return repeat(wanted * np.int32(6), is_uneven, np.False_)

    def plateau(self, unsettled: Array, is_stationary: Array, is_redundant: Array) -> Array:
        """Each coordinate's share in a plateau that runs to infinity; all 0 if there is none.

        Take the part of x along which the curvature is negligible, or the `unsettled` coordinates.
        On a plateau the value rises when that part is removed, but not when it is doubled. Along
        a duplicated column it rises neither way, and if the only weak direction `is_redundant`
        like that, only single coordinates can be loose.
        """
        problem, x, diagonal = self.problem, self.point.x, self.quadratic.diagonal
        hold = SIGNIFICANT * self.roundoff / (x * x) + 100 * problem.least_damping * diagonal
        movable = problem.free(x) & xp.isfinite(hold)
        hold = xp.where(movable, hold, 1)
        any_faint = (movable & (diagonal < _PLATEAU * hold)).any()
        loose = xp.where(is_redundant & ~any_faint, 0, x)
        loose = repeat(
            2, lambda _, v: self.quadratic.solve(hold * v, hold, movable, ACCURACY), loose
        )
        parts = xp.stack([loose, xp.where(unsettled, x, 0)])
        # Not all is removed, since at 0 a model may be undefined.
        outward, inward = map_rows(self._rise, xp.concatenate([parts, -0.99 * parts])).reshape(2, 2)

        # Where the gradient is 0, a fall on the way in shows a plateau as well as a rise does.
        inward, outward = select(is_stationary, (abs(inward), outward), (inward, abs(outward)))
        found = inward > _PLATEAU * xp.maximum(outward, self.roundoff)
        shares = xp.where(found[0], abs(loose / x), unsettled & found[1])
        return xp.where(movable | (unsettled & found[1] & ~found[0]), shares, 0)

    def has_influence_elsewhere(self, dead: Array) -> Array:
        """Whether coordinates with no influence here have some at 1e-6 to 1e6 times their size.

        A rate so large that its exponential underflows does. The weight of an empty column does
        not, and any value of it is a minimiser.
        """
        x = self.point.x

        def differs(index: Array, found: Array) -> Array:
            draw = pseudo_random(x, index)
            other = xp.sign(draw) * 10 ** (12 * abs(draw) - 6) * xp.where(x == 0, 1, x)
            rise = self._rise(xp.where(dead, other - x, 0))
            return found | ~(abs(rise) <= SIGNIFICANT * self.roundoff)

        return repeat(dead.any() * np.int32(12), differs, np.False_)

    def profile(self, direction: Array, wanted: Array) -> Profile:
        """The smooth part along a direction of unit length, at lengths that fall by 4 each time.

        From one to the next, a kink's rise falls 4 times, a parabola's 16, and that of a curved
        valley's wall 256.
        """
        problem, (x, value, _) = self.problem, self.point
        # A long step has roundoff in proportion to its length, and so has the value at its end.
        fixed, per_length = _VISIBLE * self.roundoff, problem.eps * xp.sqrt(abs(value)) / 2
        # Roundoff leaves this much curvature along an exactly duplicated column.
        least = max(1e-24, GRADIENT_ROUNDOFF * problem.eps**2)

        def shorten(old: _Trial) -> _Trial:
            length = old.length / 4
            ends = x[None] + xp.stack([length * direction, -length * direction])
            rises, visible = map_rows(self._smooth, ends) - value, fixed + per_length * length
            is_visible = ~(abs(rises.mean()) < visible)
            one_sided = xp.where(xp.isnan(rises), np.inf, rises).min() < visible / SIGNIFICANT
            growths = old.rise / rises.mean(), old.growth
            new = _Trial(length, rises.mean(), *growths, one_sided, is_visible, old.number + 1)
            return select(is_visible, new, old._replace(is_visible=is_visible))

        # The second length is where the least curvature that is not roundoff becomes visible.
        length = 16 * (xp.sqrt(fixed) * (2 / least) ** 0.5 + 2 * per_length / least)
        unknown = xp.full_like(value, np.nan)
        first = _Trial(length, unknown, unknown, unknown, np.False_, wanted, ZERO)
        last = while_loop(lambda trial: trial.is_visible & (trial.number < 60), shorten, first)
        inner, outer = (
            (x > _PARABOLA / 2) & (x < 2 * _PARABOLA) for x in (last.growth, last.outer_growth)
        )
        is_flat = last.number <= 1
        is_one_sided = last.is_one_sided & ~is_flat & ~inner
        return Profile(is_flat, inner, is_one_sided, inner & outer, last.growth >= 2 * _PARABOLA)

    def _smooth(self, x: Array) -> Array:
        return self.problem.point(x).value

    def _rise(self, step: Array) -> Array:
        x = self.point.x
        other = self.problem.inside(x + step)
        return self._smooth(other) - self.point.value + self.problem.l1_change(x, other)
