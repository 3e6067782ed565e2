"""Derivatives of a minimiser, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxobj._solver.backend import ZERO, Array, while_loop, xp
from jaxobj._solver.curvature import as_matrix
from jaxobj._solver.inspection import REFINEMENTS, UNSEEN
from jaxobj._solver.krylov import Product, equilibrate
from jaxobj._solver.problem import Problem
from jaxobj._solver.quadratic import DENSE_LIMIT, Dense, MatrixFree, Quadratic, ScaledHessian

_MOST_ERROR = 1e-5  # The last correction may hold this share of the energy: 0.3% of the solution.


def differentiable(
    problem: Problem, solve: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Traces `solve(start)`, and gives the first of its results the minimiser's derivatives.

    The second result, a vector of floats, has none.
    """

    def stationarity(x: Array) -> Array:
        if (region := problem.region) is None:
            return problem.point(x).gradient
        # A pinned coordinate stays so under a small change, and drops out of the others'
        # equations, which keeps the system symmetric.
        free, anchor = region.free(x), region.anchor(x)
        gradient = problem.point(jnp.where(free, x, anchor)).gradient
        return jnp.where(free, gradient + region.rate * jnp.sign(x - region.center), x - anchor)

    def solve_linear(product: Product, v: Array) -> Array:
        like = jnp.zeros(v.shape, v.dtype)
        if v.size <= DENSE_LIMIT:
            quadratic = Dense(as_matrix(product, like, problem.flat.rows))
        else:
            quadratic = MatrixFree(equilibrate(product, like, ZERO), product=product)
        return solve_accurately(problem, product, quadratic, v)

    def tangent_solve(product: Product, v: Array) -> Array:
        return lax.custom_linear_solve(product, v, solve_linear, symmetric=True)

    return lax.custom_root(
        stationarity, problem.start, lambda _, x: solve(x), tangent_solve, has_aux=True
    )


def solve_accurately(problem: Problem, hessian: Product, quadratic: Quadratic, v: Array) -> Array:
    """H⁻¹·v by iterative refinement of a damped solve, or NaN if that does not settle."""
    system = ScaledHessian(hessian, quadratic, quadratic.diagonal > 0)
    solve, goal = system.solver(problem.least_damping, UNSEEN), system.scale * v

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        residual = goal - system.product(state[0])
        correction = solve(residual).solution
        solution = state[0] + correction
        energy = abs((correction * residual).sum())
        return solution, xp.where(energy == 0, 0, energy / (solution * goal).sum()), state[2] + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] > problem.eps) & (state[2] < REFINEMENTS)

    first = xp.zeros_like(goal), xp.ones_like(goal[0]), ZERO
    solution, error, _ = while_loop(unfinished, refine, first)
    return xp.where(abs(error) <= _MOST_ERROR, system.scale * solution, np.nan)


def refusing_derivatives(problem: Problem, message: str) -> Array:
    """The start, through which a derivative in any input raises `NotImplementedError`."""
    if problem.on_host:
        return problem.start

    @jax.custom_jvp
    def guard(x: Array, _: Any) -> Array:
        return x

    @guard.defjvp
    def refuse(*_: Any) -> tuple[Array, Array]:
        raise NotImplementedError(message)

    return guard(problem.start, (problem.point(problem.start), problem.region))
