"""What can be learned of a symmetric matrix from its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import ZERO, Array, map_rows, norm, while_loop, xp

Product = Callable[[Array], Array]

_PROBES = 4  # Their mean square gives each row's norm to about a third.
_SCATTER = 1.0  # They seldom miss the logarithm of that norm by more.
_MOST_ROUNDS = 8  # A round halves the logarithm of the error, so these cover 77 decades.


class Iterate(NamedTuple):
    """The state of conjugate gradients."""

    solution: Array
    residual: Array
    direction: Array
    """The last search direction."""
    curvature: Array
    """The curvature along it. The iteration ends at one that is not positive."""
    residual_norm: Array  # squared, and weighted by the preconditioner
    iterations: Array
    solved: Array


Solve = Callable[..., Iterate]
"""Takes the right-hand side and, optionally, the accuracy."""


def conjugate_gradients(
    product: Product,
    v: Array,
    accuracy: Array,
    max_iterations: int,
    precondition: Product = lambda v: v,
    max_norm: Array | None = None,
) -> Iterate:
    """Solves a symmetric system, until the residual's norm is `accuracy` times that of `v`.

    It reports a direction of negative curvature, which `jax.scipy.sparse.linalg.cg` cannot. It
    gives up on a solution whose norm has passed `max_norm`.
    """
    size = positive(abs(v).max())  # Squares of `v` itself may be out of range.
    v = v / size
    goal = accuracy**2 * (v * v).sum()

    def iterate(old: Iterate) -> Iterate:
        scaled = precondition(old.residual)
        weighted = (old.residual * scaled).sum()
        direction = scaled + weighted / old.residual_norm * old.direction
        image = product(direction)
        curvature = (direction * image).sum()
        length = xp.where(curvature > 0, weighted / curvature, 0)
        solution, residual = old.solution + length * direction, old.residual - length * image
        solved, count = (residual * residual).sum() <= goal, old.iterations + 1
        return Iterate(solution, residual, direction, curvature, weighted, count, solved)

    def unfinished(state: Iterate) -> Array:
        going = ~state.solved & (state.curvature > 0) & (state.iterations < max_iterations)
        return going if max_norm is None else going & (size * norm(state.solution) < max_norm)

    zeros, one = xp.zeros_like(v), xp.ones_like(size)
    last = while_loop(unfinished, iterate, Iterate(zeros, v, zeros, one, one, ZERO, goal == 0))
    return last._replace(solution=size * last.solution, residual=size * last.residual)


def equilibrate(product: Product, estimate: Array, seed: Array) -> Array:
    """Improves a stand-in for the diagonal, or starts one from zeros.

    This is Ruiz's method with random probes: scaled by the result, rows have a norm near 1.
    """

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, index, _ = state
        scale, first = xp.sqrt(positive(old))[None], (seed * _MOST_ROUNDS + index) * _PROBES
        signs = xp.stack([xp.sign(pseudo_random(old, first + i)) for i in range(_PROBES)])
        rows = map_rows(product, signs / scale) / scale
        size = abs(rows).max(0)
        norms = size * xp.sqrt(xp.square(rows / positive(size)[None]).mean(0))
        # A change within the probes' own scatter may be noise, so only a part of it is taken.
        factor = xp.where((old > 0) & (abs(xp.log(norms)) < _SCATTER), norms**0.3, norms)
        # One round corrects a factor that all rows share.
        again = ((norms > 0) & (abs(xp.log(norms / _typical(norms))) > 3 * _SCATTER)).any()
        return positive(old) * factor, index + 1, again

    first = estimate, ZERO, np.True_
    found = while_loop(lambda state: state[2] & (state[1] < _MOST_ROUNDS), refine, first)[0]
    # The probes' scatter would spread out clustered eigenvalues, so similar rows share one scale.
    typical = _typical(found)
    return xp.where(abs(xp.log(found / typical)) < 1.5 * _SCATTER, typical, found)


def _typical(sizes: Array) -> Array:
    """The geometric mean of those that are not 0."""
    count = xp.maximum((sizes > 0).sum(), 1).astype(sizes.dtype)
    return xp.exp(xp.log(positive(sizes)).sum() / count)


def positive(diagonal: Array) -> Array:
    """A diagonal to divide by: 1 in place of 0."""
    return xp.where(diagonal > 0, diagonal, 1)
