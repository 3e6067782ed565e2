"""How far a point is from stationary, by measures that are free of units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.krylov import positive
from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.quadratic import Dense, Quadratic
from jaxobj.fit._solver import thresholds as limits


class Assessment(NamedTuple):
    """What the curvature says about a point. The last four matter only if it is stationary."""

    yardstick: Array  # what a relative error of 1 could make of each slope
    residual: Array
    stationary: Array  # The residual is within tol.
    step: Array  # the undamped Newton step
    decrement: Array  # twice the fall in value that it promises
    exact: Array  # That step is negligible.
    located: Array  # That step is short, or it follows nothing but rounding.


def assess(problem: Problem, point: Point, quadratic: Quadratic, tol: Array) -> Assessment:
    """Measures the distance from stationarity.

    The residual compares each slope with what rounding can make of it: a relative change in the
    position gives |H|·|x|, and one in the terms of the value gives √|f·Hᵢᵢ|.
    """
    slope, diagonal, floor = problem.subgradient(point), quadratic.diagonal, least_damping(problem)
    noise = jnp.sqrt(jnp.abs(problem.total(point)) + problem.negligible) * jnp.sqrt(diagonal)
    if problem.region is not None:
        noise += problem.region.rate
    yardstick = quadratic.reach(point.x) + noise
    residual = jnp.where(slope == 0, 0, jnp.abs(slope) / yardstick).max()

    # A small residual bounds the error only by the condition number; a Newton step shows it.
    def solve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = state[1] * positive(diagonal)
        digits = attainable(problem, limits.STEP_CHECK_ACCURACY, residual)
        target = newton_point(problem, point, quadratic, shift, digits)
        return target - point.x, limits.ROUNDINGS * state[1]

    def unsolved(state: tuple[Array, Array]) -> Array:
        return (residual <= tol) & ~jnp.isfinite(state[0]).all() & (state[1] < 1)

    first = jnp.full_like(slope, jnp.nan), jnp.asarray(floor, slope.dtype)
    step = lax.while_loop(unsolved, solve, first)[0]
    decrement = -(slope * step).sum()
    # If the least damping set the step's length, the minimiser may be any distance further.
    held = floor * (diagonal * step * step).sum() > limits.HELD * decrement
    share = jnp.maximum(
        tol, jnp.maximum(tol, limits.default_tol(problem.eps)) ** limits.SHORT_POWER
    )
    short = diagonal * jnp.abs(step) <= share * yardstick
    short &= jnp.abs(step) <= limits.LOCATED * allowed_error(problem, point, diagonal, tol)
    # Along a duplicated column the step is long, but only rounding gives it a slope.
    aimless = decrement <= limits.NOISE * problem.eps * (jnp.abs(step) * noise).sum()
    exact = is_negligible(problem, step, point.x, quadratic, tol)
    if not isinstance(quadratic, Dense):  # Polishing by products is costly, and can gain no more.
        exact |= residual <= limits.NOISE * problem.eps
    located = (short.all() & ~held) | aimless
    return Assessment(yardstick, residual, residual <= tol, step, decrement, exact, located)


def attainable(problem: Problem, accuracy: Array | float, residual: Array) -> Array:
    """The accuracy to ask of a step's system: none of a gradient's rounding can be solved for."""
    return jnp.maximum(accuracy, jnp.minimum(problem.eps / residual, limits.ROUGHEST_SOLVE))


def accuracy(tol: Array) -> Array:
    """The relative error that a converged parameter may have. A loose `tol` loosens it."""
    return jnp.maximum(limits.ACCURACY, limits.CLEAR * tol)


def allowed_error(problem: Problem, point: Point, diagonal: Array, tol: Array) -> Array:
    """How far each coordinate may be from the minimiser's.

    One near 0 is held to the size of the objective's largest term, and to the largest coordinate.
    """
    x, unit = jnp.abs(point.x), lax.rsqrt(positive(diagonal))
    share = jnp.maximum(limits.NEAR_ZERO * problem.eps**0.5, tol)
    largest = (x * jnp.sqrt(diagonal)).max()
    nothing = share * jnp.sqrt(jnp.abs(problem.total(point))) + problem.negligible**0.5
    floor = (share * largest + nothing) * unit
    floor = jnp.where(largest <= nothing, floor, jnp.minimum(floor, accuracy(tol) * x.max()))
    return jnp.maximum(accuracy(tol) * x, floor)


def newton_point(
    problem: Problem,
    point: Point,
    quadratic: Quadratic,
    shift: Array,
    accuracy: Array | float,
    entry: float = 0.0,
) -> Array:
    """The minimiser of the damped quadratic, with no coordinate crossing a kink or a bound.

    A pinned coordinate is freed if it is pulled at least `entry` times as hard as the most pulled.
    One that would cross is pinned there, and the others are solved for again.
    """
    x, region, slope = point.x, problem.region, problem.subgradient(point)
    free = problem.free(x)
    if region is None:
        return x - quadratic.solve(slope, shift, free, accuracy)
    pull = jnp.where(free, 0, jnp.abs(slope) * lax.rsqrt(positive(quadratic.diagonal)))
    free |= (pull > 0) & (pull >= entry * pull.max())
    low, high = region.interval(region.side(x, point.gradient))

    def solve(state: tuple) -> tuple:
        target, free, _, rounds = state
        pinned = jnp.where(free, 0, target - x)
        moved = x - quadratic.solve(slope + quadratic.product(pinned), shift, free, accuracy)
        crossed = free & ((moved < low) | (moved > high))
        target = jnp.where(free, jnp.clip(moved, low, high), target)
        return target, free & ~crossed, crossed.any(), rounds + 1

    state = x, free, jnp.array(True), jnp.array(0)
    return lax.while_loop(lambda s: s[2] & (s[3] < limits.PINNING_ROUNDS), solve, state)[0]


def is_negligible(
    problem: Problem, step: Array, x: Array, quadratic: Quadratic, tol: Array
) -> Array:
    """Whether each coordinate moves by less than `tol` of itself, or than the others' rounding."""
    small = jnp.abs(step) <= tol * jnp.abs(x)
    if isinstance(quadratic, Dense):
        small |= quadratic.diagonal * jnp.abs(step) < problem.eps * quadratic.reach(x)
    return small.all()


def least_damping(problem: Problem) -> float:
    """The damping, relative to the diagonal, that every solve has."""
    return limits.least_damping(problem.eps, problem.start.size)


def resolution(problem: Problem, point: Point, diagonal: Array) -> Array:
    """The least change in the value that is not rounding, of the value or of the model."""
    size, position = jnp.abs(problem.total(point)), jnp.linalg.norm(jnp.sqrt(diagonal) * point.x)
    terms = size + (jnp.sqrt(size) + problem.eps * position) * position
    return limits.ROUNDINGS * problem.eps * terms + problem.negligible


def change(problem: Problem, old: Point, new: Point, diagonal: Array) -> Array:
    """The objective's change. Near a minimum values drown in rounding, and slopes tell more."""
    step, scale = new.x - old.x, jnp.sqrt(diagonal)
    by_values, by_slopes = new.value - old.value, 0.5 * ((old.gradient + new.gradient) * step).sum()
    short = jnp.linalg.norm(scale * step) < problem.eps**0.5 * jnp.linalg.norm(scale * old.x)
    agree = jnp.abs(by_values - by_slopes) <= limits.NOISE * resolution(problem, old, diagonal)
    smooth = jnp.where(jnp.isfinite(by_values) & (short | agree), by_slopes, by_values)
    return smooth + problem.kink_change(old.x, new.x)
