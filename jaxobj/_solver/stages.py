"""A fit from start to verdict. It tries the cheapest form of the curvature first."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxobj._core.derivatives import with_slopes
from jaxobj._core.progress import Progress
from jaxobj._solver.backend import ZERO, Array, first_that_holds, select, when, xp
from jaxobj._solver.curvature import Curvature, is_robust
from jaxobj._solver.forms import DENSE_LIMIT, ConvexMatrix, Form, Matrix, Products, WorkingSet
from jaxobj._solver.implicit import differentiable, refusing_derivatives
from jaxobj._solver.inspection import Inspection
from jaxobj._solver.kinked import rounds
from jaxobj._solver.kinked.model import count_kinks, relax
from jaxobj._solver.kinked.rows import Relaxation
from jaxobj._solver.loop import Method, Stop, descend
from jaxobj._solver.newton import Newton
from jaxobj._solver.problem import Problem
from jaxobj._solver.status import Status
from jaxobj._solver.verdict import examine, is_certain

MAX_STEPS = 20_000
"""The slowest of NIST's problems takes about 6,000."""

_WORKING_SETS = 256, 1024  # The first one's factorisation costs about a gradient of a wide problem.
_COSTLY_SIZE, _COSTLY_WORK = 256, 1e8  # Above these parameters and rows·parameters², try products,
_TRIAL_STEPS, _TRIAL_PRODUCTS = 20, 100  # until they have cost as much as the matrices would.
_CONVEX_STEPS = 200  # Newton's method on a convex objective seldom takes a quarter of these.
_ROBUST_STEPS = 5000  # With a tiny scale it needs more, as it finds the rows near 0 one by one.
_NO_DERIVATIVE = (
    "A fit of a likelihood with kinks has no derivative here: its minimiser jumps, or stands "
    "still, as the rows on the kinks change. Use a smooth family such as Huber or Logistic, or "
    "compare fits with jax.vmap."
)


class Report(NamedTuple):
    """Where a fit stands."""

    x: Array
    steps: Array
    residual: Array
    status: Array
    blame: Array  # each coordinate's part in a failure
    diagonal: Array  # of the curvature
    relaxation: Relaxation | None = None  # of a likelihood with kinks


class Solver:
    """Fits a problem, or others that differ from it only in their values."""

    def __init__(
        self,
        problem: Problem,
        max_steps: Array = MAX_STEPS,
        tol: Array | None = None,
        method: Callable[[Problem, Array], Method] = Newton,
        progress: bool = False,
    ) -> None:
        self.problem, self.bar = problem, Progress(progress, "residual", None)
        self.tol = xp.full_like(problem.start[0], problem.default_tol if tol is None else tol)
        self.max_steps, self.method = xp.int32(max_steps), method(problem, self.tol)

    def solve(self, start: Array) -> Report:
        """The verdict of the first stage that converges, or else of the last."""
        zeros, unknown = xp.zeros_like(start), np.int32(Status.OUT_OF_STEPS)
        first = Report(start, ZERO, xp.full_like(start[0], np.inf), unknown, zeros, zeros)
        report, stages = first, self._stages()
        for form, max_steps in stages:
            is_last = form is stages[-1][0]
            stage = functools.partial(self._run_stage, form, report, max_steps, is_last)
            report = when(report.status != Status.CONVERGED, stage, report)
            if isinstance(form, ConvexMatrix):  # If it failed, Fisher's steps start afresh.
                report = select(report.status == Status.CONVERGED, report, first)
        return self._finish(report)

    def solve_with_derivatives(self) -> Report:
        """While tracing, `x` gets the minimiser's derivatives, or NaN ones if there is none."""
        if isinstance(self.method, Newton) and count_kinks(self.problem):
            return self._solve_kinked(refusing_derivatives(self.problem, _NO_DERIVATIVE))
        if self.problem.on_host:
            return self.solve(self.problem.start)

        def solve(start: Array) -> tuple[Array, Array]:
            x, *figures = self.solve(start)[:4]
            return x, jnp.stack([figure.astype(x.dtype) for figure in figures])

        x, figures = differentiable(self.problem, solve)
        steps, residual, status = lax.stop_gradient(figures)
        x = with_slopes(x, (x, jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)))
        return Report(x, steps.astype(int), residual, status.astype(int), None, None)

    def judge(self, form: Form, stop: Stop, explain_failure: bool = True) -> Report:
        """The verdict on the point at which a loop stopped."""
        at = Inspection(form, stop, self.tol)
        wanted = ~is_certain(at) & (explain_failure | (stop.status == Status.CONVERGED))
        status, blame = when(wanted, lambda: examine(at), (stop.status, xp.zeros_like(at.point.x)))
        residual = xp.where(status == Status.NOT_FINITE, np.inf, stop.assessment.residual)
        return Report(at.point.x, stop.steps, residual, status, blame, at.quadratic.diagonal)

    def _solve_kinked(self, start: Array) -> Report:
        model, stop = rounds.descend(self.problem, start, self.max_steps, self.tol, self.bar)
        relaxation, matrix, downwards = model.stand_in()
        smooth = relax(self.problem, relaxation)
        stop = stop._replace(point=smooth.point(model.x), curvature=matrix)
        report = self.judge(Matrix(Curvature(smooth, fisher=False)), stop)
        is_converged = report.status == Status.CONVERGED
        outcomes = {
            Status.SADDLE: is_converged & downwards.any(),
            Status.ILL_CONDITIONED: is_converged & model.scale_is_roundoff,
        }
        blame = xp.where(outcomes[Status.SADDLE], downwards, report.blame)
        report = report._replace(status=first_that_holds(outcomes, report.status), blame=blame)
        return self._finish(report._replace(relaxation=model.relaxation()))

    def _finish(self, report: Report) -> Report:
        """A point at which the objective reads replaced padding solves another problem."""
        self.bar.close(report.steps, report.residual)
        is_misread = self.problem.reads_padding(report.x)
        return report._replace(
            status=select(is_misread, np.int32(Status.NOT_FINITE), report.status)
        )

    def _run_stage(self, form: Form, before: Report, max_steps: Array, is_last: bool) -> Report:
        stop = descend(self.method, form, before.x, before.steps, max_steps, self.tol, self.bar)
        return self.judge(form, stop, explain_failure=is_last)

    def _stages(self) -> list[tuple[Form, Array]]:
        """Each form to try, and the step at which it gives up."""
        problem, size, most = self.problem, self.problem.size, self.max_steps
        curvature, hessian = Curvature(problem), Curvature(problem, fisher=False)
        last = (Matrix if size <= DENSE_LIMIT else Products)(curvature), most
        if not isinstance(self.method, Newton):
            return [last]
        if problem.has_l1_terms:  # Each traced stage costs its compilation, even if it never runs.
            capacities = [x for x in _WORKING_SETS[: 2 if problem.on_host else 1] if size > 2 * x]
            if capacities:
                return [*((WorkingSet(hessian, x), most) for x in capacities), last]
        if _COSTLY_SIZE < size <= DENSE_LIMIT and problem.flat.rows * size**2 > _COSTLY_WORK:
            return [(Products(hessian, _TRIAL_PRODUCTS), xp.minimum(most, _TRIAL_STEPS)), last]
        # A robust family's Fisher matrix is far too large where its scale is too small.
        if problem.ask(is_robust):
            convex = ConvexMatrix(hessian), xp.minimum(most, _ROBUST_STEPS)
            return [convex, last] if size <= DENSE_LIMIT else [(Products(hessian), most)]
        if problem.on_host and size <= DENSE_LIMIT:  # The verdict compiles the Hessian anyway.
            return [(ConvexMatrix(hessian), xp.minimum(most, _CONVEX_STEPS)), last]
        return [last]
