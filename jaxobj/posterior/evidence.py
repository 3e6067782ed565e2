"""Hyperparameters that maximise the evidence, by gradient through the fit."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxobj._core import compilation
from jaxobj._core.arrays import working_dtype
from jaxobj._core.checks import is_concrete, whole_number
from jaxobj._core.compilation import Trace
from jaxobj._core.data import as_data, explaining_frames
from jaxobj._core.display import brief
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj._curvature.precision import caller_dtypes, narrowed, precisely
from jaxobj._curvature.products import exact_products
from jaxobj._curvature.witness import witness
from jaxobj.fit import ConvergenceWarning, minimize
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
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

    def __repr__(self) -> str:
        fields = (f"{name}={brief(x)}" for name, x in self._asdict().items())
        return f"EvidenceMaximum({', '.join(fields)})"


class _Search(NamedTuple):
    start: tuple[PyTree, PyTree]  # the hyperparameters and the parameters
    make_objective: Callable[[PyTree], Objective]
    data: tuple[Any, ...]
    weights: Array | None
    max_steps: Any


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

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, map_objective
        >>> def make_objective(log_scale):
        ...     prior = gaussian_prior(scale=jnp.exp(log_scale))
        ...     return map_objective(lambda mean, y: Normal(mean, 3.0).log_prob(y), prior)
        >>> print(f"{jnp.exp(maximize_evidence(make_objective, 0.0, 0.0, [5.0]).hyper):.1f}")
        4.0
    """
    params, make = params_of(params), as_pytree(make_objective, "make_objective")
    most, start = np.int32(whole_number(max_steps, "max_steps", 0)), (hyper, params)
    dtypes = caller_dtypes(hyper), caller_dtypes(params), working_dtype(start), np.dtype(bool)

    def compute(search: _Search, seen: Trace | None) -> EvidenceMaximum:
        best = compilation.run(_maximize, (search,), {"curvature": curvature}, seen)
        return best if seen is None else jax.tree.map(narrowed, best, EvidenceMaximum._make(dtypes))

    with explaining_frames(data):
        best = precisely(
            (start, make, data, sample_weight),
            lambda: _Search(start, make, *as_data(data, sample_weight), most),
            _witness,
            compute,
            lambda best: bool(best.converged),
        )
    if is_concrete(best) and jnp.isnan(best.log_evidence):
        raise ValueError(
            "At the starting hyperparameters the fit found no isolated minimum, so there is no "
            "evidence. fit.minimize and laplace_approximation on make_objective(hyper) say why."
        )
    if is_concrete(best) and not best.converged:
        message = "The evidence's maximum was not reached. Raise max_steps, or start elsewhere."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return best._replace(hyper=merged(best.hyper, hyper), params=merged(best.params, params))


def _witness(search: _Search) -> Any:
    hyper, params = search.start
    objective = search.make_objective(merged(trainable(hyper), hyper))
    require_posterior(objective, params)
    return witness(params, objective, search.data, search.weights), trainable(hyper)


def _maximize(search: _Search, *, curvature: str) -> EvidenceMaximum:
    (hyper, params), make_objective, data, weights, max_steps = search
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

    with exact_products():
        eps = max(problem.eps, float(jnp.finfo(start.dtype).eps))
        best, fitted, converged = descend(
            surprise, start, problem.unravel(problem.start), eps, max_steps
        )
    return EvidenceMaximum(unravel(best.x), fitted, -best.value, converged)
