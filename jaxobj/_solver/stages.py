"""A fit from start to verdict. It tries the cheapest form of the curvature first."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxobj._core.derivatives import with_slopes
from jaxobj._core.progress import Progress
from jaxobj._solver.backend import ZERO, Array, select, when, xp
from jaxobj._solver.curvature import Curvature, fisher_is_kl
from jaxobj._solver.implicit import differentiable
from jaxobj._solver.kinked import rounds
from jaxobj._solver.kinked.model import count_kinks
from jaxobj._solver.kronecker import Kronecker
from jaxobj._solver.loop import Method, Stage, descend
from jaxobj._solver.newton import Newton
from jaxobj._solver.problem import Problem
from jaxobj._solver.quadratic import DENSE_LIMIT, ConvexHessian, Dense, MatrixFree
from jaxobj._solver.status import Status
from jaxobj._solver.verdict import Report, judge
from jaxobj._solver.working_set import NEW_COLUMNS, WorkingSet

MAX_STEPS = 20_000
"""The slowest of NIST's problems takes about 6,000."""

_WORKING_SETS = 256, 1024  # The first one's factorisation costs about a gradient of a wide problem.
_COSTLY_SIZE, _COSTLY_WORK = 256, 1e8  # Above these parameters and rows·parameters², try products,
_TRIAL_STEPS, _TRIAL_PRODUCTS = 20, 100  # until they have cost as much as the matrices would.
_CONVEX_STEPS = 200  # Newton's method on a convex objective seldom takes a quarter of these.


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
        """The verdict of the first shortcut that converges, or else of the general stage."""
        zeros, unknown = xp.zeros_like(start), np.int32(Status.OUT_OF_STEPS)
        first = report = Report(start, ZERO, xp.full_like(start[0], np.inf), unknown, zeros, zeros)
        for stage in self._shortcuts(zeros) if isinstance(self.method, Newton) else []:
            run = functools.partial(self._run, stage, report, explain_failure=False)
            report = when(report.status != Status.CONVERGED, run, report)
            if isinstance(stage.form, ConvexHessian):  # If it failed, Fisher's steps start afresh.
                report = select(report.status == Status.CONVERGED, report, first)
        run = functools.partial(self._run_general, report)
        return self._finish(when(report.status != Status.CONVERGED, run, report))

    def solve_with_derivatives(self) -> Report:
        """While tracing, `x` gets the minimiser's derivatives, or NaN ones if there is none."""
        if isinstance(self.method, Newton) and count_kinks(self.problem):
            return self._finish(rounds.solve(self.problem, self.max_steps, self.tol, self.bar))
        if self.problem.on_host:
            return self.solve(self.problem.start)

        def solve(start: Array) -> tuple[Array, Array]:
            x, *figures = self.solve(start)[:4]
            return x, jnp.stack([figure.astype(x.dtype) for figure in figures])

        x, figures = differentiable(self.problem, solve)
        steps, residual, status = lax.stop_gradient(figures)
        x = with_slopes(x, (x, jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)))
        return Report(x, steps.astype(int), residual, status.astype(int), None, None)

    def _finish(self, report: Report) -> Report:
        """A point at which the objective reads replaced padding solves another problem."""
        self.bar.close(report.steps, report.residual)
        is_misread = self.problem.reads_padding(report.x)
        return report._replace(
            status=select(is_misread, np.int32(Status.NOT_FINITE), report.status)
        )

    def _run(self, stage: Stage, before: Report, explain_failure: bool) -> Report:
        stop = descend(self.method, stage, before.x, before.steps, self.tol, self.bar)
        return judge(stage.curvature._replace(fisher=False), stop, self.tol, explain_failure)

    def _run_general(self, before: Report) -> Report:
        problem, zeros = self.problem, xp.zeros_like(self.problem.start)
        form = Dense(xp.diag(zeros)) if problem.size <= DENSE_LIMIT else MatrixFree(zeros)
        stage = Stage(form, Curvature(problem, problem.ask(fisher_is_kl)), self.max_steps)
        return self._run(stage, before, explain_failure=True)

    def _shortcuts(self, zeros: Array) -> list[Stage]:
        """Stages that are faster, if they converge."""
        problem, size, most = self.problem, self.problem.size, self.max_steps
        hessian = Curvature(problem, fisher=False)
        # Each traced stage costs its compilation, even if it never runs.
        capacities = [n for n in _WORKING_SETS[: 2 if problem.on_host else 1] if size > 2 * n]
        if capacities and problem.has_l1_terms:
            columns = hessian._replace(block=NEW_COLUMNS)
            return [Stage(WorkingSet.empty(zeros, n), columns, most) for n in capacities]
        is_costly = size > _COSTLY_SIZE and problem.flat.rows * size**2 > _COSTLY_WORK
        factors = Kronecker.of(problem.flat, zeros) if is_costly else None
        if is_costly and (size <= DENSE_LIMIT or factors):
            trial = MatrixFree(zeros, factors, _TRIAL_PRODUCTS)
            return [Stage(trial, hessian, xp.minimum(most, _TRIAL_STEPS))]
        if problem.on_host and size <= DENSE_LIMIT:  # The verdict compiles the Hessian anyway.
            return [Stage(ConvexHessian(xp.diag(zeros)), hessian, xp.minimum(most, _CONVEX_STEPS))]
        return []
