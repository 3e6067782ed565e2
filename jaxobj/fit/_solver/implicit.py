"""Derivatives of a minimiser, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import Product, columns
from jaxobj._curvature.quadratic import (
    DENSE_LIMIT,
    Dense,
    conjugate_gradients,
    equilibrate,
    positive,
)
from jaxobj.fit._solver.newton import least_damping


def differentiable(
    problem: Problem, solve: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Runs `solve(start)`, and gives the first of its results the minimiser's derivatives.

    The second result, a vector of floats, has none.
    """

    def stationarity(x: Array) -> Array:
        if problem.kink is None:
            return jax.grad(problem.smooth)(x)
        # A coordinate at its kink stays there under a small change, and drops out of the others'
        # equations, which keeps the system symmetric.
        rate, loc = problem.kink.rate, problem.kink.center
        free = problem.off_kinks(x)
        gradient = jax.grad(problem.smooth)(jnp.where(free, x, loc))
        return jnp.where(free, gradient + rate * jnp.sign(x - loc), x - loc)

    def tangent_solve(product: Product, v: Array) -> Array:
        return lax.custom_linear_solve(product, v, _linear_solver(problem), symmetric=True)

    return lax.custom_root(
        stationarity, problem.start, lambda _, x: solve(x), tangent_solve, has_aux=True
    )


def _linear_solver(problem: Problem) -> Callable[[Product, Array], Array]:
    def solve(product: Product, v: Array) -> Array:
        like, everywhere = problem.start, jnp.ones(v.shape, bool)
        if v.size <= DENSE_LIMIT:
            matrix = Dense(columns(product, like, problem.rows))
            inverse = matrix.inverse(
                4 * least_damping(problem) * positive(matrix.diagonal), everywhere
            )
            first = inverse(v)
            return first + inverse(v - product(first))  # undoes the damping
        diagonal = positive(equilibrate(product, jnp.zeros(v.shape, v.dtype), 0))
        solution, upward = conjugate_gradients(
            product, lambda u: u / diagonal, v, problem.eps**0.75, 10 * v.size
        )
        return jnp.where(upward, solution, jnp.nan)

    return solve
