"""Whether a point is a minimum, by measures that are free of units."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.products import Curvature, any_in_batch
from jaxobj._curvature.quadratic import Dense, Quadratic, conjugate_gradients, positive
from jaxobj.fit._solver.newton import is_negligible, least_damping, newton_point


class Status(enum.IntEnum):
    """The values of a solution's `status`."""

    CONVERGED = 0
    """A minimum, to within `tol`."""
    OUT_OF_STEPS = 1
    """`max_steps` was reached."""
    STALLED = 2
    """No step makes progress."""
    NOT_FINITE = 3
    """The objective, its gradient or its curvature is NaN or infinite."""
    SADDLE = 4
    """A saddle or a maximum."""
    FLAT = 5
    """A plateau, as when the minimiser is at infinity."""
    ILL_CONDITIONED = 6
    """The gradient vanishes, but rounding hides where the minimiser is."""


MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.OUT_OF_STEPS: (
        "Out of steps. Raise max_steps or start closer. If the value keeps falling, the objective "
        "may be unbounded below: check its sign, or add a prior. If it has kinks (ReLU, Laplace "
        "noise), no number of steps will do: use fit.train."
    ),
    Status.STALLED: (
        "Stalled: no step makes progress, but the point is not stationary. The objective may be "
        "unbounded below, not smooth (ReLU, Laplace noise) or noisier than its dtype. Add a prior, "
        "use float64 or loosen tol; with an optax optimiser, change the learning rate."
    ),
    Status.NOT_FINITE: (
        "The objective or its derivatives are not finite. Check the data for NaN and for targets "
        "outside the support; sample_weight can remove a target, but a row's inputs must be "
        "finite. Start from valid parameters. With an optax optimiser, lower the learning rate."
    ),
    Status.SADDLE: (
        "Stopped at a saddle or a maximum, not a minimum. Start from another point, such as "
        "small random values in place of zeros."
    ),
    Status.FLAT: (
        "Stopped on a plateau: the objective is flat from here outwards, so the minimiser may be "
        "at infinity, as it is for separable data. Add a prior, or start from another point."
    ),
    Status.ILL_CONDITIONED: (
        "Too ill-conditioned for this precision: the gradient vanishes, but rounding hides where "
        "the minimiser is, if there is one. Centre and decorrelate the features, add a prior, or "
        "use float64."
    ),
}


class ConvergenceWarning(RuntimeWarning):
    """An eager call ended without converging."""


class Assessment(NamedTuple):
    """What the curvature says about a point. The last four matter only if it is stationary."""

    residual: Array
    stationary: Array  # The residual is within tol.
    step: Array  # the undamped Newton step
    decrement: Array  # twice the fall in value that it promises
    exact: Array  # That step is negligible.
    located: Array  # That step is short, or it follows nothing but rounding.


def assess(problem: Problem, point: Point, model: Quadratic, tol: Array) -> Assessment:
    """Measures the distance from stationarity.

    The residual compares each slope with what rounding can make of it: a relative change in the
    position gives |H|·|x|, and one in the terms of the value gives √|f·Hᵢᵢ|.
    """
    slope, diagonal = problem.subgradient(point), model.diagonal
    noise = jnp.sqrt(jnp.abs(problem.total(point)) + problem.negligible) * jnp.sqrt(diagonal)
    if problem.kink is not None:
        noise += problem.kink.rate
    yardstick = model.reach(point.x) + noise
    residual = jnp.where(slope == 0, 0, jnp.abs(slope) / yardstick).max()

    # A small residual bounds the error only by the condition number; a Newton step shows it.
    def solve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = state[1] * positive(diagonal)
        return newton_point(problem, point, model, shift, 1e-2) - point.x, 8 * state[1]

    def unsolved(state: tuple[Array, Array]) -> Array:
        return (residual <= tol) & ~jnp.isfinite(state[0]).all() & (state[1] < 1)

    first = jnp.full_like(slope, jnp.nan), jnp.asarray(least_damping(problem), slope.dtype)
    step = lax.while_loop(unsolved, solve, first)[0]
    decrement = -(slope * step).sum()
    # If the least damping set the step's length, the minimiser may be any distance further.
    held = least_damping(problem) * (diagonal * step * step).sum() > 0.9 * decrement
    short = (diagonal * jnp.abs(step) <= jnp.maximum(tol, problem.eps**0.45) * yardstick).all()
    # Along a duplicated column the step is long, but only rounding gives it a slope.
    aimless = decrement <= 4 * problem.eps * (jnp.abs(step) * noise).sum()
    return Assessment(
        residual,
        residual <= tol,
        step,
        decrement,
        is_negligible(problem, step, point.x, model, tol),
        (short & ~held) | aimless,
    )


def conclude(
    curvature: Curvature,
    point: Point,
    model: Quadratic,
    found: Assessment,
    status: Array,
    tol: Array,
) -> Array:
    """Looks around the last point for what stationarity alone cannot rule out."""
    problem = curvature.problem
    stationary = (status == Status.CONVERGED) | (status == Status.ILL_CONDITIONED)
    flat, falls = _probe(problem, point, model, found)
    saddle = curves_down(problem, point, model, stationary, tol)
    saddle |= falls & (status == Status.CONVERGED)
    unresolved = status != Status.NOT_FINITE
    status = jnp.where(flat & (stationary | (status == Status.STALLED)), Status.FLAT, status)
    if isinstance(model, Dense):
        hidden = _hides_curvature(curvature, point, model)
        status = jnp.where(unresolved & hidden, Status.ILL_CONDITIONED, status)
    return jnp.where(saddle & stationary, Status.SADDLE, status)


def _hides_curvature(curvature: Curvature, point: Point, model: Dense) -> Array:
    """Whether the objective curves along a direction in which the rounded matrix is singular.

    A duplicated column leaves such a direction truly flat. A nearly duplicated one does not, and
    no step can find the minimum along it. Products with the Jacobian, which round far less than
    the matrix, tell the two apart; the values along the direction must then bear them out.
    """
    problem, diagonal = curvature.problem, positive(model.diagonal)
    floor, free = least_damping(problem), problem.off_kinks(point.x) & (model.diagonal > 0)
    inverse = model.inverse(8 * floor * diagonal, free)

    def unit(v: Array) -> Array:
        return v / jnp.linalg.norm(v * jnp.sqrt(diagonal))

    start = jax.random.normal(jax.random.key(0), diagonal.shape, diagonal.dtype)
    weakest = lax.fori_loop(
        0, 3, lambda _, v: unit(inverse(diagonal * v)), start / jnp.sqrt(diagonal)
    )

    def confirm() -> Array:
        product = curvature.product(point.x)

        def purify(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            image = product(state[0])
            return unit(state[0] - inverse(image)), (state[0] * image).sum()

        v, bend = lax.fori_loop(0, 10, purify, (weakest, jnp.zeros_like(point.value)))
        rise = 100 * problem.resolution(point, model.diagonal)
        step = jnp.sqrt(2 * rise / bend) * v
        found = lax.map(problem.smooth, jnp.stack([point.x + step, point.x - step])).mean()
        borne_out = jnp.abs(found - point.value - rise) < 0.5 * rise
        return (bend > problem.eps**1.5) & (bend < 0.1 * floor) & borne_out

    singular = (weakest * model.product(weakest)).sum() < 4 * floor
    return lax.cond(any_in_batch(singular), confirm, lambda: jnp.array(False))


def curves_down(
    problem: Problem, point: Point, model: Quadratic, wanted: Array, tol: Array
) -> Array:
    """Whether conjugate gradients, from a random vector, meet negative curvature.

    They use the true Hessian, because the Fisher matrix is never indefinite. With that matrix as
    the preconditioner, a GLM takes one iteration.
    """
    hessian, diagonal = Curvature(problem, fisher=False).product(point.x), positive(model.diagonal)
    shift = jnp.maximum(problem.eps**0.5, jnp.minimum(tol, 0.01)) * diagonal
    start = jax.random.normal(jax.random.key(0), shift.shape, shift.dtype) * jnp.sqrt(diagonal)
    precondition = model.inverse(shift, problem.off_kinks(point.x))
    _, upward = conjugate_gradients(
        lambda v: hessian(v) + shift * v,
        precondition,
        jnp.where(wanted, start, 0),
        problem.eps**0.4,
        100,
    )
    return ~upward


def _probe(
    problem: Problem, point: Point, model: Quadratic, found: Assessment
) -> tuple[Array, Array]:
    """Whether the point is on a plateau, and whether it is an inflection.

    Take the part of x that the curvature cannot hold in place. If the value rises when that part
    is removed but not when it is doubled, the minimiser lies at infinity. Along a duplicated
    column it rises neither way. At an inflection the value falls further along the Newton step,
    where the curvature says that it must rise.
    """
    x, free = point.x, problem.off_kinks(point.x)
    resolution = problem.resolution(point, model.diagonal)
    hold = 10 * resolution / jnp.square(x) + 100 * least_damping(problem) * model.diagonal
    movable = free & jnp.isfinite(hold)
    hold = jnp.where(movable, hold, 1)
    loose = lax.fori_loop(0, 2, lambda _, v: model.solve(hold * v, hold, movable, 1e-3), x)
    stretch = jnp.sqrt(1e4 * resolution / found.decrement)
    beyond = jnp.where((stretch > 10) & (stretch < jnp.inf), stretch * found.step, 0)
    trials = jnp.stack([x + loose, x - 0.99 * loose, x + beyond])
    values = lax.map(lambda y: problem.smooth(y) + problem.kink_change(x, y), trials)
    outward, inward, onward = values - point.value
    # Far down an unbounded valley, the terms that cancel along its floor round to any outward rise.
    terms, loose_terms = ((model.diagonal * v * v).sum() for v in (x, loose))
    rounded = (loose_terms > 0.5 * terms) & (outward < 16 * problem.eps * terms)
    rounded &= inward < -2 * point.value
    plateau = inward > 30 * jnp.maximum(jnp.where(rounded, 0, outward), resolution)
    blind = free.any() & ~(free & (model.diagonal > 0)).any()
    return plateau | blind, onward < -10 * resolution
