"""Derivatives of a minimiser, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.krylov import Product, equilibrate
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import columns
from jaxobj._curvature.quadratic import Dense, MatrixFree, Scaled
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.stationarity import least_damping


def differentiable(
    problem: Problem, solve: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Runs `solve(start)`, and gives the first of its results the minimiser's derivatives.

    The second result, a vector of floats, has none.
    """

    def stationarity(x: Array) -> Array:
        if (region := problem.region) is None:
            return jax.grad(problem.smooth)(x)
        # A pinned coordinate stays so under a small change, and drops out of the others'
        # equations, which keeps the system symmetric.
        free, anchor = region.free(x), region.anchor(x)
        gradient = jax.grad(problem.smooth)(jnp.where(free, x, anchor))
        return jnp.where(free, gradient + region.rate * jnp.sign(x - region.center), x - anchor)

    def tangent_solve(product: Product, v: Array) -> Array:
        return lax.custom_linear_solve(
            product, v, lambda product, v: _solve(problem, product, v), symmetric=True
        )

    return lax.custom_root(
        stationarity, problem.start, lambda _, x: solve(x), tangent_solve, has_aux=True
    )


def _solve(problem: Problem, product: Product, v: Array) -> Array:
    """Solves damped systems for the residual until the damping is undone, or else gives NaN."""
    like = jnp.zeros(v.shape, v.dtype)
    if v.size <= limits.DENSE_LIMIT:
        quadratic = Dense(columns(product, like, problem.rows))
    else:
        quadratic = MatrixFree(equilibrate(product, like, 0), product, limits.ITERATIONS)
    most = limits.VERDICT_EFFORT * limits.ITERATIONS
    system = Scaled(product, quadratic, quadratic.diagonal > 0, most)
    solve, goal = system.solver(least_damping(problem), limits.UNSEEN), system.scale * v

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        residual = goal - system.product(state[0])
        correction = solve(residual).solution
        solution = state[0] + correction
        energy = jnp.abs((correction * residual).sum())
        return solution, jnp.where(energy == 0, 0, energy / (solution * goal).sum()), state[2] + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > problem.eps) & (state[2] < limits.FILTER_ROUNDS)

    first = jnp.zeros_like(goal), jnp.ones((), v.dtype), jnp.int32(0)
    solution, error, _ = lax.while_loop(unfinished, refine, first)
    return jnp.where(jnp.abs(error) <= limits.DERIVATIVE_ERROR, system.scale * solution, jnp.nan)
