"""The curvature at one point, in the three forms that linear systems are solved with."""

from typing import NamedTuple

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import (
    Array,
    cho_solve,
    cholesky,
    is_traced,
    matvec,
    repeat,
    select,
    set_at,
    when,
    while_loop,
    xp,
)
from jaxobj._solver.krylov import (
    Iterate,
    Product,
    Solve,
    conjugate_gradients,
    positive,
)

PRODUCTS_PER_STEP = 250
"""Without a matrix, a new gradient is worth more than further products."""

_OFF_DIAGONAL = 100  # Entries this many times a definite matrix's make the diagonal useless.
_LEAST_SEEN = 0.01  # With less of the expected curvature, an update would be nearly singular.


class Dense(NamedTuple):
    """A matrix, solved by Cholesky's factorisation."""

    stored: Array

    @property
    def diagonal(self) -> Array:
        return abs(self.stored.diagonal())

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(self.stored).all()

    @property
    def damping_scale(self) -> Array:
        """The diagonal, unless the matrix is so indefinite that its diagonal says nothing.

        Then it is the scale that gives each row a largest entry near 1, by Ruiz's method.
        """

        def refine(_: Array, scale: Array) -> Array:
            root = xp.sqrt(scale)
            return scale * positive((abs(self.stored) / root[None]).max(1) / root)

        root = xp.sqrt(self.diagonal)
        is_indefinite = (abs(self.stored) / _OFF_DIAGONAL > xp.outer(root, root)).any()
        return when(is_indefinite, lambda: repeat(10, refine, xp.ones_like(root)), self.diagonal)

    def product(self, v: Array) -> Array:
        return matvec(self.stored, v)

    def abs_matvec(self, v: Array) -> Array:
        """|H|·|v|: how far the gradient can move when each coordinate moves by |v|."""
        return matvec(abs(self.stored), abs(v))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        """Solves with H + diag(shift) in the `free` coordinates. NaN unless positive definite."""
        if not is_traced(self, v, shift, free) and 0 < free.sum() < free.size:
            # On the host an array's size may follow its values.
            part = Dense(self.stored[free][:, free]).solve(v[free], shift[free], free[free])
            return set_at(np.zeros_like(v), free, part)
        scale = xp.where(free, (self.diagonal + shift) ** -0.5, 0)
        factor = self.scaled_factor(scale, xp.where(free, shift * scale * scale, 1))
        return scale * cho_solve(factor, scale * v)

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        """The inverse of scale·H·scale + shift·I, with the shift raised until there is one."""

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            extra = xp.where((scale > 0) & (self.diagonal > 0), state[1], 1 + state[1])
            return self.scaled_factor(scale, extra), 8 * state[1]

        def failed(state: tuple[Array, Array]) -> Array:
            return xp.isnan(state[0][-1, -1]) & (state[1] < 1 / np.finfo(scale.dtype).eps)

        first = xp.full_like(self.stored, np.nan), xp.full_like(scale[0], shift)
        factor = while_loop(failed, attempt, first)[0]
        return lambda v: cho_solve(factor, v)

    def updated(self, step: Array, change: Array) -> "Dense":
        """The BFGS update, by which the matrix learns that `step` changed the gradient so."""
        predicted = self.product(step)
        expected, seen = (predicted * step).sum(), (change * step).sum()
        added, removed = xp.outer(change, change / seen), xp.outer(predicted, predicted / expected)
        new = Dense(self.stored + added - removed)
        return select((expected > 0) & (seen > _LEAST_SEEN * expected) & new.is_finite, new, self)

    def scaled_factor(self, scale: Array, extra: Array) -> Array:
        """The Cholesky factor of scale·H·scale + diag(extra)."""
        return cholesky(scale[:, None] * self.stored * scale[None, :] + xp.diag(extra))


class Submatrix(NamedTuple):
    """The rows and columns of a working set. The other coordinates are held where they are."""

    block: Dense  # It is 0 in the slots that are not in use.
    indices: Array  # the coordinate in each slot
    members: Array  # for each coordinate, whether its slot is in use

    @property
    def diagonal(self) -> Array:
        return self._spread(self.block.diagonal)

    @property
    def is_finite(self) -> Array:
        return self.block.is_finite

    @property
    def damping_scale(self) -> Array:
        return self.diagonal

    def product(self, v: Array) -> Array:
        return self._spread(self.block.product(v[self.indices]))

    def abs_matvec(self, v: Array) -> Array:
        return self._spread(self.block.abs_matvec(v[self.indices]))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        parts = (x[self.indices] for x in (v, shift, free & self.members))
        return self._spread(self.block.solve(*parts))

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        inverse = self.block.preconditioner(scale[self.indices], shift)
        return lambda v: set_at(v, self.indices, inverse(v[self.indices]))

    def _spread(self, values: Array) -> Array:
        return set_at(xp.zeros_like(self.members, values.dtype), self.indices, values)


class MatrixFree(NamedTuple):
    """Products, and an estimate of the diagonal, solved by conjugate gradients."""

    diagonal: Array
    product: Product
    max_iterations: int

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(self.diagonal).all()

    @property
    def damping_scale(self) -> Array:
        return self.diagonal

    def abs_matvec(self, v: Array) -> Array:
        signs = xp.sign(pseudo_random(v, 0))
        return xp.maximum(self.diagonal * abs(v), abs(self.product(signs * v)))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        scale = xp.where(free, positive(self.diagonal + shift) ** -0.5, 0)

        def product(u: Array) -> Array:
            return scale * (self.product(scale * u) + shift * scale * u)

        found = conjugate_gradients(product, scale * v, accuracy, self.max_iterations)
        return scale * found.solution

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        """Scaling by the diagonal is all that there is."""
        return lambda v: v


Quadratic = Dense | Submatrix | MatrixFree


class ScaledHessian:
    """A Hessian on the `free` coordinates, in units that give a quadratic a diagonal of 1.

    Its products have far less roundoff than a stored matrix, which only preconditions them.
    """

    def __init__(self, hessian: Product, quadratic: Quadratic, free: Array) -> None:
        self.hessian, self.quadratic, self.free = hessian, quadratic, free
        self.scale = xp.where(free, positive(quadratic.diagonal) ** -0.5, 0)
        # The verdict's systems must be solved, so they get more iterations than a step's.
        is_matrix_free = isinstance(quadratic, MatrixFree)
        self.max_iterations = 4 * quadratic.max_iterations if is_matrix_free else PRODUCTS_PER_STEP

    def product(self, v: Array) -> Array:
        return self.scale * self.hessian(self.scale * v)

    def random(self, seed: Array) -> Array:
        return xp.where(self.free, pseudo_random(self.scale, seed), 0)

    def solver(self, shift: Array, accuracy: float, max_norm: Array | None = None) -> Solve:
        """Conjugate gradients on the Hessian plus `shift` times the identity."""
        precondition = self.quadratic.preconditioner(self.scale, shift)

        def product(u: Array) -> Array:
            return self.product(u) + shift * u

        return lambda v: conjugate_gradients(
            product, v, accuracy, self.max_iterations, precondition, max_norm
        )

    def negative_curvature(self, margin: Array, eps: float, wanted: Array = np.True_) -> Iterate:
        """A search from a random vector, which ends at any curvature below −`margin`.

        A residual of eps^0.4 leaves no room for such a direction.
        """
        return self.solver(margin, eps**0.4)(xp.where(wanted, self.random(1), 0))
