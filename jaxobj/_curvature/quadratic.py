"""The curvature at one point, in the two forms that linear systems are solved with."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxobj._curvature.krylov import Iterate, Product, Solve, conjugate_gradients, positive, scatter

_LEAST_BEND = 0.01  # A BFGS update that saw less of the expected curvature would be near singular.
_SHIFT_GROWTH = 8  # Twenty factorisations then span all of float64's digits.
_SEARCH_POWER = 0.4  # A residual of eps to this power leaves no room for a downward direction.


class Dense(NamedTuple):
    """A matrix, solved by Cholesky's factorisation."""

    stored: Array

    @property
    def diagonal(self) -> Array:
        return jnp.abs(jnp.diag(self.stored))

    def product(self, v: Array) -> Array:
        return self.stored @ v

    def reach(self, v: Array) -> Array:
        """|H|·|v|: how far the gradient can move when each coordinate moves by |v|."""
        return jnp.abs(self.stored) @ jnp.abs(v)

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array | float = 0.0) -> Array:
        """Solves with H + diag(shift) in the `free` coordinates. NaN unless positive definite."""
        scale = jnp.where(free, lax.rsqrt(self.diagonal + shift), 0)
        factor = self._factor(scale, jnp.where(free, shift * scale * scale, 1))
        return scale * cho_solve((factor, True), scale * v)

    def preconditioner(self, scale: Array, shift: Array | float) -> Product:
        """The inverse of scale·H·scale + shift·I, with the shift raised until there is one."""

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            extra = jnp.where((scale > 0) & (self.diagonal > 0), state[1], 1 + state[1])
            return self._factor(scale, extra), _SHIFT_GROWTH * state[1]

        def failed(state: tuple[Array, Array]) -> Array:
            return jnp.isnan(state[0][-1, -1]) & (state[1] < 1 / jnp.finfo(scale.dtype).eps)

        first = jnp.full_like(self.stored, jnp.nan), jnp.asarray(shift, scale.dtype)
        factor = lax.while_loop(failed, attempt, first)[0]
        return lambda v: cho_solve((factor, True), v)

    def updated(self, step: Array, change: Array) -> "Dense":
        """The BFGS update, by which the matrix learns that `step` changed the gradient so."""
        predicted = self.product(step)
        expected, seen = (predicted * step).sum(), (change * step).sum()
        new = (
            self.stored
            + jnp.outer(change, change / seen)
            - jnp.outer(predicted, predicted / expected)
        )
        usable = (expected > 0) & (seen > _LEAST_BEND * expected) & jnp.isfinite(new).all()
        return Dense(jnp.where(usable, new, self.stored))

    def _factor(self, scale: Array, extra: Array) -> Array:
        scaled = scale[:, None] * self.stored * scale[None, :] + jnp.diag(extra)
        return lax.linalg.cholesky(scaled, symmetrize_input=False)


class MatrixFree(NamedTuple):
    """Products, and an estimate of the diagonal, solved by conjugate gradients."""

    stored: Array
    product: Product
    iterations: int

    @property
    def diagonal(self) -> Array:
        return self.stored

    def reach(self, v: Array) -> Array:
        signs = jnp.sign(scatter(v, 0))
        return jnp.maximum(self.diagonal * jnp.abs(v), jnp.abs(self.product(signs * v)))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array | float = 0.0) -> Array:
        scale = jnp.where(free, lax.rsqrt(positive(self.diagonal + shift)), 0)

        def product(u: Array) -> Array:
            return scale * (self.product(scale * u) + shift * scale * u)

        return scale * conjugate_gradients(product, scale * v, accuracy, self.iterations).solution

    def preconditioner(self, scale: Array, shift: Array | float) -> Product:
        """Scaling by the diagonal is all that there is."""
        return lambda v: v

    def updated(self, step: Array, change: Array) -> "MatrixFree":
        return self


Quadratic = Dense | MatrixFree


class Scaled:
    """A Hessian in units that give a quadratic a diagonal of 1, on the `free` coordinates.

    Its products round far less than a stored matrix, and that only preconditions them.
    """

    def __init__(self, hessian: Product, quadratic: Quadratic, free: Array, most: int) -> None:
        self.hessian, self.quadratic, self.free, self.most = hessian, quadratic, free, most
        self.scale = jnp.where(free, lax.rsqrt(positive(quadratic.diagonal)), 0)

    def product(self, v: Array) -> Array:
        return self.scale * self.hessian(self.scale * v)

    def random(self, seed: Array | int) -> Array:
        return jnp.where(self.free, scatter(self.scale, seed), 0)

    def solver(self, shift: Array | float, accuracy: float, longest: Array | None = None) -> Solve:
        """Conjugate gradients on the Hessian plus `shift` times the identity."""
        precondition = self.quadratic.preconditioner(self.scale, shift)
        return lambda v: conjugate_gradients(
            lambda u: self.product(u) + shift * u, v, accuracy, self.most, precondition, longest
        )

    def curves_down(self, margin: Array | float, eps: float, wanted: Array) -> Iterate:
        """A search from a random vector, which ends at any curvature below −`margin`."""
        return self.solver(margin, eps**_SEARCH_POWER)(jnp.where(wanted, self.random(1), 0))
