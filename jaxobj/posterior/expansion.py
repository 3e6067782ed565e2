"""The Gaussian that matches an objective at its minimum, and the checks that it means anything."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import is_float
from jaxobj._core.types import PyTree
from jaxobj._curvature.fisher import has_fisher
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import Curvature
from jaxobj._curvature.quadratic import Dense
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.fit._solver.verdict import curves_down
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.objectives.minibatch import MinibatchObjective

MOST_PARAMETERS = 5000

FAULTS = (
    "",
    "The objective or its derivatives are not finite at params. Check the data for NaN, and pass "
    "the minimiser: fit.minimize(objective, params, *data).params.",
    "The curvature at params is singular or indefinite, so this is not an isolated minimum, or is "
    "too ill-conditioned for this precision. Check that the fit converged, remove redundant "
    "parameters or give them a prior, or use float64.",
    "params is not a minimum of the objective. Pass fit.minimize(objective, params, *data).params, "
    "after checking that it converged; separable data need a prior.",
)
"""The cause of each fault code. 0 is no fault."""


class Expansion(NamedTuple):
    """A Gaussian over the flat parameters, of covariance rootᵀ·root."""

    root: Array
    log_evidence: Array
    fault: Array


def expand(problem: Problem, fisher: bool) -> Expansion:
    """Expands the problem's objective about its starting point. A fault makes every number NaN."""
    x = problem.start
    matrix = Curvature(problem, fisher).matrix(x)
    scale = lax.rsqrt(lax.stop_gradient(jnp.diag(matrix)))
    factor = jnp.linalg.cholesky(scale[:, None] * matrix * scale[None, :])
    unit_root = jax.scipy.linalg.solve_triangular(
        factor, jnp.eye(x.size, dtype=x.dtype), lower=True
    )
    root = unit_root * scale[None, :]
    half_log_det = (jnp.log(jnp.diag(factor)) - jnp.log(scale)).sum()
    log_evidence = x.size * HALF_LOG_2PI - half_log_det - problem.smooth(x)

    fixed = lax.stop_gradient((x, matrix, root, unit_root))
    fault = _fault(problem, fisher, *fixed)
    poison = jnp.where(fault == 0, 1, jnp.nan).astype(x.dtype)
    return Expansion(root * poison, log_evidence * poison, fault)


def _fault(
    problem: Problem, fisher: bool, x: Array, matrix: Array, root: Array, unit_root: Array
) -> Array:
    point = lax.stop_gradient(problem.point(x))
    # Rounding the matrix changes the variances by about this fraction.
    blur = problem.eps * jnp.square(unit_root).sum()
    regular = blur < 3e-3
    if fisher:
        regular &= ~curves_down(problem, point, Dense(matrix), regular, jnp.zeros((), x.dtype))

    # The Newton step must be a small part of a standard deviation, or be lost in the rounding of x.
    whitened = root @ point.gradient
    step, deviations = -whitened @ root, jnp.linalg.norm(whitened)
    rounding = (jnp.abs(step) <= (problem.eps**0.6 + blur) * jnp.abs(x)).all()
    # With separable data the step is short only because the variance is huge. Beyond a true
    # minimum, a tenth of a standard deviation along the step, the objective rises.
    direction = step / deviations
    rise = (problem.point(x + 0.1 * direction).gradient * direction).sum()
    at_minimum = (deviations < 0.03) & ~(rise < 1e-3)
    finite = point.finite & jnp.isfinite(matrix).all()
    return jnp.select([~finite, ~regular, ~(at_minimum | rounding)], [1, 2, 3], 0)


def as_problem(
    objective: Any, params: PyTree, data: tuple[Any, ...], weights: Array | None, curvature: str
) -> Problem:
    """Builds the problem, after refusing whatever has no Gaussian approximation."""
    if curvature not in ("hessian", "fisher"):
        raise ValueError(f'curvature must be "hessian" or "fisher", but is {curvature!r}.')
    problem = Problem(objective, params, data, weights)
    if problem.kink is not None:
        raise ValueError(
            "An L1 prior has no curvature at its kink, so no Gaussian approximates the posterior. "
            "Use gaussian_prior, or prior_from(StudentT(...)) for heavy tails."
        )
    if curvature == "fisher" and not has_fisher(problem):
        raise TypeError(
            'curvature="fisher" needs a loglik from log_likelihood(model), and a family with a '
            'closed-form KL. Otherwise use curvature="hessian".'
        )
    return problem


def require_posterior(objective: Any, params: PyTree) -> None:
    """Refuses an objective that is not a negative log posterior, or that is too large."""
    if isinstance(objective, MinibatchObjective):
        raise TypeError(
            "A minibatch objective is on the per-observation scale, which would make every error "
            "bar √N times too wide. Pass the objective that it was built from, with all the data."
        )
    if not isinstance(objective, LikelihoodObjective):
        raise TypeError(
            "Error bars and the evidence need a normalised log-density, which a loss with a "
            "penalty or a plain function is not known to be. Use map_objective or mle_objective."
        )
    size = sum(jnp.size(x) for x in jax.tree.leaves(params) if is_float(x))
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"params has {size:,} entries, but the covariance is a full matrix and the limit is "
            f"{MOST_PARAMETERS:,}. Take a part, such as the last layer, and close over the rest."
        )


def evidence_obstacle(objective: LikelihoodObjective) -> str | None:
    """Why this objective has no evidence, if it has none."""
    if objective.prior is None:
        return "An MLE objective has no prior, and so no evidence. Use map_objective."
    if not objective.prior.normalized:
        return (
            "The evidence needs a normalised prior, which a plain function is not known to be. "
            "Use gaussian_prior or prior_from(distribution)."
        )
    return None
