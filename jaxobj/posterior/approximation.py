"""Laplace's approximation: a Gaussian posterior from the curvature at the minimum."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxobj._core.checks import is_concrete, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import Value
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.posterior.expansion import (
    FAULTS,
    Expansion,
    as_problem,
    evidence_obstacle,
    expand,
    require_posterior,
)


def laplace_approximation(
    objective: LikelihoodObjective,
    params: PyTree,
    *data: Any,
    sample_weight: ArrayLike | None = None,
    curvature: str = "hessian",
) -> "LaplaceApproximation":
    """Error bars at a minimum of an MLE or MAP objective, for up to 5,000 parameters.

    A point that is not a minimum, or whose curvature is singular or indefinite, raises
    `ValueError`; under `jit` or `vmap` it gives NaN.

    Args:
        objective: From `mle_objective` or `map_objective`, with no L1 prior.
        params: The minimiser, as from `fit.minimize`.
        *data: All the data.
        sample_weight: A frequency for each observation.
        curvature: "hessian", or "fisher" for a `log_likelihood` whose family has a closed-form KL.

    Examples:
        >>> from jaxobj import Normal, mle_objective
        >>> objective = mle_objective(lambda mean, y: Normal(mean, 1.0).log_prob(y))
        >>> print(laplace_approximation(objective, 2.5, [1.0, 2.0, 3.0, 4.0]).std)
        0.5
    """
    require_posterior(objective, params)
    data, weights = as_data(data, sample_weight)
    mean, std, expansion = _approximate(objective, params, data, weights, curvature)
    if is_concrete(expansion.fault) and expansion.fault:
        raise ValueError(FAULTS[int(expansion.fault)])
    return LaplaceApproximation(merged(mean, params), std, expansion, evidence_obstacle(objective))


class LaplaceApproximation(Value):
    """A Gaussian over the floating-point leaves of the parameters."""

    static_fields = ("_obstacle",)

    def __init__(
        self, mean: PyTree, std: PyTree, expansion: Expansion, obstacle: str | None
    ) -> None:
        self.mean = mean
        """The minimiser."""
        self.std = std
        """The standard errors: a tree like the parameters, with `None` for leaves not fitted."""
        self._expansion = expansion
        self._obstacle = obstacle

    @property
    def covariance(self) -> Array:
        """The covariance of all entries, in the order of the flattened leaves."""
        root = self._expansion.root
        return jnp.matmul(root.mT, root, precision="highest")

    @property
    def log_evidence(self) -> Array:
        """log p(data). It needs a normalised prior; a leaf with a flat one counts at density 1."""
        if self._obstacle is not None:
            raise ValueError(self._obstacle)
        return self._expansion.log_evidence

    def sample(self, key: Array, n: int) -> PyTree:
        """`n` draws: a tree like the parameters, with a new first axis on each fitted leaf."""
        root = self._expansion.root
        if root.ndim > 2:
            raise ValueError("This is a batch of approximations. Call sample inside jax.vmap.")
        center, unravel = ravel_pytree(trainable(self.mean))
        noise = jax.random.normal(key, (whole_number(n, "n", 0), len(root)), root.dtype)
        draws = center[None] + jnp.matmul(noise, root, precision="highest")
        return merged(jax.vmap(unravel)(draws), self.mean)


@compiled
def _approximate(
    objective: LikelihoodObjective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    curvature: str,
) -> tuple[PyTree, PyTree, Expansion]:
    with jax.default_matmul_precision("highest"):
        problem = as_problem(objective, params, data, weights, curvature)
        expansion = expand(problem, curvature == "fisher")
    std = jnp.linalg.norm(expansion.root, axis=0)
    return problem.unravel(problem.start), problem.unravel(std), expansion
