"""Hyperparameters that maximise the evidence, by gradient through the fit."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxobj._core.checks import is_concrete, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj.fit._solver.verdict import ConvergenceWarning
from jaxobj.fit.minimization import minimize
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.posterior.expansion import as_problem, evidence_obstacle, expand, require_posterior
from jaxobj.posterior.search import descend


class EvidenceMaximum(NamedTuple):
    """What `maximize_evidence` returns."""

    hyper: PyTree
    """The best hyperparameters found."""
    params: PyTree
    """The MAP under them."""
    log_evidence: Array
    """Laplace's approximation to log p(data | hyper)."""
    converged: Array
    """Whether the fit converged, and the evidence's slope in every hyperparameter vanishes."""


def maximize_evidence(
    make_objective: Callable[[PyTree], LikelihoodObjective],
    hyper: PyTree,
    params: PyTree,
    *data: Any,
    sample_weight: ArrayLike | None = None,
    curvature: str = "hessian",
    max_steps: int = 500,
) -> EvidenceMaximum:
    """Chooses prior scales, and so the weight decay, without a validation set.

    Each step refits the parameters from their last values, and differentiates the approximate
    evidence through that fit. An eager call that does not converge warns.

    Args:
        make_objective: `make_objective(hyper)` returns a MAP objective.
        hyper: The starting tree of unconstrained numbers, such as log scales.
        params: The starting parameters.
        *data: All the data.
        sample_weight: A frequency for each observation.
        curvature: As for `laplace_approximation`.
        max_steps: The most refits.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, map_objective
        >>> def make_objective(log_scale):
        ...     prior = gaussian_prior(scale=jnp.exp(log_scale))
        ...     return map_objective(lambda mean, y: Normal(mean, 3.0).log_prob(y), prior)
        >>> print(f"{jnp.exp(maximize_evidence(make_objective, 0.0, 0.0, [5.0]).hyper):.1f}")
        4.0
    """
    data, weights = as_data(data, sample_weight)
    make = as_pytree(make_objective, "make_objective")
    most = whole_number(max_steps, "max_steps", 0)
    best = _maximize(make, hyper, params, data, weights, curvature, most)
    if is_concrete(best) and jnp.isnan(best.log_evidence):
        raise ValueError(
            "At the starting hyperparameters the fit found no isolated minimum, so there is no "
            "evidence. fit.minimize and laplace_approximation on make_objective(hyper) say why."
        )
    if is_concrete(best) and not best.converged:
        message = "The evidence's maximum was not reached. Raise max_steps, or use float64."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return best._replace(hyper=merged(best.hyper, hyper), params=merged(best.params, params))


@compiled
def _maximize(
    make_objective: Callable[[PyTree], LikelihoodObjective],
    hyper: PyTree,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    curvature: str,
    max_steps: int,
) -> EvidenceMaximum:
    start, unravel = ravel_pytree(trainable(hyper))
    first = make_objective(merged(unravel(start), hyper))
    require_posterior(first, params)
    if obstacle := evidence_obstacle(first):
        raise ValueError(obstacle)
    problem = as_problem(first, params, data, weights, curvature)

    def surprise(h: Array, warm: PyTree) -> tuple[Array, PyTree]:
        objective = make_objective(merged(unravel(h), hyper))
        fit = minimize(objective, merged(warm, params), *data, sample_weight=weights)
        at_fit = as_problem(objective, fit.params, data, weights, curvature)
        log_evidence = expand(at_fit, curvature == "fisher").log_evidence.astype(h.dtype)
        return jnp.where(fit.converged, -log_evidence, jnp.nan), trainable(fit.params)

    with jax.default_matmul_precision("highest"):
        eps = max(problem.eps, float(jnp.finfo(start.dtype).eps))
        best, fitted, converged = descend(
            surprise, start, problem.unravel(problem.start), eps, max_steps
        )
    return EvidenceMaximum(unravel(best.x), fitted, -best.value, converged)
