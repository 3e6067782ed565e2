"""The forms in which a fit holds the curvature, and how each is measured as the point moves."""

import enum
from typing import Any, NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, namespace, norm, set_at, when, while_loop, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.krylov import Product, equilibrate, positive
from jaxobj._solver.problem import Point
from jaxobj._solver.quadratic import PRODUCTS_PER_STEP, Dense, MatrixFree, Quadratic, Submatrix

DENSE_LIMIT = 1000
"""Above this many parameters no matrix is formed: its factorisation would cost seconds."""

_NEW_COLUMNS = 32  # They cost about as much as two gradients, as the data are read as often.
_MOST_DRIFT = 0.03  # A matrix that is off by this share still shrinks the error 30 times a step.


class Effort(enum.IntEnum):
    """How much work the next measurement of a matrix, or of its diagonal, deserves."""

    NONE = 0  # The point has hardly moved since the last.
    ROUGH = 1  # The first, far from the minimum.
    FULL = 2


class Form:
    """A form keeps arrays, its state, from one iteration to the next."""

    def __init__(self, curvature: Curvature) -> None:
        self.curvature, self.problem = curvature, curvature.problem

    @property
    def can_be_rough(self) -> bool:
        return False

    def init(self, point: Point) -> Any:
        """The state before the first measurement."""
        raise NotImplementedError

    def measure(self, point: Point, state: Any, effort: Array, steps: Array) -> tuple[Any, Any]:
        """The curvature at the point, as a `Quadratic`, and the new state."""
        raise NotImplementedError

    def restore(self, x: Array, state: Any) -> tuple[Product, Quadratic]:
        """For the verdict: products with the Hessian at `x`, and the last measurement."""
        return Curvature(self.problem, fisher=False).product(x), state

    def gives_up(self, point: Point, quadratic: Quadratic) -> Array:
        """Whether the fit must go on in another form."""
        return np.False_


class Matrix(Form):
    """The whole matrix."""

    @property
    def can_be_rough(self) -> bool:
        return self.curvature.in_batches

    def init(self, point: Point) -> Dense:
        return Dense(xp.diag(xp.zeros_like(point.x)))

    def measure(self, point: Point, state: Any, effort: Array, steps: Array) -> tuple[Any, Any]:
        rough = effort == Effort.ROUGH
        new = when(
            effort != Effort.NONE, lambda: Dense(self.curvature.matrix(point.x, rough)), state
        )
        return new, new


class ConvexMatrix(Matrix):
    """The whole matrix, for as long as it has no negative direction."""

    def gives_up(self, point: Point, quadratic: Quadratic) -> Array:
        shift = self.problem.eps**0.5 * positive(quadratic.diagonal)
        return xp.isnan(quadratic.solve(point.gradient, shift, self.problem.free(point.x))).any()


class Products(Form):
    """Products with vectors, of which a step may take `max_iterations`."""

    def __init__(self, curvature: Curvature, max_iterations: int = PRODUCTS_PER_STEP) -> None:
        super().__init__(curvature)
        self.max_iterations = max_iterations

    def init(self, point: Point) -> Array:
        return xp.zeros_like(point.x)

    def measure(self, point: Point, state: Any, effort: Array, steps: Array) -> tuple[Any, Any]:
        product = self.curvature.product(point.x)
        diagonal = when(effort != Effort.NONE, lambda: equilibrate(product, state, steps), state)
        return MatrixFree(diagonal, product, self.max_iterations), diagonal

    def restore(self, x: Array, state: Any) -> tuple[Product, Quadratic]:
        hessian, diagonal = super().restore(x, state)
        return hessian, MatrixFree(diagonal, hessian, self.max_iterations)


class _Columns(NamedTuple):
    submatrix: Submatrix
    point: Point  # where it was last used


class WorkingSet(Form):
    """For an L1 fit: the columns of the free coordinates, and of those nearest to becoming free.

    A column is measured once, and kept for as long as the matrix predicts how the gradient changes.
    """

    def __init__(self, curvature: Curvature, capacity: int) -> None:
        super().__init__(curvature)
        self.capacity = capacity

    def init(self, point: Point) -> _Columns:
        block, slots = xp.diag(xp.zeros_like(point.x[: self.capacity])), self._slots(point)
        return _Columns(Submatrix(Dense(block), slots, xp.zeros_like(point.x, bool)), point)

    def measure(self, point: Point, state: Any, effort: Array, steps: Array) -> tuple[Any, Any]:
        old, slots, slack = state.submatrix, self._slots(point), self._relative_slack(point)
        indices = xp.argsort(slack, stable=True)[: self.capacity].astype(np.int32)
        slack, free = slack[indices], xp.isneginf(slack).sum()
        kept = old.members[indices] & self._still_predicts(state, point)
        places = set_at(xp.zeros_like(point.x, np.int32), old.indices, slots)[indices]
        block = old.block.stored[places][:, places]
        # The set may double in a round. Roundoff may be all that pins a coordinate with no slack.
        wanted = (slack < self.problem.eps**0.5) & (slots < free + xp.maximum(free, _NEW_COLUMNS))
        order = xp.argsort(xp.where(kept, 2, xp.where(wanted, 0, 1)), stable=True)
        blank = xp.zeros_like(point.x, shape=(_NEW_COLUMNS, point.x.size))

        def add_columns(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            block, used, done = loop
            new = order[xp.minimum(done + slots[:_NEW_COLUMNS], self.capacity - 1)]
            units = set_at(blank, (slots[:_NEW_COLUMNS], indices[new]), 1)
            rows = self.curvature.products(point.x, units)[:, indices]
            block = set_at(set_at(block, new, rows), (slice(None), new), rows.T)
            return block, set_at(used, new, True), done + _NEW_COLUMNS

        first = block, kept, ZERO
        block, used, _ = while_loop(lambda loop: (wanted & ~loop[1]).any(), add_columns, first)
        block = Dense(xp.where(used[:, None] & used[None, :], block, 0))
        new = Submatrix(block, indices, set_at(xp.zeros_like(old.members), indices, used))
        return new, _Columns(new, point)

    def restore(self, x: Array, state: Any) -> tuple[Product, Quadratic]:
        if not self.problem.on_host:
            return super().restore(x, state.submatrix)

        def hessian(v: Array) -> Array:  # The few products are not worth a program of their own.
            return self.curvature.products(x, np.tile(v, (_NEW_COLUMNS, 1)))[0]

        return hessian, state.submatrix

    def gives_up(self, point: Point, quadratic: Quadratic) -> Array:
        return xp.isneginf(self._relative_slack(point)).sum() >= self.capacity

    def _slots(self, point: Point) -> Array:
        return namespace(point).arange(self.capacity, dtype=np.int32)

    def _relative_slack(self, point: Point) -> Array:
        region = self.problem.region
        assert region is not None
        slack = region.slack(point.x, point.gradient) / positive(region.rate)
        return xp.where(region.free(point.x) | (region.rate == 0), -np.inf, slack)

    def _still_predicts(self, state: _Columns, point: Point) -> Array:
        """Whether the last step changed the gradient as the matrix predicts."""
        old, before = state
        scale = xp.where(old.members, positive(old.diagonal) ** -0.5, 0)
        change = point.gradient - before.gradient
        error = norm(scale * (change - old.product(point.x - before.x)))
        roundoff = self.problem.default_tol * norm(scale * old.abs_matvec(point.x))
        return error <= _MOST_DRIFT * norm(scale * change) + roundoff
