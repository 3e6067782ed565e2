"""The curvature of a wide L1 fit: only the rows and columns of the coordinates that matter."""

from typing import Self

import numpy as np

from jaxobj._solver.backend import ZERO, Array, namespace, norm, set_at, while_loop, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.krylov import Product, positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense, Quadratic

NEW_COLUMNS = 32
"""So many are measured at once. They cost about two gradients, as the data are read as often."""

_MOST_DRIFT = 0.03  # A matrix that is off by this share still shrinks the error 30 times a step.


class WorkingSet(Quadratic):
    """The free coordinates, and those nearest to becoming free. A step holds the others still.

    A column is measured once, and kept for as long as the matrix predicts how the gradient changes.
    """

    def __init__(self, block: Dense, indices: Array, members: Array, point: Point) -> None:
        self.block = block  # It is 0 in the slots that are not in use.
        self.indices = indices  # the coordinate in each slot
        self.members = members
        self.point = point  # where it was last measured

    @classmethod
    def empty(cls, x: Array, capacity: int) -> Self:
        zeros, slots = xp.zeros_like(x), namespace(x).arange(capacity, dtype=np.int32)
        return cls(Dense(xp.diag(zeros[:capacity])), slots, zeros > 0, Point(x, zeros[0], zeros))

    def measured(self, curvature: Curvature, point: Point, rough: Array, seed: Array) -> Self:
        problem, capacity = curvature.problem, len(self.indices)
        slots, slack = namespace(point).arange(capacity, dtype=np.int32), _slack(problem, point)
        indices = xp.argsort(slack, stable=True)[:capacity].astype(np.int32)
        slack, free = slack[indices], xp.isneginf(slack).sum()
        kept = self.members[indices] & self._still_predicts(problem, point)
        places = set_at(xp.zeros_like(point.x, np.int32), self.indices, slots)[indices]
        # The set may double in a round. Roundoff may be all that pins a coordinate with no slack.
        wanted = (slack < problem.eps**0.5) & (slots < free + xp.maximum(free, NEW_COLUMNS))
        order = xp.argsort(xp.where(kept, 2, xp.where(wanted, 0, 1)), stable=True)
        blank = xp.zeros_like(point.x, shape=(NEW_COLUMNS, point.x.size))

        def add_columns(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            block, used, done = loop
            new = order[xp.minimum(done + slots[:NEW_COLUMNS], capacity - 1)]
            units = set_at(blank, (slots[:NEW_COLUMNS], indices[new]), 1)
            rows = curvature.products(point.x, units)[:, indices]
            block = set_at(set_at(block, new, rows), (slice(None), new), rows.T)
            return block, set_at(used, new, True), done + NEW_COLUMNS

        first = self.block.stored[places][:, places], kept, ZERO
        block, used, _ = while_loop(lambda loop: (wanted & ~loop[1]).any(), add_columns, first)
        block = Dense(xp.where(used[:, None] & used[None, :], block, 0))
        return type(self)(block, indices, set_at(xp.zeros_like(self.members), indices, used), point)

    def gives_up(self, problem: Problem, point: Point) -> Array:
        return xp.isneginf(_slack(problem, point)).sum() >= len(self.indices)

    @property
    def diagonal(self) -> Array:
        return self._spread(self.block.diagonal)

    @property
    def is_finite(self) -> Array:
        return self.block.is_finite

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

    def _still_predicts(self, problem: Problem, point: Point) -> Array:
        """Whether the last step changed the gradient as the matrix predicts."""
        scale = xp.where(self.members, positive(self.diagonal) ** -0.5, 0)
        change = point.gradient - self.point.gradient
        error = norm(scale * (change - self.product(point.x - self.point.x)))
        roundoff = problem.default_tol * norm(scale * self.abs_matvec(point.x))
        return error <= _MOST_DRIFT * norm(scale * change) + roundoff


def _slack(problem: Problem, point: Point) -> Array:
    """How far each coordinate is from leaving its kink, relative to its rate; −∞ if it is free."""
    region = problem.region
    assert region is not None
    slack = region.slack(point.x, point.gradient) / positive(region.rate)
    return xp.where(region.free(point.x) | (region.rate == 0), -np.inf, slack)
