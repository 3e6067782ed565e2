"""The Gaussian that matches an objective at its minimum, and the checks that it means anything."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.trees import trainable
from jaxobj._core.types import PyTree
from jaxobj._curvature.fisher import has_fisher
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import Curvature
from jaxobj._curvature.quadratic import Dense, Scaled
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.objectives.objective import Objective

MOST_PARAMETERS = 5000
NEAR = 0.03
"""A point this many standard deviations from the minimum has the minimum's error bars."""
ROUNDING_POWER = 0.6
"""So has one whose relative distance is below eps to this power, which a fit cannot improve on."""

_MOST_BLUR = 3e-3  # Rounding the matrix may change the variances by this fraction,
_MOST_REFINED_BLUR = 0.1  # or by this, if the matrix only supplies the basis for a second one.
_OVERSHOOT = 0.1  # standard deviations past the minimum, at which the slope should be as much,
_LEAST_RISE = 1e-3  # and must be at least this
_SADDLE_ITERATIONS = 100


class Fault(enum.IntEnum):
    """Why there is no Gaussian."""

    NONE = 0
    NOT_FINITE = 1
    NOT_REGULAR = 2
    NOT_A_MINIMUM = 3


class Expansion(NamedTuple):
    """A Gaussian over the flat parameters, of covariance rootᵀ·root. A fault makes it NaN."""

    root: Array
    log_evidence: Array
    fault: Array
    blur: Array  # about how much rounding has changed the variances
    matrix: Array
    gradient: Array


def expand(problem: Problem, fisher: bool, refined: bool = False) -> Expansion:
    """Expands the problem's objective about its starting point.

    A matrix squares the condition number of the data. A `refined` expansion measures the curvature
    again, in the basis that the first matrix makes orthonormal, and so wins those digits back.
    """
    x, curvature = problem.start, Curvature(problem, fisher)
    matrix = curvature.matrix(x)
    root, half_log_det = _inverse_root(matrix)
    if refined:
        second, more = _inverse_root(curvature.matrix(x, basis=root))
        root, half_log_det = second @ root, half_log_det + more
    log_evidence = x.size * HALF_LOG_2PI - half_log_det - problem.smooth(x)

    fixed_x, matrix, fixed_root = lax.stop_gradient((x, matrix, root))
    point = lax.stop_gradient(problem.point(fixed_x))
    blur = problem.eps * (jnp.square(fixed_root).sum(0) * jnp.diag(matrix)).sum()
    regular = blur < (_MOST_REFINED_BLUR if refined else _MOST_BLUR)
    if fisher:
        regular &= ~_curves_down(problem, fixed_x, matrix)

    # The Newton step must be a small part of a standard deviation, or be lost in the rounding of x.
    whitened = fixed_root @ point.gradient
    step, deviations = -whitened @ fixed_root, jnp.linalg.norm(whitened)
    rounding = (jnp.abs(step) <= (problem.eps**ROUNDING_POWER + blur) * jnp.abs(fixed_x)).all()
    # With separable data the step is short only because the variance is huge. Beyond a true
    # minimum the objective rises.
    direction = step / deviations
    rise = (problem.point(fixed_x + _OVERSHOOT * direction).gradient * direction).sum()
    at_minimum = (deviations < NEAR) & ~(rise < _LEAST_RISE)
    finite = point.finite & jnp.isfinite(matrix).all()
    faults = [Fault.NOT_FINITE, Fault.NOT_REGULAR, Fault.NOT_A_MINIMUM]
    fault = jnp.select([~finite, ~regular, ~(at_minimum | rounding)], [*map(jnp.int32, faults)])
    poison = jnp.where(fault == Fault.NONE, 1, jnp.nan).astype(x.dtype)
    return Expansion(root * poison, log_evidence * poison, fault, blur, matrix, point.gradient)


def _inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R with Rᵀ·R = matrix⁻¹, and half the matrix's log-determinant."""
    scale = lax.rsqrt(lax.stop_gradient(jnp.diag(matrix)))
    factor = jnp.linalg.cholesky(scale[:, None] * matrix * scale[None, :])
    root = jax.scipy.linalg.solve_triangular(factor, jnp.diag(scale), lower=True)
    return root, (jnp.log(jnp.diag(factor)) - jnp.log(scale)).sum()


def _curves_down(problem: Problem, x: Array, fisher: Array) -> Array:
    """Whether the Hessian has the negative curvature that a Fisher matrix never has."""
    product = Curvature(problem, fisher=False).product(x)
    system = Scaled(product, Dense(fisher), jnp.ones(x.shape, bool), _SADDLE_ITERATIONS)
    return system.curves_down(problem.eps**0.5, problem.eps, jnp.array(True)).bend < 0


def as_problem(
    objective: Any, params: PyTree, data: tuple[Any, ...], weights: Array | None, curvature: str
) -> Problem:
    """Builds the problem, after refusing whatever has no Gaussian approximation."""
    if curvature not in ("hessian", "fisher"):
        raise ValueError(f'curvature must be "hessian" or "fisher", but is {curvature!r}.')
    problem = Problem(objective, params, data, weights)
    if problem.region is not None:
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


def require_log_joint(objective: Any) -> None:
    """Refuses an objective that is not a negative log posterior."""
    if isinstance(objective, Objective) and objective.is_per_observation:
        raise TypeError(
            "A minibatch objective is on the per-observation scale, which would make every error "
            "bar √N times too wide. Pass the objective that it was built from, with all the data."
        )
    if not (isinstance(objective, Objective) and objective.is_log_joint):
        raise TypeError(
            "Error bars and the evidence need a normalised log-density, which a loss with a "
            "penalty or a plain function is not known to be. Use map_objective or mle_objective."
        )


def require_posterior(objective: Any, params: PyTree) -> None:
    """Also refuses more parameters than a full covariance suits."""
    require_log_joint(objective)
    size = sum(x.size for x in jax.tree.leaves(trainable(params)))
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
