"""A linearised model under a Gaussian prior, solved from products with its Fisher matrix.

Systems are solved in units of the prior's scale, where the curvature is I + F. No eigenvalue is
then below 1, so a residual bounds the error in standard deviations of the posterior. Each array
holds many systems, on its first axis. Like the solver, this runs on NumPy in a plain call on a CPU,
and is traced otherwise.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.checks import as_key, whole_number
from jaxobj._core.progress import Progress
from jaxobj._core.trees import floating
from jaxobj._core.types import PyTree
from jaxobj._solver.backend import Array, namespace, norm, stop_gradient, xp
from jaxobj._solver.entry import Task, run_as_given
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product, conjugate_gradients, positive
from jaxobj._solver.problem import Problem
from jaxobj.posterior.laplace.refusals import require_log_joint
from jaxobj.posterior.networks.faults import Fault, checked
from jaxobj.posterior.networks.likelihood import BATCH, LinearLikelihood, Shapes

MOST_ERROR = 0.1  # standard deviations, in the worst of all directions
RELATIVE_ERROR = 1e-3  # A short vector needs more than that, as its length sets the prior's scale.
_MOST_DRIFT = 0.01  # Rounding may take a solution this far from what the recursion believes of it.
_MOST_RANK = 64  # of the preconditioner, which needs as many products as one step of all draws
_SMALL_WORK = 2**24  # Below this many draws·parameters·rows, compiling outlasts the computing.
_SMALL_ARRAY = 2**16


class Settings(NamedTuple):
    """The options of a call."""

    key: Array
    num_samples: int
    batch_size: Any
    max_iterations: int
    progress: bool


class Point(NamedTuple):
    """Steps from the point of linearisation, with the likelihood's value and gradient at each."""

    steps: Array
    values: Array
    gradients: Array

    @property
    def finite(self) -> Array:
        return xp.isfinite(self.values) & xp.isfinite(self.gradients).all(-1)


class System(NamedTuple):
    """The objective at one strength of the prior and one of the likelihood."""

    precision: Array
    weight: Array  # the factor on the negative log-likelihood
    scale: Array  # the prior's; where that is flat, the data's own stands in
    precondition: Product


def on_linear_model(
    function: Callable[["LinearModel"], tuple[PyTree, dict[Fault, Any]]],
    task: Task,
    settings: Settings,
) -> PyTree:
    """Checks a call, and returns the result of `function(model)` unless it reports a fault."""
    require_log_joint(task.objective)
    if (prior := task.objective.prior) is None or prior.moments(task.params) is None:
        raise TypeError(
            f"The linearised posterior needs a Gaussian prior, but the objective's is "
            f"{prior!r}. Use map_objective(loglik, gaussian_prior(...))."
        )
    size = settings.batch_size
    settings = Settings(
        as_key(settings.key, "key"),
        whole_number(settings.num_samples, "num_samples", 1),
        whole_number(BATCH if size is None else size, "batch_size", 1),
        whole_number(settings.max_iterations, "max_iterations", 1),
        settings.progress,
    )

    def compute(problem: Problem) -> tuple[PyTree, dict[Fault, Any]]:
        model = LinearModel(problem, settings)
        checked(None, model.faults)  # On the host these are known before the work starts.
        result, faults = function(model)
        return jax.tree.map(jnp.asarray, result), model.faults | faults

    result = checked(*run_as_given(compute, task, settings.key, jax.default_backend() == "cpu"))
    if settings.progress:
        jax.effects_barrier()
    return result


class LinearModel:
    """The linearised MAP objective."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.num_samples, self._settings = problem, settings.num_samples, settings
        self.bar = Progress(settings.progress, "effective", None)
        self._shapes = problem.ask(functools.partial(Shapes.of, batch_size=settings.batch_size))
        work = self.num_samples * problem.size * self._shapes.observations[0]
        is_small = problem.on_host and work <= _SMALL_WORK
        problem.host_dtype, problem.optimized = problem.dtype, not is_small
        found = problem.call_once(_apply, to=_setup, shapes=self._shapes)
        self.anchor, self.center, self.precision, self.num_data, coupled = found
        self.flat = self.precision == 0
        # Copies of the mode are cheaper than a second program, in a small model.
        copies = self.num_samples if is_small else 1
        self.start = self.point(xp.zeros_like(self.anchor, shape=(copies, problem.size)))
        self.faults = {Fault.COUPLED: coupled, Fault.NOT_FINITE: ~self.start.finite.all()}

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The compiled `function(likelihood, *arguments, **options)`."""
        return self.problem.call(_apply, *arguments, to=function, shapes=self._shapes, **options)

    def point(self, steps: Array) -> Point:
        return Point(steps, *self.call(LinearLikelihood.evaluate, steps))

    def noise(self, at: Point, stream: int) -> tuple[Array, Array]:
        """Standard normal vectors, and vectors whose covariance is the Fisher matrix."""
        arguments = at.steps[0], self._settings.key, np.int32(stream)
        return self.call(LinearLikelihood.noise, *arguments, count=self.num_samples)

    def system(self, at: Point, factor: Array, weight: Array) -> System:
        """The system with the prior's precision times `factor`, preconditioned near a point."""
        noise, precision = self.noise(at, 0)[1], factor * self.precision
        scale = xp.where(self.flat, weight * positive(xp.square(noise).mean(0)), precision) ** -0.5
        plain = System(precision, weight, scale, lambda v: v)
        # The noise has covariance F, so it leans towards the leading eigenvectors already.
        basis = self._algebra(_orthonormal, noise * scale[None])
        leading = self._algebra(_nystrom, basis, self._fisher(plain, at)(basis))
        return plain._replace(precondition=functools.partial(self._algebra, _flattened, *leading))

    def effective_parameters(self, system: System, mode: Point) -> tuple[Array, Array]:
        """Each entry's share of tr((F + precision)⁻¹·F), and whether its systems were solved.

        Random signs estimate the trace, and unit vectors give that of a small model exactly.
        """
        count, size, fisher = self.num_samples, len(self.anchor), self._fisher(system, mode)
        if size <= count:
            probes = namespace(self.anchor).eye(count, size, dtype=self.anchor.dtype) * count**0.5
        else:
            probes = xp.sign(self.noise(mode, 0)[0])
        v = fisher(probes)
        goal = xp.minimum(MOST_ERROR, RELATIVE_ERROR * norm(v, -1))
        found, _, solved = self.solve(system, mode, v, goal)
        claimed = (found * v).sum()
        actual = (found * (fisher(found) + xp.where(self.flat[None], 0, found))).sum()
        return (probes * found).mean(0), solved & (abs(actual - claimed) <= _MOST_DRIFT * claimed)

    def _fisher(self, system: System, at: Point) -> Product:
        """Products with the Fisher matrix, in units of the scale."""

        def product(v: Array) -> Array:
            self.bar.tick()
            scale = system.scale[None]
            return system.weight * scale * self.call(LinearLikelihood.fisher, at.steps, scale * v)

        return product

    def solve(self, system: System, at: Point, v: Array, goal: Array) -> tuple[Array, Array, Array]:
        """Solves with the curvature. Returns the solutions, their residuals' norms, and success.

        The systems run as one, in which each residual is measured against its own goal.
        """
        fisher, unit = self._fisher(system, at), positive(goal)[:, None]

        def product(u: Array) -> Array:
            return fisher(u) + xp.where(self.flat[None], 0, u)

        accuracy = xp.sqrt((goal > 0).sum().astype(v.dtype)) / positive(norm(v / unit))
        most = self._settings.max_iterations
        found = conjugate_gradients(product, v / unit, accuracy, most, system.precondition)
        return found.solution * unit, norm(found.residual * unit, -1), found.solved

    def _algebra(self, function: Callable[..., Any], *arguments: Array) -> Any:
        """Large matrix products are compiled, since BLAS's idle threads would take XLA's cores."""
        if not self.problem.optimized and arguments[-1].size <= _SMALL_ARRAY:
            return function(None, *arguments)
        return self.call(function, *arguments)


def _apply(flat: FlatObjective, *arguments: Any, to: Any, shapes: Shapes, **options: Any) -> Any:
    return to(LinearLikelihood(flat, shapes), *arguments, **options)


def _setup(likelihood: LinearLikelihood) -> tuple[Array, ...]:
    """The anchor, the prior's mean as a step from it, its precision, N, and whether rows couple."""
    flat, anchor = likelihood.flat, likelihood.anchor
    prior: Any = flat.objective.prior
    fitted = itertools.compress(prior.moments(flat.initial_params), floating(flat.initial_params))
    moments = zip(*(found or (None, None) for found in fitted), strict=True)
    mean, precision = (flat.layout.spread([*x], 0) for x in moments)
    return anchor, mean - anchor, precision, likelihood.num_data(), likelihood.couples_rows()


def _orthonormal(_: Any, sketch: Array) -> Array:
    """An orthonormal basis of the first rows, and then rows of zeros."""
    rank = min(*sketch.shape, _MOST_RANK)
    basis = namespace(sketch).linalg.qr(_constant(sketch[:rank]).T)[0].T
    return xp.concatenate([basis, xp.zeros_like(sketch[rank:])])


def _nystrom(_: Any, basis: Array, images: Array) -> tuple[Array, Array]:
    """Nyström's estimate of F's leading eigenvectors, and the share to take off along each."""
    linalg, eps = namespace(images).linalg, np.finfo(basis.dtype).eps
    rank = min(*basis.shape, _MOST_RANK)
    basis, images = basis[:rank], _constant(images[:rank])
    sizes, axes = linalg.eigh(basis @ images.T)
    sizes = xp.where(sizes > eps * sizes.max(), sizes, np.inf)
    vectors, roots, _ = linalg.svd(images.T @ (axes / xp.sqrt(sizes)[None]), full_matrices=False)
    # A smaller ratio would be lost in the rounding of the subtraction.
    return vectors.T, 1 - xp.maximum((1 + roots[-1] ** 2) / (1 + roots**2), 100 * eps)


def _flattened(_: Any, vectors: Array, shares: Array, v: Array) -> Array:
    return v - (v @ vectors.T * shares[None]) @ vectors


def _constant(x: Array) -> Array:
    return xp.nan_to_num(stop_gradient(x), posinf=0, neginf=0)
