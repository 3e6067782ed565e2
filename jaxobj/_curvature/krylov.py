"""What can be learned of a symmetric matrix from its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Product = Callable[[Array], Array]

_PROBES = 4  # Their mean square gives each row's norm to about a third.
_FAR = 3  # A row whose norm is off by more than e to this power needs another round.
_AVERAGING = 0.3
_FIRST_ROUNDS = 8  # A round halves the logarithm of the error, so these cover 77 decades.


class Iterate(NamedTuple):
    """Where conjugate gradients stand."""

    solution: Array
    residual: Array
    direction: Array
    """The last one tried."""
    bend: Array
    """The curvature along it. The iteration ends at one that is not positive."""
    alignment: Array
    iterations: Array
    solved: Array


Solve = Callable[[Array], Iterate]


def conjugate_gradients(
    product: Product,
    v: Array,
    accuracy: Array | float,
    most: int,
    precondition: Product = lambda v: v,
    longest: Array | None = None,
) -> Iterate:
    """Solves a symmetric system, until the residual's norm is `accuracy` times that of `v`.

    It reports a direction of negative curvature, which `jax.scipy.sparse.linalg.cg` cannot. It
    gives up on a solution whose norm has passed `longest`.
    """
    size = jnp.abs(v).max()
    size = jnp.where(size > 0, size, 1)  # Squares of `v` itself may be out of range.
    v /= size
    goal = accuracy**2 * (v * v).sum()

    def iterate(old: Iterate) -> Iterate:
        scaled = precondition(old.residual)
        alignment = (old.residual * scaled).sum()
        direction = scaled + alignment / old.alignment * old.direction
        image = product(direction)
        bend = (direction * image).sum()
        length = jnp.where(bend > 0, alignment / bend, 0)
        solution, residual = old.solution + length * direction, old.residual - length * image
        solved = (residual * residual).sum() <= goal
        return Iterate(solution, residual, direction, bend, alignment, old.iterations + 1, solved)

    def unfinished(state: Iterate) -> Array:
        hopeful = ~state.solved & (state.bend > 0) & (state.iterations < most)
        if longest is None:
            return hopeful
        return hopeful & (size * jnp.linalg.norm(state.solution) < longest)

    zeros, one = jnp.zeros_like(v), jnp.ones((), v.dtype)
    first = Iterate(zeros, v, zeros, one, one, jnp.int32(0), goal == 0)
    last = lax.while_loop(unfinished, iterate, first)
    return last._replace(solution=size * last.solution, residual=size * last.residual)


def equilibrate(product: Product, estimate: Array, seed: Array | int) -> Array:
    """Improves a stand-in for the diagonal, or starts one from zeros.

    This is Ruiz's method with random probes: scaled by the result, rows have a norm near 1.
    """

    def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, index, _ = state
        scale = jnp.sqrt(positive(old))

        def row(probe: Array) -> Array:
            signs = jnp.sign(scatter(old, (seed * _FIRST_ROUNDS + index) * _PROBES + probe))
            return product(signs / scale) / scale

        rows = jax.vmap(row)(jnp.arange(_PROBES))
        size = jnp.abs(rows).max(0)
        norms = size * jnp.sqrt(jnp.square(rows / positive(size)[None]).mean(0))
        far = (norms > 0) & (jnp.abs(jnp.log(norms)) > _FAR)
        # A change no larger than the probes' own scatter is averaged in, and not believed.
        factor = jnp.where((old > 0) & (jnp.abs(jnp.log(norms)) < 1), norms**_AVERAGING, norms)
        return positive(old) * factor, index + 1, far.any() | ~estimate.any() & (index == 0)

    first = estimate, jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda state: state[2] & (state[1] < _FIRST_ROUNDS), refine, first)[0]


def positive(diagonal: Array) -> Array:
    """A diagonal to scale with. A coordinate with no curvature has no unit but its own."""
    return jnp.where(diagonal > 0, diagonal, 1)


def scatter(like: Array, seed: Array | int) -> Array:
    """A fixed vector of uniform numbers between −1 and 1, none of them 0.

    An integer hash serves here, and compiles far faster than `jax.random`.
    """
    bits = lax.iota(np.uint32, like.size) + jnp.uint32(seed + 1) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return ((bits >> np.uint32(9)).astype(like.dtype) + 0.5) * 2.0**-22 - 1
