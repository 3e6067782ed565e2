"""The curvature at one point, in the two forms that linear systems are solved with."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxobj._curvature.products import Curvature, Product

DENSE_LIMIT = 1000
"""Above this many parameters no matrix is formed."""


class Dense(NamedTuple):
    """A stored matrix, solved by Cholesky's factorisation."""

    memory: Array

    @property
    def diagonal(self) -> Array:
        return jnp.abs(jnp.diag(self.memory))

    def product(self, v: Array) -> Array:
        return self.memory @ v

    def reach(self, v: Array) -> Array:
        """|H|·|v|: how far the gradient can move when each coordinate moves by |v|."""
        return jnp.abs(self.memory) @ jnp.abs(v)

    def inverse(self, shift: Array, free: Array) -> Product:
        """Solves with H + diag(shift) in the `free` coordinates. NaN unless positive definite."""
        chex.assert_equal_shape([shift, free, self.diagonal])
        scale = jnp.where(free, lax.rsqrt(self.diagonal + shift), 0)
        scaled = scale[:, None] * (self.memory + jnp.diag(shift)) * scale[None, :]
        scaled += jnp.diag(jnp.where(free, 0, 1).astype(shift.dtype))
        factor = lax.linalg.cholesky(scaled, symmetrize_input=False)
        return lambda v: scale * cho_solve((factor, True), scale * v)

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array | float) -> Array:
        return self.inverse(shift, free)(v)

    def updated(self, step: Array, change: Array) -> "Dense":
        """The BFGS update, by which the matrix learns that `step` changed the gradient so."""
        predicted = self.product(step)
        expected, seen = (predicted * step).sum(), (change * step).sum()
        new = (
            self.memory
            + jnp.outer(change, change / seen)
            - jnp.outer(predicted, predicted / expected)
        )
        usable = (expected > 0) & (seen > 0.01 * expected) & jnp.isfinite(new).all()
        return Dense(jnp.where(usable, new, self.memory))


class MatrixFree(NamedTuple):
    """Products and an estimate of the diagonal, solved by conjugate gradients."""

    memory: Array
    product: Product

    @property
    def diagonal(self) -> Array:
        return self.memory

    def reach(self, v: Array) -> Array:
        signs = jax.random.rademacher(jax.random.key(0), v.shape, v.dtype)
        return jnp.maximum(self.diagonal * jnp.abs(v), jnp.abs(self.product(signs * v)))

    def inverse(self, shift: Array, free: Array) -> Product:
        """Only a preconditioner: the inverse of the diagonal."""
        return lambda v: jnp.where(free, v / (self.diagonal + shift), 0)

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array | float) -> Array:
        precondition = self.inverse(shift, free)
        return conjugate_gradients(
            lambda u: self.product(u) + shift * u, precondition, v, accuracy, 250
        )[0]

    def updated(self, step: Array, change: Array) -> "MatrixFree":
        return self


Quadratic = Dense | MatrixFree


def blank_memory(x: Array) -> Array:
    """What `measure` starts from."""
    return jnp.zeros((x.size, x.size) if x.size <= DENSE_LIMIT else x.shape, x.dtype)


def recall(curvature: Curvature, x: Array, memory: Array) -> Quadratic:
    """Rebuilds a quadratic from its `memory`, the part that a loop can carry."""
    return Dense(memory) if memory.ndim == 2 else MatrixFree(memory, curvature.product(x))


def measure(
    curvature: Curvature, x: Array, memory: Array, renew: Array, rough: Array, seed: Array
) -> Quadratic:
    """The curvature at `x`. `memory` is that of an earlier point, or blank.

    A dense matrix is kept as it is unless `renew`.
    """
    if memory.ndim == 2:
        return Dense(lax.cond(renew, lambda: curvature.matrix(x, rough), lambda: memory))
    product = curvature.product(x)
    return MatrixFree(equilibrate(product, memory, seed), product)


def equilibrate(product: Product, estimate: Array, seed: Array | int) -> Array:
    """Improves a stand-in for the diagonal, or starts one from zeros.

    This is Ruiz's method with random probes: scaled by the result, rows have a norm near 1.
    """

    def refine(index: Array, diagonal: Array) -> Array:
        scale = jnp.sqrt(positive(diagonal))[None]
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), seed), index)
        probes = jax.random.rademacher(key, (4, diagonal.size), diagonal.dtype) / scale
        rows = jax.vmap(product)(probes) / scale
        return positive(diagonal) * jnp.sqrt(jnp.square(rows).mean(0))

    return lax.fori_loop(0, jnp.where(estimate.any(), 1, 8), refine, estimate)


def positive(diagonal: Array) -> Array:
    """A diagonal to damp with. A coordinate with no curvature has no unit but its own."""
    return jnp.where(diagonal > 0, diagonal, 1)


def conjugate_gradients(
    product: Product, precondition: Product, v: Array, accuracy: Array | float, most: int
) -> tuple[Array, Array]:
    """Solves a symmetric system, and says whether every direction that it met curved upwards.

    At one that does not it stops, which `jax.scipy.sparse.linalg.cg` cannot.
    """
    first = precondition(v)
    goal = accuracy**2 * (v * first).sum()

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, size, count, upward = state
        return upward & ~(size <= goal) & (count < most)

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, size, count, _ = state
        image = product(direction)
        bend = (direction * image).sum()
        length = jnp.where(bend > 0, size / bend, 0)
        solution, residual = solution + length * direction, residual - length * image
        scaled = precondition(residual)
        new_size = (residual * scaled).sum()
        return (
            solution,
            residual,
            scaled + new_size / size * direction,
            new_size,
            count + 1,
            bend > 0,
        )

    state = jnp.zeros_like(v), v, first, (v * first).sum(), jnp.array(0), jnp.array(True)
    solution, *_, upward = lax.while_loop(unfinished, iterate, state)
    return solution, upward
