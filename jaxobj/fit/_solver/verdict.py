"""Whether the point at which the loop stopped is a minimiser, to three digits.

Most fits are settled by `certify`, at the cost of one linear system. The others go to `examine`.
Both use the true Hessian, since the Fisher matrix sees neither a saddle nor a kink.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.krylov import Solve, positive
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import Curvature
from jaxobj._curvature.quadratic import Dense, MatrixFree, Scaled
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.loop import Stop, first_that_holds
from jaxobj.fit._solver.stationarity import accuracy, allowed_error, least_damping
from jaxobj.fit._solver.status import Status
from jaxobj.fit._solver.surroundings import Surroundings


class Verdict(NamedTuple):
    status: Array
    blame: Array  # for each coordinate, its part in a failure


def certify(problem: Problem, stop: Stop, iterations: int | None, tol: Array) -> Array:
    """Whether the Hessian is so far from singular that the last point must be the minimiser.

    Solving H·z = v for a random v gives ‖z‖ ≥ |v's part along the weakest direction| / λ, which
    bounds the least eigenvalue λ, and with it the error that the slopes and their rounding allow.
    """
    if problem.eps > limits.TRUSTED_EPS:  # The bound is too coarse ever to pass.
        return jnp.array(False)
    system, wanted = _hessian(problem, stop, iterations), stop.status == Status.CONVERGED
    slopes = jnp.abs(problem.subgradient(stop.point))
    slopes += limits.SAFETY * problem.eps * stop.found.yardstick
    terms = jnp.abs(stop.point.x) * jnp.sqrt(system.quadratic.diagonal)
    allowed = accuracy(tol) * jnp.where(system.free, terms, jnp.inf).min()
    longest = allowed / jnp.linalg.norm(system.scale * slopes)
    solve = system.solver(least_damping(problem), limits.UNSEEN / problem.start.size**0.5, longest)
    found = solve(jnp.where(wanted, system.random(0), 0))
    inflection = Surroundings(problem, stop, system.quadratic).falls_beyond()
    return wanted & found.solved & (jnp.linalg.norm(found.solution) < longest) & ~inflection


def examine(problem: Problem, stop: Stop, iterations: int | None, tol: Array) -> Verdict:
    """Looks around the last point for what stationarity alone cannot rule out."""
    system, (point, _, found, _, status) = _hessian(problem, stop, iterations), stop
    quadratic, shift = system.quadratic, limits.SINGULAR * least_damping(problem)
    around, solve = Surroundings(problem, stop, quadratic), system.solver(shift, limits.UNSEEN)
    stationary = (status == Status.CONVERGED) | (status == Status.ILL_CONDITIONED)
    wanted = stationary if iterations else status != Status.NOT_FINITE
    weak, left, bend, pure, _ = _weakest(system, solve, problem.eps, wanted)
    singular, null = ~(left <= limits.UNSEEN), pure > 1
    profile = around.profile(system.scale * weak, wanted)

    allowed = allowed_error(problem, point, quadratic.diagonal, tol)
    excess = _error(problem, stop, system, solve, singular, stationary) / allowed
    excess *= 1 + shift / jnp.maximum(bend, shift)  # The shift shortens the weakest part so much.
    level = _is_level(problem, stop, system.scale * weak)
    sound = (excess <= 1).all() & (~singular | (profile.flat & level))
    if problem.eps < limits.TRUSTED_EPS:
        symmetric = bend < limits.CLEAR * limits.default_tol(problem.eps)
        sound |= symmetric & level & ~profile.quadratic

    dead = system.free & (quadratic.diagonal == 0)
    expected = (system.scale * weak * quadratic.product(system.scale * weak)).sum()
    kinked = singular & ~profile.flat & (expected + (dead * weak * weak).sum() > limits.KINKED)
    dead &= singular & (jnp.abs(weak) > problem.eps**0.5)
    numb = stationary & (around.has_influence(dead) | (dead.any() & (dead == system.free).all()))
    plateau, loose = around.plateau(jnp.abs(found.step) > allowed, stationary & null & profile.flat)
    curved, falls = stationary & singular & ~profile.flat, stationary & around.falls_beyond()
    endless = curved & (profile.lopsided | around.runs_off(system.scale * weak, curved & sound))
    sound &= ~falls
    # A valley that rounding hides also seems to fall for ever, but its shape shows a minimum.
    hidden = singular & profile.quadratic & ~kinked & (jnp.abs(bend) < shift)
    plateau &= ~(stationary & hidden & profile.bowl & ~sound)

    margin = jnp.maximum(problem.eps**0.5, jnp.minimum(tol, limits.DOWNWARD))
    down = system.curves_down(margin, problem.eps, stationary & singular & ~null)
    outcomes = {
        Status.NOT_FINITE: status == Status.NOT_FINITE,
        Status.SADDLE: ~plateau & ((down.bend < 0) | (falls & ~singular)),
        Status.FLAT: numb | endless | (plateau & (stationary | (status == Status.STALLED))),
        Status.STALLED: stationary & ~sound & kinked,
        Status.ILL_CONDITIONED: jnp.where(stationary, ~sound, hidden),
    }
    status = first_that_holds(outcomes, status)
    blame = jnp.select(
        [
            status == Status.NOT_FINITE,
            status == Status.SADDLE,
            (status == Status.FLAT) & numb,
            (status == Status.FLAT) & plateau,
            (status == Status.FLAT) | (status == Status.ILL_CONDITIONED),
        ],
        [
            ~(jnp.isfinite(point.gradient) & jnp.isfinite(quadratic.diagonal)),
            jnp.where(down.bend < 0, down.direction, found.step * jnp.sqrt(quadratic.diagonal)),
            dead,
            loose,
            jnp.where(singular, weak, excess),
        ],
        problem.subgradient(point) / found.yardstick,
    )
    return Verdict(status, jnp.abs(blame))


def _hessian(problem: Problem, stop: Stop, iterations: int | None) -> Scaled:
    """The Hessian on the free coordinates, and on those that only rounding may be pinning."""
    x, region = stop.point.x, problem.region
    hessian, free = Curvature(problem, fisher=False).product(x), problem.free(x)
    if region is not None:
        doubt = (limits.NOISE * problem.eps + stop.found.residual) * stop.found.yardstick
        free |= jnp.minimum(*region.rises(x, stop.point.gradient)) <= doubt
    if iterations is None:
        return Scaled(hessian, Dense(stop.stored), free, limits.ITERATIONS)
    quadratic = MatrixFree(stop.stored, hessian, iterations)
    return Scaled(hessian, quadratic, free, limits.VERDICT_EFFORT * iterations)


class _Filter(NamedTuple):
    direction: Array
    size: Array  # what is left of the random vector
    bend: Array
    pure: Array  # rounds in a row whose product was nothing but rounding
    rounds: Array


def _weakest(system: Scaled, solve: Solve, eps: float, wanted: Array) -> _Filter:
    """The weakest direction. Some of it is left if the Hessian is singular or negative there.

    Each round takes from a random vector all that the Hessian holds in place. However badly the
    systems are solved, the vector's part in any other direction stays.
    """

    def purify(old: _Filter) -> _Filter:
        image = system.product(old.direction)
        pure = jnp.linalg.norm(image) <= limits.NOISE * eps
        enough = pure & (old.pure > 0) & (eps < limits.TRUSTED_EPS)
        rest = old.direction - solve(jnp.where(enough, 0, image)).solution
        size = jnp.linalg.norm(rest)
        return _Filter(
            jnp.where(size > 0, rest / size, old.direction),
            old.size * size,
            (old.direction * image).sum(),
            jnp.where(pure, old.pure + 1, 0),
            old.rounds + 1,
        )

    def unfinished(state: _Filter) -> Array:
        return (
            (state.size > limits.UNSEEN) & (state.pure < 2) & (state.rounds < limits.FILTER_ROUNDS)
        )

    start, zero = jnp.where(wanted, system.random(0), 0), jnp.int32(0)
    size = jnp.linalg.norm(start)
    first = _Filter(start / positive(size), size, jnp.ones_like(size), zero, zero)
    return lax.while_loop(unfinished, purify, first)


def _error(
    problem: Problem, stop: Stop, system: Scaled, solve: Solve, singular: Array, wanted: Array
) -> Array:
    """Each coordinate's distance from the minimiser, but for its part along flat directions.

    Newton's steps from points a few ulps apart differ by what rounding does to the gradient. So
    they show the error that the last step, from one rounding of it, cannot.
    """
    x, region = stop.point.x, problem.region
    kinks = 0.0 if region is None else region.rate * region.side(x, stop.point.gradient)
    reach = limits.JITTER_ULPS * problem.eps * jnp.where(problem.free(x), x, 0)
    if problem.eps < limits.TRUSTED_EPS:
        wanted &= ~singular  # There the verdict rests on the profile alone.

    def step(seed: Array) -> Array:
        near = problem.inside(x + reach * system.random(seed))
        slope = problem.point(near).gradient + kinks

        def project(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            image = system.hessian(state[0])
            found = solve(system.scale * jnp.where(index == 0, slope - image, image))
            return system.scale * found.solution, state[1] & found.solved

        rounds = jnp.where(wanted, 1 + singular * limits.PROJECTIONS, 0)
        error, solved = lax.fori_loop(0, rounds, project, (near - x, wanted))
        return jnp.where(solved, jnp.abs(error), jnp.inf)

    return lax.map(step, jnp.arange(2, 2 + limits.JITTERS)).max(0)


def _is_level(problem: Problem, stop: Stop, direction: Array) -> Array:
    """Whether the L1 terms have no slope along a direction. Rounding cannot hide theirs."""
    if problem.region is None:
        return jnp.array(True)
    each = problem.region.rate * problem.region.side(stop.point.x, stop.point.gradient) * direction
    tolerance = limits.default_tol(problem.eps)
    largest = problem.region.rate.max() * jnp.abs(direction).max()
    return jnp.abs(each.sum()) <= tolerance * (jnp.abs(each).sum() + largest)
