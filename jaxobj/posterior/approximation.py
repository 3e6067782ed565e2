"""Laplace's approximation: a Gaussian posterior from the curvature at the minimum."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core import compilation
from jaxobj._core.checks import is_concrete, require_one_index
from jaxobj._core.compilation import Trace
from jaxobj._core.data import as_data, explaining_frames
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._core.trees import merged
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._curvature.precision import caller_dtypes, narrowed, precisely
from jaxobj._curvature.products import Curvature, exact_products
from jaxobj._curvature.witness import witness
from jaxobj.fit import ConvergenceWarning, minimize
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.expansion import (
    NEAR,
    ROUNDING_POWER,
    Expansion,
    Fault,
    as_problem,
    evidence_obstacle,
    expand,
    require_posterior,
)
from jaxobj.posterior.faults import explain
from jaxobj.posterior.gaussian import Figures, Kind, LaplaceApproximation
from jaxobj.posterior.sandwich import as_groups, sandwich

_SHARP = 1e-6  # Variances that rounding changes by less than this gain nothing from a second pass.
_POLISHING_STEPS = 200  # far more than a minimiser needs after it was rounded


class _Request(NamedTuple):
    params: PyTree
    objective: Objective
    data: tuple[Any, ...]
    weights: Array | None
    groups: Array | None


class _Found(NamedTuple):
    figures: Figures
    std: PyTree
    expansion: Expansion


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

    A point that is not a minimum, or whose curvature is singular or indefinite, raises
    `ValueError`; under `jit` or `vmap` it gives NaN. A plain call works in float64, and answers in
    the dtype of `params`.

    Args:
        objective: From `mle_objective` or `map_objective`, with no L1 prior.
        params: The minimiser, or the `Solution` of `fit.minimize`.
        *data: All the data.
        sample_weight: A frequency for each observation; for robust errors, a sampling weight.
        curvature: "hessian", or "fisher" for a `log_likelihood` whose family has a closed-form KL.
        robust: Whether to use the sandwich (HC0), which holds even if the model's noise is wrong.
        groups: A label for each row. It clusters the sandwich, with no small-sample correction.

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
    robust, dtypes = bool(robust) or groups is not None, caller_dtypes(params)
    errors = "clustered" if groups is not None else "robust" if robust else curvature
    sampled = robust and sample_weight is not None
    kind = Kind(errors, evidence_obstacle(objective), _criteria_obstacle(objective, sampled))

    def compute(request: _Request, seen: Trace | None) -> LaplaceApproximation | str:
        def attempt(request: _Request, refined: bool) -> _Found:
            options = {"curvature": curvature, "robust": robust, "refined": refined}
            return compilation.run(_approximate, (request,), options, seen)

        found = attempt(request, refined=False)
        if seen is not None and found.expansion.matrix.dtype == np.float64:
            found = _improved(found, request, dtypes, attempt)
        if seen is not None and int(found.expansion.fault):
            return explain(found.expansion, objective, request.params, *request[2:4])
        mean, std, figures = found.figures.center, found.std, found.figures
        if seen is not None:
            mean, std = (jax.tree.map(narrowed, tree, dtypes) for tree in (mean, std))
            figures = jax.device_get(figures)
        elif is_concrete(found.expansion.fault) and found.expansion.fault:
            return "params is not an isolated minimum. A call outside jax.grad says why."
        return LaplaceApproximation(merged(mean, params), std, figures, kind)

    with explaining_frames(data):
        result = precisely(
            (params, objective, data, sample_weight, clusters),
            lambda: _Request(params, objective, *as_data(data, sample_weight), clusters),
            lambda request: witness(*request[:4]),
            compute,
            lambda result: not isinstance(result, str),
        )
    if isinstance(result, str):
        raise ValueError(result)
    return result


def _approximate(request: _Request, *, curvature: str, robust: bool, refined: bool) -> _Found:
    with exact_products():
        problem = as_problem(request.objective, request.params, *request[2:4], curvature)
        expansion = expand(problem, curvature == "fisher", refined)
        root = sandwich(problem, expansion.root, request.groups) if robust else expansion.root
        log_probs = Curvature(problem, fisher=False).log_probs(problem.start, problem.data)
    weights = as_weights(request.weights, log_probs.shape)
    counts = weights != 0 if robust and weights is not None else weights
    figures = Figures(
        problem.unravel(problem.start),
        root,
        expansion.log_evidence,
        jnp.where(expansion.fault == Fault.NONE, weighted_sum(log_probs, weights), jnp.nan),
        total_weight(log_probs, counts),
    )
    return _Found(figures, problem.unravel(jnp.linalg.norm(root, axis=0)), expansion)


def _improved(found: _Found, request: _Request, dtypes: PyTree, attempt: Any) -> _Found:
    """Tries harder where the columns are so ill-conditioned that rounding shows.

    There a minimiser that was rounded to float32 may be many standard deviations from the minimum.
    """
    fault, blur = int(found.expansion.fault), float(found.expansion.blur)
    if fault == Fault.NOT_FINITE or (fault == Fault.NONE and blur < _SHARP):
        return found
    if all(dtype == np.float64 for dtype in jax.tree.leaves(dtypes)):
        return attempt(request, refined=True) if blur >= _SHARP else found
    params, objective, data, weights, _ = request
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = minimize(objective, params, *data, sample_weight=weights, max_steps=_POLISHING_STEPS)
    if not fit.converged:
        return found
    new = attempt(request._replace(params=fit.params), refined=not blur < _SHARP)

    def near(old: Array, new: Array, std: Array, dtype: Any) -> bool:
        rounding = float(np.finfo(dtype).eps) ** ROUNDING_POWER * np.abs(old)
        return bool((np.abs(np.subtract(new, old)) <= rounding + NEAR * np.asarray(std)).all())

    trees = found.figures.center, new.figures.center, new.std, dtypes
    return new if jax.tree.all(jax.tree.map(near, *trees)) else found


def _criteria_obstacle(objective: Objective, sampled: bool) -> str | None:
    if objective.prior is not None:
        return (
            "AIC and BIC count every parameter as free, which under a prior it is not. Use "
            "log_evidence, or mle_objective."
        )
    if sampled:
        return "Under sampling weights the objective is no likelihood, and has no AIC or BIC."
    return None
