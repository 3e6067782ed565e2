"""The solver from start to verdict: the cheapest form of the curvature first.

A plain call compiles each stage only when it is reached. Under a transformation, the stages are
branches of one program.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxobj._core import compilation
from jaxobj._core.branches import any_in_batch
from jaxobj._core.compilation import Trace
from jaxobj._core.derivatives import with_slopes
from jaxobj._core.programs import entries
from jaxobj._core.progress import Progress
from jaxobj._core.trees import floating
from jaxobj._core.types import PyTree
from jaxobj._curvature.fisher import has_fisher
from jaxobj._curvature.krylov import equilibrate
from jaxobj._curvature.problem import Bounds, Problem
from jaxobj._curvature.products import Curvature, exact_products
from jaxobj._curvature.quadratic import MatrixFree, Scaled
from jaxobj._curvature.witness import witness
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.first_order import FirstOrder, rehearse
from jaxobj.fit._solver.implicit import differentiable
from jaxobj.fit._solver.loop import RUNNING, Stop, run
from jaxobj.fit._solver.newton import Newton
from jaxobj.fit._solver.status import Status
from jaxobj.fit._solver.verdict import certify, examine
from jaxobj.fit._solver.working_set import solve_in_rounds
from jaxobj.objectives.objective import Objective


class Task(NamedTuple):
    """The arguments of a fit."""

    params: PyTree
    objective: Objective
    data: tuple[Any, ...]
    weights: Array | None
    bounds: Bounds | None
    optimizer: optax.GradientTransformation | None
    max_steps: Any
    tol: Any


class Report(NamedTuple):
    """Where a fit stands."""

    x: Any  # the flat parameters, or `None` for the start
    steps: Any
    residual: Any
    status: Any
    blame: Any  # each coordinate's part in a failure


class Form(enum.Enum):
    """How a stage holds the curvature."""

    WORKING_SET = enum.auto()
    TRIAL = enum.auto()  # products, on a budget, where a matrix is possible but costly
    PRODUCTS = enum.auto()
    MATRIX = enum.auto()

    @property
    def iterations(self) -> int | None:
        """The products that a step may take, or `None` with a matrix."""
        return {Form.TRIAL: limits.TRIAL_ITERATIONS, Form.PRODUCTS: limits.ITERATIONS}.get(self)


def forms(task: Task, kinked: bool) -> list[Form]:
    """The forms to try, in order."""
    pairs = zip(jax.tree.leaves(task.params), floating(task.params), strict=True)
    size = sum(np.size(x) for x, moved in pairs if moved)
    rows = max((len(x) for x in jax.tree.leaves(task.data) if np.ndim(x)), default=1)
    last = Form.MATRIX if size <= limits.DENSE_LIMIT else Form.PRODUCTS
    if task.optimizer is not None:
        return [last]
    if kinked and size > 2 * limits.WORKING_SET:
        return [Form.WORKING_SET, last]
    costly = size > limits.COSTLY_SIZE and rows * size**2 > limits.COSTLY_WORK
    return [Form.TRIAL, last] if costly and last is Form.MATRIX else [last]


class Solver:
    """The stages of one task, while they are traced."""

    def __init__(self, task: Task, progress: bool) -> None:
        self.task, self.bar = task, Progress(progress, "residual", None)
        self.problem = Problem(task.objective, task.params, task.data, task.weights, task.bounds)
        tol = limits.default_tol(self.problem.eps) if task.tol is None else task.tol
        self.tol = jnp.asarray(tol, self.problem.start.dtype)

    def descend(self, form: Form, x: Array | None, steps: Array) -> tuple[Report, Stop | None]:
        """Takes steps. The status is `RUNNING` unless the point is certain to be the minimiser."""
        problem, start = self.problem, self.problem.start if x is None else x
        fisher = has_fisher(problem)

        def loop(part: Problem, start: Array, steps: Array) -> Stop:
            optimizer, most = self.task.optimizer, jnp.int32(self.task.max_steps)
            method = Newton(part, self.tol) if optimizer is None else FirstOrder(part, optimizer)
            curvature = Curvature(part, fisher)
            if form is Form.TRIAL:
                most = jnp.minimum(most, limits.TRIAL_STEPS * _is_easy(curvature, start))
            return run(method, curvature, form.iterations, start, steps, most, self.tol, self.bar)

        confirm = functools.partial(certify, iterations=form.iterations, tol=self.tol)
        if form is Form.WORKING_SET:
            point, steps, residual, certified, *_ = solve_in_rounds(
                problem, start, steps, lambda part, steps: loop(part, part.start, steps), confirm
            )
            stop = None
        else:
            stop = loop(problem, start, steps)
            point, steps, certified = stop.point, stop.steps, confirm(problem, stop)
            residual = jnp.where(stop.status == Status.NOT_FINITE, jnp.inf, stop.found.residual)
        self.bar.close(steps, residual)
        status = jnp.where(certified, jnp.int32(Status.CONVERGED), jnp.int32(RUNNING))
        return Report(point.x, steps, residual, status, jnp.zeros_like(point.x)), stop

    def examine(self, form: Form, report: Report, stop: Stop) -> Report:
        """Gives the verdict on a point that was not certain."""
        status, blame = examine(self.problem, stop, form.iterations, self.tol)
        return report._replace(status=status, blame=blame)


def task_witness(task: Task, *_: Any, **__: Any) -> Any:
    """Runs all the user's code that a fit does, once."""
    kinks, gradient, *rest = witness(task.params, task.objective, task.data, task.weights)
    steps = None if task.optimizer is None else rehearse(task.optimizer, gradient)
    return kinks, gradient, rest, steps, task.bounds, task.tol


def solve_now(task: Task, seen: Trace, progress: bool) -> tuple[PyTree, Array, Report]:
    """The fitted leaves, the value and the report, for a task whose values are all known."""
    size = sum(x.size for x in jax.tree.leaves(seen.outputs[1]))
    hasty = task.optimizer is None and size * entries(seen.jaxpr) < limits.SMALL_WORK

    def call(stage: Callable[..., Any], form: Form, *state: Any) -> Any:
        options = {"form": form, "progress": progress}
        return compilation.run(stage, (task, *state), options, seen, optimized=not hasty)

    params: PyTree = None
    value: Any = None
    report = Report(None, np.int32(0), None, RUNNING, None)
    for form in forms(task, any(seen.outputs[0])):
        params, value, report, stop = call(_descend, form, report.x, report.steps)
        if stop is not None and _needs_verdict(form, *jax.device_get((report.status, stop.status))):
            report = call(_examine, form, report, stop)
        if int(report.status) == Status.CONVERGED:
            break
    return params, value, report


def solve_traced(task: Task, *, progress: bool) -> tuple[PyTree, Array, Report]:
    """The same in one program, with the minimiser's derivatives."""
    with exact_products():
        solver = Solver(task, progress)
        problem = solver.problem

        def attempt(form: Form, report: Report) -> Report:
            report, stop = solver.descend(form, report.x, report.steps)
            if stop is None:
                return report
            wanted = _needs_verdict(form, report.status, stop.status)
            return _where(wanted, lambda: solver.examine(form, report, stop), report)

        def solve(x: Array) -> tuple[Array, Array]:
            first, *others = forms(task, any(problem.leaf_kinks))
            report = attempt(first, Report(x, jnp.int32(0), None, None, None))
            for form in others:
                stage = functools.partial(attempt, form, report)
                report = _where(report.status != Status.CONVERGED, stage, report)
            figures = jnp.stack([figure.astype(x.dtype) for figure in report[1:4]])
            return report.x, figures

        x, figures = differentiable(problem, solve)
        steps, residual, status = lax.stop_gradient(figures)
        x = with_slopes(x, (x, jnp.where(status == Status.CONVERGED, 1, jnp.nan).astype(x.dtype)))
        report = Report(x, steps.astype(int), residual, status.astype(int), None)
        return problem.unravel(x), problem.value(x), report


def _descend(task: Task, x: Array | None, steps: Array, *, form: Form, progress: bool) -> Any:
    with exact_products():
        solver = Solver(task, progress)
        report, stop = solver.descend(form, x, steps)
        return solver.problem.unravel(report.x), solver.problem.value(report.x), report, stop


def _examine(task: Task, report: Report, stop: Stop, *, form: Form, progress: bool) -> Report:
    with exact_products():
        return Solver(task, progress).examine(form, report, stop)


def _is_easy(curvature: Curvature, x: Array) -> Array:
    """Whether the curvature is so well conditioned that products will beat a matrix."""
    product = curvature.product(x)
    quadratic = MatrixFree(equilibrate(product, jnp.zeros_like(x), 0), product, 0)
    system = Scaled(product, quadratic, jnp.ones(x.shape, bool), limits.PILOT_ITERATIONS)
    return system.solver(0.0, limits.PILOT_ACCURACY)(system.product(system.random(0))).solved


def _needs_verdict(form: Form, status: Array, stopped: Array) -> Array:
    """A trial that has failed needs none, since the next form goes on from there."""
    return (status == RUNNING) & ((stopped == Status.CONVERGED) | (form is not Form.TRIAL))


def _where(wanted: Array, stage: Callable[[], Report], report: Report) -> Report:
    return optax.tree.where(wanted, lax.cond(any_in_batch(wanted), stage, lambda: report), report)
