"""Robust and clustered errors: the curvature's inverse on both sides of the scores' covariance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.checks import is_concrete
from jaxobj._core.derivatives import jacobian
from jaxobj._core.reduction import as_weights
from jaxobj._core.rows import model_couples_rows
from jaxobj._solver.backend import Array, namespace, stop_gradient, xp
from jaxobj._solver.curvature import as_matrix
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.problem import Problem
from jaxobj.posterior.faults import Fault
from jaxobj.posterior.laplace.covariance import Covariance


def as_groups(groups: Any) -> Array:
    """Numbers the clusters from 0, whatever their labels are."""
    if not is_concrete(groups):
        groups = jnp.asarray(groups)
        return jnp.unique(groups, return_inverse=True, size=groups.size)[1].reshape(groups.shape)
    labels = np.asarray(groups)
    numbers: dict[Any, int] = {}
    codes = [numbers.setdefault(label, len(numbers)) for label in labels.ravel().tolist()]
    if any(label is None or (label == label) is not True for label in numbers):
        raise ValueError("groups has missing labels. Give every row a cluster, or drop those rows.")
    return np.reshape(codes, labels.shape).astype(np.int32)


def sandwich(problem: Problem, found: Covariance, groups: Array | None) -> Covariance:
    """H⁻¹·(Σ s·sᵀ)·H⁻¹ in place of H⁻¹, where s is a cluster's weighted score.

    Without `groups`, each row is a cluster.
    """
    x = found.point.x
    scores, clusters = problem.call(_score_covariance, x, found.root, groups)
    # With fewer clusters than parameters that matrix is singular, and has no Cholesky factor.
    values, vectors = namespace(scores).linalg.eigh(xp.nan_to_num(scores))
    root = xp.sqrt(xp.maximum(values, 0))[:, None] * (vectors.T @ found.root)
    faults = {
        Fault.COUPLED_SCORES: problem.call(_couples_rows, stop_gradient(x)),
        Fault.ONE_CLUSTER: clusters < 2,
        Fault.SCORES_NOT_FINITE: ~xp.isfinite(scores).all(),
    }
    return found._replace(root=root, faults=found.faults | faults)


def _couples_rows(flat: FlatObjective, x: Array) -> Array:
    def log_probs(x: Array, *data: Any) -> Array:
        return flat._replace(data=data).log_probs(x)

    return model_couples_rows(log_probs, x, flat.data, flat.weights)


def _score_covariance(
    flat: FlatObjective, x: Array, root: Array, groups: Array
) -> tuple[Array, Array]:
    """root·(Σ s·sᵀ)·rootᵀ, and the number of clusters that have weight."""
    log_probs, push, pull, _ = jacobian(flat.log_probs, x)
    shape = log_probs.shape
    groups = jnp.arange(shape[0]) if groups is None else groups
    if groups.shape != shape[: groups.ndim] or not groups.ndim:
        raise ValueError(
            f"groups has shape {groups.shape} but the observations have shape {shape}. Give one "
            "label for each row."
        )
    cluster = jax.lax.broadcast_in_dim(groups, shape, tuple(range(groups.ndim)))
    weights = as_weights(flat.weights, shape)

    def weighted(each: Array) -> Array:
        if weights is None:
            return each
        return jnp.where(weights == 0, 0, weights.astype(each.dtype) * each)

    def cluster_totals(each: Array) -> Array:
        return jnp.zeros(groups.size, each.dtype).at[cluster].add(weighted(each))

    def product(v: Array) -> Array:
        return pull(weighted(cluster_totals(push(v))[cluster]))

    count = (cluster_totals(jnp.ones_like(log_probs)) != 0).sum()
    return as_matrix(product, x, log_probs.size, root), count
