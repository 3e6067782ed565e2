"""A large L1 fit, solved on the few coordinates that are not at their kinks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.problem import Point, Problem
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.loop import Stop
from jaxobj.fit._solver.status import Status


class Round(NamedTuple):
    """The whole problem's point after a solve on one working set."""

    point: Point
    steps: Array
    residual: Array
    certified: Array
    hopeful: Array  # Another working set may get further.
    number: Array


def solve_in_rounds(
    problem: Problem,
    start: Array,
    steps: Array,
    descend: Callable[[Problem, Array], Stop],
    certify: Callable[[Problem, Stop], Array],
) -> Round:
    """Solves for the free coordinates and the most pulled of the others, until none is pulled."""
    region = problem.region
    assert region is not None

    def slack(point: Point) -> Array:
        rise = jnp.minimum(*region.rises(point.x, point.gradient))
        return jnp.where(region.free(point.x) | (region.rate == 0), -jnp.inf, rise / region.rate)

    def fits(point: Point) -> Array:
        return point.finite & (jnp.isneginf(slack(point)).sum() < limits.WORKING_SET)

    def advance(old: Round) -> Round:
        chosen = jnp.sort(lax.top_k(-slack(old.point), limits.WORKING_SET)[1])
        part = problem.restricted(old.point.x, chosen)
        stop = descend(part, old.steps)
        point = problem.point(old.point.x.at[chosen].set(stop.point.x))
        outside = slack(point).at[chosen].set(jnp.inf).min()
        converged = stop.status == Status.CONVERGED
        held = converged & (outside > problem.eps**0.5)
        certified = certify(part, stop._replace(status=jnp.where(held, stop.status, -1)))
        hopeful = converged & (outside < 0) & fits(point)
        return Round(point, stop.steps, stop.found.residual, certified, hopeful, old.number + 1)

    point, unknown = problem.point(start), jnp.full((), jnp.inf, start.dtype)
    first = Round(point, steps, unknown, jnp.array(False), fits(point), jnp.int32(0))
    return lax.while_loop(lambda r: r.hopeful & (r.number < limits.WORKING_ROUNDS), advance, first)
