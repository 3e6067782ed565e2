"""What the objective's values show around a point where its derivatives show nothing."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._curvature.krylov import scatter
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.quadratic import Quadratic
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.loop import Stop
from jaxobj.fit._solver.stationarity import least_damping, resolution


class Profile(NamedTuple):
    """The shape of the objective along a line."""

    flat: Array  # as along a duplicated column
    quadratic: Array  # as along a nearly duplicated one, which has a minimum somewhere
    lopsided: Array  # It rises on one side only.
    bowl: Array  # It is quadratic further out too, as the wall at the edge of a plateau is not.


class _Rung(NamedTuple):
    """The shortest length so far at which the objective is seen to rise."""

    length: Array
    rise: Array
    growth: Array  # from here to the rung before
    outer_growth: Array  # from that rung to the one before it
    lopsided: Array
    seen: Array
    number: Array


class Surroundings:
    """Tries the objective at points around the one at which the loop stopped."""

    def __init__(self, problem: Problem, stop: Stop, quadratic: Quadratic) -> None:
        self.problem, self.quadratic = problem, quadratic
        self.point, self.found = stop.point, stop.found
        self.resolution = resolution(problem, stop.point, quadratic.diagonal)

    def falls_beyond(self) -> Array:
        """Whether the value falls far along the Newton step, as past an inflection."""
        stretch = jnp.sqrt(limits.BEYOND * self.resolution / self.found.decrement)
        far = (stretch > limits.CLEAR) & (stretch < jnp.inf)
        step = jnp.where(far, stretch * self.found.step, 0)
        return self._rise(step) < -limits.CLEAR * self.resolution

    def runs_off(self, direction: Array, wanted: Array) -> Array:
        """Whether a valley that seems level is so in one direction only.

        A fit that has run off to infinity along a valley leaves its slope below any rounding. This
        follows the curve that keeps a product of powers constant, as most such valleys do.
        """
        x = self.point.x
        rates = jnp.where(jnp.abs(direction) > 0, direction / jnp.where(x == 0, jnp.inf, x), 0)
        rates /= jnp.abs(rates).max()

        def uneven(index: Array, found: Array) -> Array:
            lengths = jnp.array([-1, 1], x.dtype) * 2 ** index.astype(x.dtype)
            rises = lax.map(lambda length: self._rise(x * jnp.expm1(length * rates)), lengths)
            low, visible = rises.min(), limits.VISIBLE * self.resolution
            return found | ((low < self.resolution) & (rises.max() > visible)) | (low < -visible)

        return lax.fori_loop(0, wanted * limits.VALLEY_TRIALS, uneven, jnp.array(False))

    def plateau(self, unsettled: Array, redundant: Array) -> tuple[Array, Array]:
        """Whether the minimiser lies at infinity, and each coordinate's share in that.

        Take the part of x that the curvature cannot hold in place, or the `unsettled` coordinates.
        On a plateau the value rises when that part is removed, but not when it is doubled. Along
        a duplicated column it rises neither way, and with no other weak direction than such a
        `redundant` one only single coordinates can be loose.
        """
        problem, x, diagonal = self.problem, self.point.x, self.quadratic.diagonal
        hold = limits.CLEAR * self.resolution / jnp.square(x)
        hold += limits.LOOSE_DAMPING * least_damping(problem) * diagonal
        movable = problem.free(x) & jnp.isfinite(hold)
        hold = jnp.where(movable, hold, 1)
        faint = (movable & (diagonal < limits.PLATEAU * hold)).any()
        loose = lax.fori_loop(
            0,
            2,
            lambda _, v: self.quadratic.solve(hold * v, hold, movable, limits.ACCURACY),
            jnp.where(redundant & ~faint, 0, x),
        )
        parts = jnp.stack([loose, jnp.where(unsettled, x, 0)])
        steps = jnp.concatenate([parts, -limits.INWARD * parts])
        outward, inward = lax.map(self._rise, steps).reshape(2, 2)
        # Far down an unbounded valley, the terms that cancel along its floor round to any rise.
        terms, own = (diagonal * x * x).sum(), (diagonal[None] * parts * parts).sum(1)
        rounded = (own > terms / 2) & (outward < 2 * limits.ROUNDINGS * problem.eps * terms)
        rounded &= inward < -2 * self.point.value
        # Where the slope is 0, a fall on the way in shows a plateau as well as a rise does.
        level = self.found.stationary
        inward, outward = (
            jnp.where(level, jnp.abs(inward), inward),
            jnp.where(level, outward, jnp.abs(outward)),
        )
        found = inward > limits.PLATEAU * jnp.maximum(
            jnp.where(rounded, 0, outward), self.resolution
        )
        return found.any(), jnp.where(movable, jnp.where(found[0], loose / x, unsettled), 0)

    def has_influence(self, dead: Array) -> Array:
        """Whether coordinates that have no influence here have some elsewhere.

        A rate so large that its exponential underflows does. The weight of an empty column does
        not, and any value of it is a minimiser.
        """
        x = self.point.x

        def differs(index: Array, found: Array) -> Array:
            draw = scatter(x, index)
            size = 10 ** (limits.DEAD_DECADES * (2 * jnp.abs(draw) - 1))
            other = jnp.sign(draw) * size * jnp.where(x == 0, 1, x)
            rise = self._rise(jnp.where(dead, other - x, 0))
            return found | ~(jnp.abs(rise) <= limits.CLEAR * self.resolution)

        return lax.fori_loop(0, dead.any() * limits.DEAD_TRIALS, differs, jnp.array(False))

    def profile(self, direction: Array, wanted: Array) -> Profile:
        """The smooth part along a direction of unit length, from far away inwards."""
        problem, (x, value, _) = self.problem, self.point
        # A long step is rounded in proportion to its length, and so is the value at its end.
        fixed, blur = limits.VISIBLE * self.resolution, problem.eps * jnp.sqrt(jnp.abs(value)) / 2
        least = max(limits.FLAT_CURVATURE, limits.NOISE * problem.eps**2)

        def descend(old: _Rung) -> _Rung:
            length = old.length / limits.RUNG
            ends = x[None] + jnp.stack([length * direction, -length * direction])
            rises, visible = lax.map(problem.smooth, ends) - value, fixed + blur * length
            seen = ~(jnp.abs(rises.mean()) < visible)
            lopsided = jnp.where(jnp.isnan(rises), jnp.inf, rises).min() < visible / limits.CLEAR
            growths = old.rise / rises.mean(), old.growth
            new = _Rung(length, rises.mean(), *growths, lopsided, seen, old.number + 1)
            return optax.tree.where(seen, new, old._replace(seen=seen))

        # The second rung is where the least curvature that is not rounding becomes visible.
        length = limits.RUNG**2 * (jnp.sqrt(fixed) * (2 / least) ** 0.5 + 2 * blur / least)
        unknown = jnp.full_like(value, jnp.nan)
        first = _Rung(length, unknown, unknown, unknown, jnp.array(False), wanted, jnp.int32(0))
        last = lax.while_loop(lambda rung: rung.seen & (rung.number < limits.RUNGS), descend, first)
        low, high = limits.QUADRATIC
        quadratic, further = ((x > low) & (x < high) for x in (last.growth, last.outer_growth))
        flat = last.number <= 1
        return Profile(flat, quadratic, last.lopsided & ~flat & ~quadratic, quadratic & further)

    def _rise(self, step: Array) -> Array:
        problem, x = self.problem, self.point.x
        other = problem.inside(x + step)
        return problem.smooth(other) - self.point.value + problem.kink_change(x, other)
