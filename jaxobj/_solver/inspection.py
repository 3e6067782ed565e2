"""What the verdict knows about the last point: the Hessian's weakest direction, and the error.

All of it uses the true Hessian, since the Fisher matrix sees neither a saddle nor a kink.
Curvatures are in units that give the matrix a diagonal of 1.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, norm, repeat, when, while_loop, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.krylov import Solve, positive
from jaxobj._solver.loop import Stop
from jaxobj._solver.probes import Probes, Profile
from jaxobj._solver.quadratic import ScaledHessian
from jaxobj._solver.stationarity import GRADIENT_ROUNDOFF, SIGNIFICANT, allowed_error, attainable
from jaxobj._solver.status import Status

UNSEEN = 1e-4
"""A random vector has less than this in a given direction once in ten thousand draws."""
REFINEMENTS = 12
"""Each at least halves a vector's part in directions that are not singular: to `UNSEEN` in all."""

_SAMPLES, _JITTER = 4, 32  # So many points, this many eps apart, round differently from each other.


class Weakest(NamedTuple):
    """The state of an inverse iteration for the eigenvector of the smallest eigenvalue."""

    direction: Array
    remainder: Array  # the norm of what is left of the random vector
    curvature: Array
    null_rounds: Array = ZERO  # rounds in a row whose product was nothing but roundoff
    rounds: Array = ZERO

    @property
    def is_singular(self) -> Array:
        """Whether the curvature in the direction is below the shift, or negative."""
        return ~(self.remainder <= UNSEEN)

    @property
    def is_null(self) -> Array:
        """Whether the Hessian is 0 in the direction, to roundoff."""
        return self.null_rounds > 1


class Inspection:
    """Each property is worked out when a check first asks for it."""

    def __init__(self, hessian: Curvature, stop: Stop, tol: Array) -> None:
        self.problem, self.stop, self.point, self.tol = hessian.problem, stop, stop.point, tol
        problem, x, found = hessian.problem, stop.point.x, stop.assessment
        free = problem.free(x)
        if problem.region is not None:  # A coordinate that only roundoff may be pinning is free.
            doubt = (GRADIENT_ROUNDOFF * problem.eps + found.residual) * found.gradient_scale
            free = free | (problem.region.slack(x, stop.point.gradient) <= doubt)
        product = hessian.product(x)
        self.quadratic = stop.quadratic.with_product(lambda: product)
        self.system = ScaledHessian(product, self.quadratic, free)
        self.probes = Probes(problem, stop.point, self.quadratic)
        self.shift = 4 * problem.least_damping
        """A curvature below this is lost in the matrix's roundoff."""
        self.is_float64 = problem.eps <= float(np.finfo(np.float64).eps)
        stopped = stop.status
        self.is_stationary = (stopped == Status.CONVERGED) | (stopped == Status.ILL_CONDITIONED)

    @cached_property
    def solve(self) -> Solve:
        return self.system.solver(self.shift, UNSEEN)

    @cached_property
    def weakest(self) -> Weakest:
        """Inverse iteration for the eigenvector of the smallest eigenvalue.

        Each round is v − (H + shift)⁻¹·H·v. However badly the systems are solved, that keeps the
        vector's part in a singular direction.
        """
        system, solve, eps = self.system, self.solve, self.problem.eps

        def iterate(old: Weakest) -> Weakest:
            image = system.product(old.direction)
            is_null = norm(image) <= GRADIENT_ROUNDOFF * eps
            accuracy = attainable(self.problem, UNSEEN, norm(image))
            rest = old.direction - solve(image, accuracy).solution
            size = norm(rest)
            return Weakest(
                xp.where(size > 0, rest / size, old.direction),
                old.remainder * size,
                (old.direction * image).sum(),
                xp.where(is_null, old.null_rounds + 1, 0),
                old.rounds + 1,
            )

        def unfinished(state: Weakest) -> Array:
            return (state.remainder > UNSEEN) & ~state.is_null & (state.rounds < REFINEMENTS)

        wanted = self.stop.status != Status.NOT_FINITE
        if self.quadratic.is_iterative:  # It is too costly just to name a failure.
            wanted = self.is_stationary
        start = xp.where(wanted, system.random(0), 0)
        size = norm(start)
        first = Weakest(start / positive(size), size, xp.ones_like(size))
        return while_loop(unfinished, iterate, first)

    @cached_property
    def weak_direction(self) -> Array:
        """The weakest direction, in the parameters' own units."""
        return self.system.scale * self.weakest.direction

    @cached_property
    def may_be_symmetry(self) -> Array:
        """Whether the weakest curvature is as small as along a level, curved valley.

        In float32 many a valley with one lowest point looks like that, so none counts.
        """
        return (self.weakest.curvature < SIGNIFICANT * self.problem.default_tol) & self.is_float64

    @cached_property
    def profile(self) -> Profile:
        """The objective's shape along the weakest direction. It is tried only if that is weak."""
        is_faint = self.weakest.curvature < SIGNIFICANT * self.shift
        wanted = self.weakest.is_singular | self.may_be_symmetry | is_faint
        return self.probes.profile(self.weak_direction, wanted)

    @cached_property
    def falls_beyond(self) -> Array:
        return self.probes.falls_beyond(self.stop.assessment, self.is_stationary)

    @cached_property
    def allowed_error(self) -> Array:
        return allowed_error(self.problem, self.point, self.quadratic.diagonal, self.tol)

    @cached_property
    def plateau(self) -> Array:
        """Each coordinate's share in a plateau that runs to infinity."""
        unsettled = abs(self.stop.assessment.step) > self.allowed_error
        is_redundant = self.is_stationary & self.weakest.is_null & self.profile.is_flat
        return self.probes.plateau(unsettled, self.stop.assessment.is_stationary, is_redundant)

    @cached_property
    def l1_terms_are_level(self) -> Array:
        """Whether the L1 terms are constant along the weakest direction, from their own rates."""
        if (region := self.problem.region) is None:
            return np.True_
        each = self._l1_gradient() * self.weak_direction
        largest = region.rate.max() * abs(self.weak_direction).max()
        return abs(each.sum()) <= self.problem.default_tol * (abs(each).sum() + largest)

    @cached_property
    def relative_error(self) -> Array:
        """Each coordinate's distance from the minimiser, over the allowed one.

        The part along flat directions is left out. Newton's steps from several points a few ulps
        apart differ by what roundoff does to the gradient, so they show the error that the last
        step alone cannot.
        """
        problem, system, solve, x = self.problem, self.system, self.solve, self.point.x
        is_singular, curvature = self.weakest.is_singular, self.weakest.curvature
        # The shift shortens the error's weakest part by this much.
        stretch = 1 + self.shift / xp.maximum(curvature, self.shift)
        allowed = self.allowed_error  # If it were first cached inside a loop, a tracer would leak.
        jitter = _JITTER * problem.eps * xp.where(problem.free(x), x, 0)

        def worst(seed: Array, so_far: Array) -> Array:
            near = problem.point(problem.inside(x + jitter * system.random(seed + 2)))
            gradient = near.gradient + self._l1_gradient()

            # Each further solve leaves a hundredth at most of the part along a flat direction.
            def project(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                image = system.hessian(state[0])
                found = solve(system.scale * xp.where(state[2] == 0, gradient - image, image))
                return system.scale * found.solution, state[1] & found.solved, state[2] + 1

            def unfinished(state: tuple[Array, Array, Array]) -> Array:
                may_shrink = is_singular & (stretch * abs(state[0]) > allowed).any()
                return state[2] < 1 + 3 * may_shrink

            error, solved, _ = while_loop(unfinished, project, (near.x - x, np.True_, ZERO))
            return xp.maximum(so_far, xp.where(solved, abs(error), np.inf))

        # For a singular Hessian in float64, the verdict rests on the profile alone.
        wanted = self.is_stationary & ~(is_singular & self.is_float64)
        unknown = xp.full_like(x, np.inf)
        error = when(wanted, lambda: repeat(_SAMPLES, worst, xp.zeros_like(x)), unknown)
        return stretch * error / allowed

    def _l1_gradient(self) -> Array:
        region, (x, _, gradient) = self.problem.region, self.point
        return 0.0 if region is None else region.rate * region.side(x, gradient)
