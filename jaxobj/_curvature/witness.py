"""All that a fit or its error bars take from the user's code, in one short program."""

from typing import Any

import jax
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.registry import KL
from jaxobj.objectives.objective import Objective, trainable_kinks


def witness(
    params: PyTree, objective: Objective, data: tuple[Any, ...], weights: Array | None
) -> tuple[Any, ...]:
    """The kinks, the gradient, and what else tells this objective from any other."""

    def value(leaves: PyTree) -> Array:
        return objective.evaluate(merged(leaves, params), data, weights, {}, smooth=False)[0]

    leaves = jax.tree.map(promote, trainable(params))
    total, gradient = jax.value_and_grad(value)(leaves)
    start, likelihood = merged(leaves, params), objective.likelihood
    q = likelihood and likelihood.distribution(start, data, {})
    model = (q, KL(q, q)) if isinstance(q, Distribution) else None
    offers = likelihood is not None, objective.is_log_joint, objective.is_per_observation
    return trainable_kinks(objective, start), gradient, total, model, {offers: None}
