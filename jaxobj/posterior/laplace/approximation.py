"""`laplace_approximation`: a Gaussian posterior from the curvature at the minimum."""

from typing import Any

import jax
import numpy as np

from jaxobj._core.checks import require_one_index
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.backend import Array, norm
from jaxobj._solver.entry import Outcome, Task, run
from jaxobj._solver.flat import FlatObjective, Layout
from jaxobj._solver.problem import Problem
from jaxobj._solver.stages import Solver
from jaxobj._solver.status import Status
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import Fault, any_fault, checked, first_fault
from jaxobj.posterior.laplace.covariance import NEAR, ROUNDING_POWER, Covariance, covariance_at
from jaxobj.posterior.laplace.refusals import (
    evidence_obstacle,
    explain,
    require_posterior,
    uses_fisher,
)
from jaxobj.posterior.laplace.result import Figures, Kind, LaplaceApproximation
from jaxobj.posterior.laplace.sandwich import as_groups, sandwich

_SHARP = 1e-6  # Variances that roundoff changes by less than this gain nothing from a second pass.
_POLISHING_STEPS = 200  # far more than a minimiser needs after it was rounded


def laplace_approximation(
    objective: Objective,
    params: PyTree,
    *data: Any,
    sample_weight: ArrayLike | None = None,
    curvature: str = "hessian",
    robust: bool = False,
    groups: Any = None,
) -> LaplaceApproximation:
    """Error bars at a minimum of an MLE or MAP objective, for up to 5,000 parameters.

    The posterior is taken to be N(params, H⁻¹), where H is the objective's curvature.

    A point that is not a minimum, or whose curvature is singular or indefinite, raises
    `ValueError`; under `jit` or `vmap` it gives NaN. A plain call works in float64, and answers in
    the dtype of `params`.

    Args:
        objective: From `mle_objective` or `map_objective`, with no L1 prior.
        params: The minimiser, or the `Solution` of `fit.minimize`.
        *data: All the data.
        sample_weight: A frequency for each observation; for robust errors, a sampling weight.
        curvature: "hessian", or "fisher" for a `log_likelihood` whose family has a Fisher matrix.
        robust: Whether to use the sandwich (HC0), which holds even if the model's noise is wrong.
        groups: A label for each row, of shape (rows,).
            It clusters the sandwich, with no small-sample correction.

    Returns:
        A `LaplaceApproximation`, whose `mean` and `std` are trees like `params`.

    Examples:
        >>> from jaxobj import Normal, mle_objective
        >>> objective = mle_objective(lambda mean, y: Normal(mean, 1.0).log_prob(y))
        >>> print(laplace_approximation(objective, 2.5, [1.0, 2.0, 3.0, 4.0]).std)
        0.5
    """
    params = params_of(params)
    require_posterior(objective, params)
    rows = {f"data[{i}]": x for i, x in enumerate(jax.tree.leaves(data))}
    require_one_index(rows | {"sample_weight": sample_weight, "groups": groups})
    clusters = None if groups is None else as_groups(groups)
    robust, layout = bool(robust) or groups is not None, Layout(params)
    errors = "clustered" if groups is not None else "robust" if robust else curvature
    sampled = robust and sample_weight is not None
    kind = Kind(errors, evidence_obstacle(objective), _criteria_obstacle(objective, sampled))

    def approximate(problem: Problem) -> Outcome:
        fisher = uses_fisher(problem, curvature)
        found = covariance_at(problem, problem.start, fisher)
        if problem.on_host and problem.dtype == np.float64:
            found = _improved(problem, found, fisher, layout)
        found = sandwich(problem, found, clusters) if robust else found
        x, root, diagonal = found.point.x, found.root, abs(found.curvature.diagonal())
        if problem.on_host and (fault := first_fault(found.faults)):
            return Outcome(explain(problem, found, fault), x, diagonal, succeeded=False)
        log_likelihood, observations = problem.call(_totals, x, count_rows=robust)
        numbers = root, found.log_evidence, log_likelihood
        root, log_evidence, log_likelihood = checked(numbers, found.faults)
        center = problem.flat.layout.unravel(x)
        figures = Figures(center, root, log_evidence, log_likelihood, observations)
        moments = jax.device_put((layout.unravel(x), layout.unravel(norm(root, 0))))
        return Outcome((*moments, figures, found.faults), x, diagonal)

    result = run(approximate, Task(objective, params, data, sample_weight), clusters)
    if isinstance(result, str):
        raise ValueError(result)
    mean, std, figures, faults = result
    checked(None, faults)  # Under `grad` alone, they are known by now.
    return LaplaceApproximation(merged(mean, params), std, figures, kind)


def _totals(flat: FlatObjective, x: Array, *, count_rows: bool) -> tuple[Array, Array]:
    """The log-likelihood, and the number of observations."""
    log_probs = flat.log_probs(x)
    weights = as_weights(flat.weights, log_probs.shape)
    counts = weights != 0 if count_rows and weights is not None else weights
    return weighted_sum(log_probs, weights), total_weight(log_probs, counts)


def _improved(problem: Problem, found: Covariance, fisher: bool, own: Layout) -> Covariance:
    """Tries harder where the columns are so ill-conditioned that roundoff shows.

    There a minimiser that was rounded to float32 may be many standard deviations from the minimum.
    """
    x, is_sharp = problem.start, found.roundoff_error < _SHARP
    if found.faults[Fault.NOT_FINITE] or (is_sharp and not any_fault(found.faults)):
        return found
    if all(dtype == np.float64 for dtype in own.dtypes):
        return found if is_sharp else covariance_at(problem, x, fisher, refined=True)
    fit = Solver(problem, _POLISHING_STEPS).solve(x)
    if fit.status != Status.CONVERGED:
        return found
    new = covariance_at(problem, fit.x, fisher, refined=not is_sharp)
    rounding = float(np.finfo(np.float32).eps) ** ROUNDING_POWER * abs(x)
    return new if (abs(fit.x - x) <= rounding + NEAR * norm(new.root, 0)).all() else found


def _criteria_obstacle(objective: Objective, sampled: bool) -> str | None:
    if objective.prior is not None:
        return (
            "AIC and BIC count every parameter as free, which under a prior it is not. Use "
            "log_evidence, or mle_objective."
        )
    if sampled:
        return "Under sampling weights the objective is no likelihood, and has no AIC or BIC."
    return None
