"""The forms in which a fit holds the curvature: how each is measured, and how it is solved with."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._core.value import Value
from jaxobj._solver import backend
from jaxobj._solver.backend import Array, cho_solve, matvec, select, when, while_loop, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.kronecker import Kronecker
from jaxobj._solver.krylov import (
    Iterate,
    Product,
    Solve,
    conjugate_gradients,
    equilibrate,
    positive,
)
from jaxobj._solver.problem import Point, Problem

DENSE_LIMIT = 1000
"""Above this many parameters no matrix is formed: its factorisation would cost seconds."""
PARAMETERS_PER_GRADIENT = 5
"""A matrix costs about as much as one gradient for every this many parameters."""

_OFF_DIAGONAL = 100  # Entries this many times a definite matrix's make the diagonal useless.
_LEAST_SEEN = 0.01  # With less of the expected curvature, an update would be nearly singular.
_NEAR = 0.01  # After a relative move this small, the last matrix is as good as a new one.
_STILL = 1e-6  # Moves this small do not add up, so it can serve more than twice.
_CUBIC = 0.06  # Along a step where the curvature fades as an exponential's does, this is 0.08.


class Quadratic(Value):
    """The curvature H at one point. The defaults suit a stored matrix."""

    diagonal: Any
    product: Any
    is_iterative: ClassVar[bool] = False
    """Whether a solve takes many passes over the data."""
    max_iterations = 250
    """Of conjugate gradients. After so many, a new gradient is worth more than further products."""
    members: Array = np.True_
    """The coordinates that a step can move."""

    def measured(self, curvature: Curvature, point: Point, rough: Array, seed: Array) -> Self:
        """The same form at a new point. A `rough` one may be estimated from some of the rows."""
        raise NotImplementedError

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        """Solves with H + diag(shift) in the `free` coordinates. It may be NaN if indefinite."""
        raise NotImplementedError

    def abs_matvec(self, v: Array) -> Array:
        """|H|·|v|: how far the gradient can move when each coordinate moves by |v|."""
        raise NotImplementedError

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        """An approximate inverse of scale·H·scale + shift·I."""
        raise NotImplementedError

    def with_product(self, make: Callable[[], Product]) -> Self:
        """Gives a form that stores no matrix its products, which a traced loop cannot carry."""
        return self

    def can_serve_again(self, old: Point, new: Point, is_fresh: Array) -> Array:
        """Whether a measurement at the new point would gain little."""
        return np.False_

    def gives_up(self, problem: Problem, point: Point) -> Array:
        """Whether the fit must go on in another form."""
        return np.False_

    @property
    def steps_per_measurement(self) -> int:
        return 1

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(self.diagonal).all()

    @property
    def damping_scale(self) -> Array:
        return self.diagonal


class Dense(Quadratic):
    """The whole matrix, solved by Cholesky's factorisation."""

    def __init__(self, stored: Array) -> None:
        self.stored = stored

    @property
    def diagonal(self) -> Array:
        return abs(self.stored.diagonal())

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(self.stored).all()

    @property
    def steps_per_measurement(self) -> int:
        """Until the steps have cost as much as a matrix, BFGS updates keep it current."""
        gradients = len(self.stored) // PARAMETERS_PER_GRADIENT
        return 1 if gradients < 2 else min(1 + gradients, 30)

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
        return when(
            is_indefinite, lambda: backend.repeat(10, refine, xp.ones_like(root)), self.diagonal
        )

    def measured(self, curvature: Curvature, point: Point, rough: Array, seed: Array) -> Self:
        return type(self)(curvature.matrix(point.x, rough))

    def can_serve_again(self, old: Point, new: Point, is_fresh: Array) -> Array:
        if self.steps_per_measurement == 1:  # So small a matrix is cheap to measure.
            return np.False_
        move = self.diagonal * abs(new.x - old.x) / self.abs_matvec(old.x)
        is_far = move > xp.where(is_fresh, _NEAR, _STILL)
        return ~is_far.any() & self.diagonal.all()

    def product(self, v: Array) -> Array:
        return matvec(self.stored, v)

    def abs_matvec(self, v: Array) -> Array:
        return matvec(abs(self.stored), abs(v))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        if not backend.is_traced(self.stored, v, shift, free) and 0 < free.sum() < free.size:
            # On the host an array's size may follow its values.
            part = Dense(self.stored[free][:, free]).solve(v[free], shift[free], free[free])
            return backend.set_at(np.zeros_like(v), free, part)
        scale = xp.where(free, (self.diagonal + shift) ** -0.5, 0)
        factor = self._scaled_factor(scale, xp.where(free, shift * scale * scale, 1))
        return scale * cho_solve(factor, scale * v)

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        """The shift is raised until there is an inverse."""

        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            extra = xp.where((scale > 0) & (self.diagonal > 0), state[1], 1 + state[1])
            return self._scaled_factor(scale, extra), 8 * state[1]

        def failed(state: tuple[Array, Array]) -> Array:
            return xp.isnan(state[0][-1, -1]) & (state[1] < 1 / np.finfo(scale.dtype).eps)

        first = xp.full_like(self.stored, np.nan), xp.full_like(scale[0], shift)
        factor = while_loop(failed, attempt, first)[0]
        return lambda v: cho_solve(factor, v)

    def updated(self, step: Array, change: Array) -> Self:
        """The BFGS update, by which the matrix learns that `step` changed the gradient so."""
        predicted = self.product(step)
        expected, seen = (predicted * step).sum(), (change * step).sum()
        added, removed = xp.outer(change, change / seen), xp.outer(predicted, predicted / expected)
        new = type(self)(self.stored + added - removed)
        return select((expected > 0) & (seen > _LEAST_SEEN * expected) & new.is_finite, new, self)

    def _scaled_factor(self, scale: Array, extra: Array) -> Array:
        """The Cholesky factor of scale·H·scale + diag(extra)."""
        return backend.cholesky(scale[:, None] * self.stored * scale[None, :] + xp.diag(extra))


class ConvexHessian(Dense):
    """The Hessian, for as long as it has no negative direction."""

    def gives_up(self, problem: Problem, point: Point) -> Array:
        shift = problem.eps**0.5 * positive(self.diagonal)
        return xp.isnan(self.solve(point.gradient, shift, problem.free(point.x))).any()


class MatrixFree(Quadratic):
    """Products, solved by conjugate gradients. A diagonal and any `factors` precondition them."""

    static_fields = ("max_iterations",)
    is_iterative = True

    def __init__(
        self,
        diagonal: Array,
        factors: Kronecker | None = None,
        max_iterations: int = Quadratic.max_iterations,
        product: Any = None,
    ) -> None:
        self.diagonal, self.factors = diagonal, factors
        self.max_iterations, self.product = max_iterations, product

    def measured(self, curvature: Curvature, point: Point, rough: Array, seed: Array) -> Self:
        product = curvature.product(point.x)
        diagonal = equilibrate(product, self.diagonal, seed)
        factors = self.factors and self.factors.measured(product, point.x)
        return type(self)(diagonal, factors, self.max_iterations)

    def with_product(self, make: Callable[[], Product]) -> Self:
        return type(self)(self.diagonal, self.factors, self.max_iterations, make())

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        return self.factors.preconditioner(scale, shift) if self.factors else lambda v: v

    def can_serve_again(self, old: Point, new: Point, is_fresh: Array) -> Array:
        """Only the preconditioner is reused. It lasts while the objective seems quadratic."""
        step, roundoff = new.x - old.x, 100 * np.finfo(old.x.dtype).eps * abs(old.value)
        cubic = new.value - old.value - 0.5 * ((old.gradient + new.gradient) * step).sum()
        return abs(cubic) <= _CUBIC * ((new.gradient - old.gradient) * step).sum() + roundoff

    def abs_matvec(self, v: Array) -> Array:
        signs = xp.sign(pseudo_random(v, 0))
        return xp.maximum(self.diagonal * abs(v), abs(self.product(signs * v)))

    def solve(self, v: Array, shift: Array, free: Array, accuracy: Array = 0.0) -> Array:
        scale = xp.where(free, positive(self.diagonal + shift) ** -0.5, 0)

        def product(u: Array) -> Array:
            return scale * (self.product(scale * u) + shift * scale * u)

        precondition = self.preconditioner(scale, shift * scale * scale)
        found = conjugate_gradients(product, scale * v, accuracy, self.max_iterations, precondition)
        return scale * found.solution


class ScaledHessian:
    """A Hessian on the `free` coordinates, in units that give a quadratic a diagonal of 1.

    Its products have far less roundoff than a stored matrix, which only preconditions them.
    """

    def __init__(self, hessian: Product, quadratic: Quadratic, free: Array) -> None:
        self.hessian, self.quadratic, self.free = hessian, quadratic, free
        self.scale = xp.where(free, positive(quadratic.diagonal) ** -0.5, 0)
        # The verdict's systems must be solved, so they get more iterations than a step's.
        self.max_iterations = quadratic.max_iterations * (4 if quadratic.is_iterative else 1)

    def product(self, v: Array) -> Array:
        return self.scale * self.hessian(self.scale * v)

    def random(self, seed: Array) -> Array:
        return xp.where(self.free, pseudo_random(self.scale, seed), 0)

    def solver(self, shift: Array, accuracy: float, max_norm: Array | None = None) -> Solve:
        """Conjugate gradients on the Hessian plus `shift` times the identity."""
        precondition = self.quadratic.preconditioner(self.scale, shift)

        def product(u: Array) -> Array:
            return self.product(u) + shift * u

        return lambda v, accuracy=accuracy: conjugate_gradients(
            product, v, accuracy, self.max_iterations, precondition, max_norm
        )

    def negative_curvature(self, margin: Array, eps: float, wanted: Array = np.True_) -> Iterate:
        """A search from a random vector, which ends at any curvature below −`margin`.

        A residual of eps^0.4 leaves no room for such a direction.
        """
        return self.solver(margin, eps**0.4)(xp.where(wanted, self.random(1), 0))
