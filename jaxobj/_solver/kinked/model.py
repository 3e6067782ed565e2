"""A kinked objective near one point: its residuals' Jacobian, and its Lagrangian."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._solver.backend import Array, namespace, norm, xp
from jaxobj._solver.curvature import Curvature, as_matrix
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.kinked import rows
from jaxobj._solver.kinked.interior_point import Jacobian, Terms
from jaxobj._solver.kinked.rows import Linearization, Relaxation
from jaxobj._solver.krylov import positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense
from jaxobj._solver.stationarity import ACCURACY


def count_kinks(problem: Problem) -> int:
    """How many kinked terms the likelihood has, if the parameters move any of their residuals."""
    return problem.ask(rows.survey)[0] if problem.scores_kinked_family else 0


def linearize(problem: Problem, x: Array) -> Linearization:
    """The objective at `x`."""
    return problem.call(rows.linearize, x, count=count_kinks(problem))


def relax(problem: Problem, relaxation: Relaxation | None) -> Problem:
    """The smooth problem that a relaxation makes of a kinked one."""
    if relaxation is None:
        return problem
    return problem.with_flat(rows.relaxed(problem.flat, problem.send(relaxation)))


def is_on_kink(share: Array, eps: float) -> Array:
    """Whether a row's multiplier lies strictly between its two limits."""
    return xp.minimum(share, 1 - share) > eps**0.5


class Model:
    """The kinked objective near `x`, given a `share` for each row's multiplier."""

    def __init__(self, problem: Problem, x: Array, at: Linearization, share: Array) -> None:
        self.problem, self.x, self.at, self.share = problem, x, at, share
        self._pullback, live = problem.run(rows.residual_pullback, x), at.weights > 0
        self.weights = xp.where(live, at.weights, 0)
        self.rate = xp.where(live, (at.rows.below + at.rows.above) / 2, 1)
        cost, size = (self._mean(self.rate * abs(a)) for a in (at.rows.residual, at.rows.size))
        self.unit = positive(cost + problem.eps**0.5 * size)
        """The cost of a typical row, without its weight."""
        self.row_cost = self.unit * positive(self._mean(self.weights))
        self.scale_is_roundoff = (problem.eps * size > ACCURACY) & problem.ask(rows.survey)[1]
        """Whether a learned scale is lost in the residuals' roundoff, as after an exact fit."""
        self.stiffness = self.weights * self.rate**2 / self.unit
        """The curvature that a row has on average, over many kinks."""
        self.data_matrix = self.normal_matrix(self.stiffness)
        multiplier = xp.where(live, self.weights * at.rows.derivative(share), 0)
        self.point = Point(x, at.value, at.gradient + self.rmatvec(multiplier))
        """With the gradient of the Lagrangian."""

    def matvec(self, v: Array) -> Array:
        return self.problem.call(_matvec, self._pullback, v, self.weights)

    def rmatvec(self, u: Array) -> Array:
        return self.problem.call(_rmatvec, self._pullback, u)

    def normal_matrix(self, stiffness: Array) -> Array:
        return self.problem.call(_normal_matrix, self._pullback, stiffness)

    def relaxation(self, stiffness: Array = 0.0, coupling: Array = np.True_) -> Relaxation:
        """By default, that of the Lagrangian."""
        unweighted = stiffness / positive(self.weights)
        return Relaxation(self.share, self.at.rows.residual, unweighted, coupling)

    def hessians(self, coupling: Array) -> tuple[Array, Array]:
        """That of the Lagrangian, and the same with its negative eigenvalues set to 0."""
        lagrangian = relax(self.problem, self.relaxation(coupling=coupling))
        hessian = Curvature(lagrangian, fisher=False).matrix(self.x)
        sizes = Dense(hessian + self.data_matrix).damping_scale + self.data_matrix.diagonal()
        scale = xp.sqrt(positive(sizes))
        values, vectors = _scaled_eigh(hessian, 1 / scale)
        vectors = scale[:, None] * vectors
        return hessian, hessian - (vectors * xp.minimum(values, 0)[None]) @ vectors.T

    def gap(self) -> Array:
        """How far the multipliers are from subgradients, in typical rows' costs.

        A multiplier may be anything only for a residual that is 0, to within its roundoff.
        """
        residual, terms = self.at.rows.residual, self.x * xp.sqrt(abs(self.data_matrix.diagonal()))
        sizes = self.rate * self.at.rows.size
        sizes += norm(terms) * xp.sqrt(self.unit / positive(self.weights.sum()))
        beyond = xp.maximum(self.rate * abs(residual) - 16 * self.problem.eps * sizes, 0)
        wrong = xp.where(residual > 0, 1 - self.share, self.share)
        return self._mean(wrong * beyond) * self.weights.sum() / self.row_cost

    def stand_in(self) -> tuple[Relaxation, Dense, Array]:
        """A smooth objective that is stationary where this one is, and about its Hessian.

        Its stiffness would hide a saddle. So the last result is a direction that keeps the rows on
        their kinks and curves downwards, or zeros if there is none.
        """
        problem, root_eps = self.problem, self.problem.eps**0.5
        hessian, convex = self.hessians(np.True_)
        scale = positive((self.data_matrix + convex).diagonal()) ** -0.5
        scale = xp.where(problem.free(self.x), scale, 0)
        # The few rows on their kinks are made as stiff as all the rows together.
        pinning = is_on_kink(self.share, problem.eps) * self.stiffness
        pinning *= self.share.size / problem.size
        pinned = self.normal_matrix(pinning)
        values, vectors = _scaled_eigh(hessian + pinned / root_eps, scale)
        curves_down = values[0] < -30 * root_eps * xp.maximum(root_eps * values[-1], 1)
        # Pinning must also outweigh any negative curvature that only leaving a kink would meet.
        is_indefinite = _scaled_eigh(hessian + self.data_matrix / 2, scale)[0][0] < -root_eps
        extra = 100 * is_indefinite.astype(scale.dtype)
        matrix = Dense(self.data_matrix + convex + extra * pinned)
        relaxation = self.relaxation(self.stiffness + extra * pinning)
        return relaxation, matrix, xp.where(curves_down, vectors[:, 0], 0)

    def subproblem(self, diagonal: Array) -> tuple[Terms, Jacobian]:
        """The likelihood's rows, then one for each coordinate's L1 term, lower and upper bound."""
        (residual, below, above, _), weights = self.at.rows, self.weights
        parts = residual, weights * below, weights * above, weights * self.unit
        terms = Terms._make([*(xp.where(weights > 0, x, 0) for x in parts), self.unit / self.rate])
        if (region := self.problem.region) is None:
            return terms, Jacobian(self.matvec, self.rmatvec, self.normal_matrix)
        x, count, width = self.x, weights.size, region.upper - region.lower
        length = xp.sqrt(self.row_cost / diagonal)
        length = xp.where(width > 0, xp.minimum(length, width), length)

        def bound(distance: Array) -> Terms:
            exists = xp.isfinite(distance)
            parts = xp.where(exists, distance, 0), xp.full_like(x, np.inf), xp.zeros_like(x)
            return Terms(*parts, exists * self.row_cost, length)

        def rmatvec(u: Array) -> Array:
            l1, lower, upper = u[count:].reshape(3, -1)
            return self.rmatvec(u[:count]) + l1 + lower - upper

        def normal_matrix(stiffness: Array) -> Array:
            own = stiffness[count:].reshape(3, -1).sum(0)
            return self.normal_matrix(stiffness[:count]) + xp.diag(own)

        rate = region.rate
        l1 = Terms(x - region.center, rate, rate, (rate > 0) * self.row_cost, length)
        groups = terms, l1, bound(x - region.lower), bound(region.upper - x)
        return Terms(*(xp.concatenate(parts) for parts in zip(*groups, strict=True))), Jacobian(
            lambda v: xp.concatenate([self.matvec(v), v, v, -v]), rmatvec, normal_matrix
        )

    def _mean(self, each: Array) -> Array:
        total = xp.where(self.weights > 0, self.weights * each, 0).sum()
        return total / positive(self.weights.sum())


def _scaled_eigh(matrix: Array, scale: Array) -> tuple[Array, Array]:
    scaled = scale[:, None] * matrix * scale[None, :]
    return namespace(scaled).linalg.eigh(xp.where(xp.isfinite(scaled), scaled, 0))


def _rmatvec(_: FlatObjective, pullback: Any, u: Array) -> Array:
    return pullback(u)[0]


def _matvec(_: FlatObjective, pullback: Any, v: Array, weights: Array) -> Array:
    return jnp.where(weights > 0, jax.linear_transpose(pullback, weights)((v,))[0], 0)


def _normal_matrix(flat: FlatObjective, pullback: Any, stiffness: Array) -> Array:
    def product(v: Array) -> Array:
        return pullback(stiffness * _matvec(flat, pullback, v, stiffness))[0]

    return as_matrix(product, jnp.zeros(flat.layout.size, stiffness.dtype), stiffness.size)
