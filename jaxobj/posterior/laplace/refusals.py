"""Refuses what has no error bars, and names the parameters or rows at fault."""

from typing import Any

import numpy as np

from jaxobj._core.types import PyTree
from jaxobj._solver.causes import name_entries, not_finite_cause
from jaxobj._solver.curvature import offers_fisher
from jaxobj._solver.flat import Layout
from jaxobj._solver.problem import Problem
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import Fault, require_log_joint
from jaxobj.posterior.laplace.covariance import NEAR, Covariance

MOST_PARAMETERS = 5000

_REFIT = "Pass fit.minimize(objective, params, *data).params, after checking that it converged"


def require_posterior(objective: Any, params: PyTree) -> None:
    """Refuses what is no log posterior, and more parameters than a full covariance suits."""
    require_log_joint(objective)
    size = Layout(params).size
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"params has {size:,} entries, but the covariance is a full matrix and the limit is "
            f"{MOST_PARAMETERS:,}. Take a part, such as the last layer, and close over the rest."
        )


def evidence_obstacle(objective: Objective) -> str | None:
    """Why this objective has no evidence, if it has none."""
    if objective.prior is None:
        return "An MLE objective has no prior, and so no evidence. Use map_objective."
    if not objective.prior.normalized:
        return (
            "The evidence needs a normalised prior, which a plain function is not known to be. "
            "Use gaussian_prior or prior_from(distribution)."
        )
    return None


def uses_fisher(problem: Problem, curvature: str) -> bool:
    """Reads the `curvature` option, after refusing a problem that has no such curvature."""
    if curvature not in ("hessian", "fisher"):
        raise ValueError(f'curvature must be "hessian" or "fisher", but is {curvature!r}.')
    if problem.region is not None:
        raise ValueError(
            "An L1 prior has no curvature at its kink, so no Gaussian approximates the posterior. "
            "Use gaussian_prior, or prior_from(StudentT(...)) for heavy tails."
        )
    if curvature == "fisher" and not problem.ask(offers_fisher):
        raise TypeError(
            'curvature="fisher" needs a loglik from log_likelihood(model), and a family with a '
            'closed-form KL. Otherwise use curvature="hessian".'
        )
    return curvature == "fisher"


def explain(problem: Problem, found: Covariance, fault: Fault) -> str:
    """The message for a plain call's fault."""
    (x, value, gradient), matrix = found.point, found.curvature
    diagonal, eps = np.abs(np.diag(matrix)), problem.eps
    if fault == Fault.NOT_FINITE:
        names = name_entries(problem, ~np.isfinite(gradient + diagonal))
        blamed = f"The derivatives in {names} are at fault." if names else ""
        cause = not_finite_cause(problem, x) or blamed
        return f"The objective or its derivatives are not finite at params. {cause} {_REFIT}."
    if fault not in (Fault.NOT_DEFINITE, Fault.NOT_A_MINIMUM):
        return fault.value

    if not diagonal.all():
        names = name_entries(problem, diagonal == 0)
        if problem.point(np.where(diagonal == 0, -1 - 2 * x, x)).value == value:
            return (
                f"The curvature is singular: the objective does not depend on {names}, as when a "
                "column is all 0. Remove what is unused, or give it a prior."
            )
        return (
            f"The curvature is singular: it is 0 in {names}. The objective has kinks there, as "
            "under Laplace noise, or is on a plateau, as with separable data. For kinks use a "
            "bootstrap, or a smooth family such as Logistic; for a plateau, a prior."
        )

    scale = diagonal**-0.5
    values, vectors = np.linalg.eigh(scale[:, None] * matrix * scale[None, :])
    pull = np.abs(gradient) * scale
    if fault == Fault.NOT_A_MINIMUM or pull.max() > 1 / NEAR**0.5:
        return (
            f"params is not a minimum of the objective, which still falls along "
            f"{name_entries(problem, pull) or 'some direction'}. {_REFIT}; "
            "separable data need a prior. "
            "At an active bound no Gaussian describes the error: fix that parameter at its bound "
            "and leave it out of params, or fit its logarithm."
        )
    names = name_entries(problem, vectors[:, 0])
    if values[0] < -(eps**0.5) or found.roundoff_error < eps**0.5:
        along = f" along {names}" * bool(values[0] < 0)
        return (
            f"The curvature is indefinite: the objective curves downwards{along}, so params is a "
            f"saddle or a maximum, or rests on a bound. {_REFIT}."
        )
    return (
        f"The curvature is singular in {problem.dtype}: {names} are redundant, as the weights of "
        "collinear columns are, and only a combination of them is determined. Remove one, centre "
        "the columns, or give them a prior."
    )
