"""Robust and clustered errors: the curvature's inverse on both sides of the scores' spread."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.checks import is_concrete
from jaxobj._core.reduction import as_weights
from jaxobj._curvature.problem import Problem
from jaxobj._curvature.products import Curvature, columns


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
    if len(numbers) < 2:
        raise ValueError(
            "groups must hold at least two different labels, one for each row: the scores of a "
            "single cluster add up to 0."
        )
    return jnp.asarray(np.reshape(codes, labels.shape), np.int32)


def sandwich(problem: Problem, root: Array, groups: Array | None) -> Array:
    """The root of H⁻¹·(Σ s·sᵀ)·H⁻¹, where rootᵀ·root = H⁻¹ and s is a cluster's weighted score.

    Without `groups`, each row is a cluster.
    """
    x, curvature = problem.start, Curvature(problem, fisher=False)
    log_probs, pull = jax.vjp(lambda x: curvature.log_probs(x, problem.data), x)
    push, shape = jax.linear_transpose(pull, log_probs), log_probs.shape
    groups = jnp.arange(shape[0]) if groups is None else groups
    if groups.shape != shape[: groups.ndim] or not groups.ndim:
        raise ValueError(
            f"groups has shape {groups.shape} but the observations have shape {shape}. Give one "
            "label for each row."
        )
    cluster = jax.lax.broadcast_in_dim(groups, shape, tuple(range(groups.ndim)))
    weights = as_weights(problem.weights, shape)

    def weighted(each: Array) -> Array:
        if weights is None:
            return each
        return jnp.where(weights == 0, 0, weights.astype(each.dtype) * each)

    def spread(v: Array) -> Array:
        totals = jnp.zeros(groups.size, log_probs.dtype)
        totals = totals.at[cluster].add(weighted(push((v @ root,))[0]))
        return root @ pull(weighted(totals[cluster]))[0]

    # With fewer clusters than parameters the spread is singular, and has no Cholesky factor.
    values, vectors = jnp.linalg.eigh(columns(spread, x, log_probs.size))
    return jnp.sqrt(values.clip(0))[:, None] * (vectors.T @ root)
