"""Hyperparameters that maximise the evidence, by gradient through the fit."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxobj._core.checks import is_concrete, whole_number
from jaxobj._core.display import brief
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj._solver.backend import Array, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.entry import Outcome, Task, run
from jaxobj._solver.flat import FlatObjective, Layout
from jaxobj._solver.implicit import refusing_derivatives, solve_accurately
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense
from jaxobj._solver.stages import Solver
from jaxobj._solver.status import ConvergenceWarning, Status
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import any_fault
from jaxobj.posterior.laplace.covariance import covariance_at
from jaxobj.posterior.laplace.evidence_search import descend
from jaxobj.posterior.laplace.refusals import evidence_obstacle, require_posterior, uses_fisher

_NO_DERIVATIVE = (
    "maximize_evidence has no derivative. Differentiate the log_evidence of laplace_approximation "
    "at the hyperparameters that it found."
)


class EvidenceMaximum(NamedTuple):
    """What `maximize_evidence` returns."""

    hyper: PyTree
    """The best hyperparameters found."""
    params: PyTree
    """The MAP under them."""
    log_evidence: jax.Array
    """Laplace's approximation to log p(data | hyper)."""
    converged: jax.Array
    """Whether the fit converged, and the evidence's gradient in every hyperparameter vanishes."""

    def __repr__(self) -> str:
        fields = (f"{name}={brief(x)}" for name, x in self._asdict().items())
        return f"EvidenceMaximum({', '.join(fields)})"


def maximize_evidence(
    make_objective: Callable[[PyTree], Objective],
    hyper: PyTree,
    params: PyTree,
    *data: Any,
    sample_weight: ArrayLike | None = None,
    curvature: str = "hessian",
    max_steps: int = 500,
) -> EvidenceMaximum:
    """Chooses prior scales, and so the weight decay, without a validation set.

    It maximises log p(data | hyper) ≈ −f + (k/2)·log 2π − ½·log det H, where f is the objective's
    minimum over its k parameters, and H is its curvature there.

    Each step refits the parameters from their last values, and differentiates the approximate
    evidence through that fit. A plain call works in float64, and warns if it does not converge.

    Args:
        make_objective: `make_objective(hyper)` returns a MAP objective.
        hyper: The starting tree of unconstrained numbers, such as log scales.
        params: The starting parameters.
        *data: All the data.
        sample_weight: A frequency for each observation.
        curvature: As for `laplace_approximation`.
        max_steps: The most refits.

    Returns:
        An `EvidenceMaximum`, whose `hyper` and `params` have the structures of the starts.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxobj import Normal, gaussian_prior, map_objective
        >>> def make_objective(log_scale):
        ...     prior = gaussian_prior(scale=jnp.exp(log_scale))
        ...     return map_objective(lambda mean, y: Normal(mean, 3.0).log_prob(y), prior)
        >>> print(f"{jnp.exp(maximize_evidence(make_objective, 0.0, 0.0, [5.0]).hyper):.1f}")
        4.0
    """
    params, most = params_of(params), np.int32(whole_number(max_steps, "max_steps", 0))
    of_hyper, of_params = Layout(hyper), Layout(params)
    make = Partial(_objective_at, as_pytree(make_objective, "make_objective"), hyper, params)

    def search(problem: Problem) -> Outcome:
        fisher, start = uses_fisher(problem, curvature), problem.receive(problem.flat.hyper)
        best, (x, diagonal), converged = descend(
            lambda h, fit: _negative_log_evidence(_at(problem, h), h, fit[0], fisher),
            start,
            (refusing_derivatives(problem, _NO_DERIVATIVE), xp.zeros_like(problem.start)),
            max(problem.eps, float(np.finfo(problem.flat.hyper.dtype).eps)),
            most,
        )
        log_evidence = (-best.value).astype(np.result_type(of_hyper.dtype, of_params.dtype))
        found = of_hyper.unravel(best.x), of_params.unravel(x), log_evidence, converged
        result = EvidenceMaximum(*jax.device_put(found))
        return Outcome(result, x, diagonal, converged, restate=lambda other: _at(other, best.x))

    flat_hyper = jax.device_put(of_hyper.ravel(jax.device_get(trainable(hyper))))
    best = run(search, Task(make, params, data, sample_weight, hyper=flat_hyper))
    if is_concrete(best) and np.isnan(best.log_evidence):
        raise ValueError(
            "At the starting hyperparameters the fit found no isolated minimum, so there is no "
            "evidence. fit.minimize and laplace_approximation on make_objective(hyper) say why."
        )
    if is_concrete(best) and not best.converged:
        message = "The evidence's maximum was not reached. Raise max_steps, or start elsewhere."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return best._replace(hyper=merged(best.hyper, hyper), params=merged(best.params, params))


def _objective_at(
    make_objective: Callable[[PyTree], Any], hyper: PyTree, params: PyTree, h: Array
) -> Objective:
    """The user's objective, at the flat vector `h` of a tree like `hyper`."""
    objective = make_objective(merged(Layout(hyper).unravel(h), hyper))
    require_posterior(objective, params)
    if obstacle := evidence_obstacle(objective):
        raise ValueError(obstacle)
    return objective


def _at(problem: Problem, h: Array) -> Problem:
    """The problem under the flat hyperparameters `h`."""
    return problem.with_flat(problem.flat._replace(hyper=h.astype(problem.flat.hyper.dtype)))


def _negative_log_evidence(
    problem: Problem, h: Array, warm: Array, fisher: bool
) -> tuple[Point, Any]:
    """Refits from `warm`, and returns −log evidence with its gradient in `h`, and the fit.

    Up to a constant that is E = f + ½·log det H. The fit moves with h as the implicit function
    theorem says, so the gradient is that of E − a·∇f at the fit, where a = (∇²f)⁻¹·∇E.
    """
    fit = Solver(problem).solve(warm)
    found = covariance_at(problem, fit.x, fisher)

    def gradients(adjoint: Array) -> tuple[Array, Array]:
        arguments = fit.x, found.root.T @ found.root, adjoint
        return problem.call(_gradients, *arguments, fisher=fisher)

    hessian = Curvature(problem, fisher=False).product(fit.x)
    in_x = gradients(xp.zeros_like(fit.x))[0]
    in_h = gradients(solve_accurately(problem, hessian, Dense(found.curvature), in_x))[1]
    is_minimum = (fit.status == Status.CONVERGED) & ~any_fault(found.faults)
    value = xp.where(is_minimum, -found.log_evidence, np.nan)
    return Point(h, value.astype(h.dtype), in_h), (fit.x, fit.diagonal)


def _gradients(
    flat: FlatObjective, x: Array, covariance: Array, adjoint: Array, *, fisher: bool
) -> tuple[Array, Array]:
    """Of f + ½·log det H − adjoint·∇f, in x and in h. The gradient of log det H in H is H⁻¹."""

    def total(x: Array, h: Array) -> Array:
        problem = Problem(flat._replace(hyper=h))
        _, value, gradient = problem.point(x)
        matrix = Curvature(problem, fisher).matrix(x)
        return value + 0.5 * (covariance * matrix).sum() - adjoint @ gradient

    return jax.grad(total, (0, 1))(x, flat.hyper)
