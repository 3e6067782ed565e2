"""An MLE or MAP objective, one batch at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import POSITIVE
from jaxobj._core.derivatives import times
from jaxobj._core.reduction import as_count, as_weights, per_count, total_weight, weighted_sum
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.objectives.objective import Objective, Terms
from jaxobj.objectives.observations import Likelihood
from jaxobj.priors.kinks import Kinks, scale_kinks
from jaxobj.priors.prior import Prior


def minibatch(objective: LikelihoodObjective, num_data: ArrayLike) -> "MinibatchObjective":
    """The objective per observation: a batch's mean NLL − log p(params)/num_data.

    Learning rates and weight decays are usually given for this scale. Call the result as
    `step_objective(params, *batch, sample_weight=None, count=None, **kwargs)`. It returns a scalar.

    The batch's weighted sum is divided by the keyword `count`. With numeric weights `count` is
    required: pass the expected total weight of a batch. When a step is split over microbatches or
    shards, pass the whole step's count to each piece. The pieces then add up to the step's
    objective, and the prior counts once.

    Args:
        objective: From `mle_objective`, `map_objective` or `variational_objective`.
        num_data: The total weight of the whole data set: its rows, or its unmasked tokens.

    Returns:
        An objective whose mean over random batches is the whole objective divided by `num_data`.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, map_objective
        >>> objective = map_objective(
        ...     lambda mean, y: Normal(mean, 1.0).log_prob(y), gaussian_prior(scale=1.0)
        ... )
        >>> print(f"{minibatch(objective, num_data=1000)(1.0, [1.0, 3.0]):.4f}")
        1.9204
    """
    if not isinstance(objective, LikelihoodObjective):
        raise TypeError(
            f"minibatch takes the result of mle_objective or map_objective, not a "
            f"{type(objective).__name__}. A regularised mean loss is per observation already."
        )
    return MinibatchObjective(objective, as_num_data(num_data))


def as_num_data(num_data: ArrayLike) -> Array:
    """Converts the total weight of a data set."""
    total = POSITIVE.parameter(num_data, "num_data")
    if total.ndim:
        raise ValueError(f"num_data has shape {total.shape}. Pass one number, such as len(y).")
    return total


class MinibatchObjective(Objective):
    """A batch's share of an MLE or MAP objective, per observation."""

    def __init__(self, objective: LikelihoodObjective, num_data: Array) -> None:
        self.objective = objective
        self.num_data = num_data
        self.has_aux = objective.has_aux

    def __repr__(self) -> str:
        return f"minibatch({self.objective!r}, num_data={self.num_data!s})"

    @property
    def likelihood(self) -> Likelihood:
        return self.objective.likelihood

    @property
    def prior(self) -> Prior | None:
        return self.objective.prior

    @property
    def is_per_observation(self) -> bool:
        return True

    def regularizer(self, params: PyTree) -> Array:
        total = jnp.asarray(self.objective.regularizer(params))
        return total / POSITIVE.or_nan(self.num_data.astype(total.dtype))

    def split(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Terms, Any]:
        kwargs = dict(kwargs)
        count = as_count(kwargs.pop("count", None))
        log_probs, aux = self.objective.log_probs(params, data, kwargs)
        weights = as_weights(sample_weight, log_probs.shape)
        _refuse_ambiguity(log_probs, weights, count)
        total, weight = -weighted_sum(log_probs, weights), total_weight(log_probs, weights)
        share = weight / POSITIVE.or_nan(self.num_data.astype(total.dtype))
        rest = [x.astype(total.dtype) for x in self.objective.prior_terms(params, kwargs, smooth)]
        rest = rest if self.prior is None else [times(share, x) for x in rest]
        return Terms(*(per_count(x, weight, count) for x in (total, *rest))), aux

    def kinks(self, params: PyTree) -> Kinks:
        return scale_kinks(self.objective.kinks(params), 1 / POSITIVE.or_nan(self.num_data))


def _refuse_ambiguity(log_probs: Array, weights: Array | None, count: Array | None) -> None:
    if weights is None and log_probs.ndim > 1:
        raise ValueError(
            f"loglik returned shape {log_probs.shape}, so num_data could count rows or entries. "
            "For rows, sum over the other axes in loglik. For entries, such as tokens, pass a "
            "boolean sample_weight of that shape."
        )
    if weights is not None and weights.dtype != jnp.bool and count is None:
        raise ValueError(
            "Numeric sample_weight needs count=, because dividing by each batch's own total is "
            "biased. Pass the expected weight of a batch, batch_size * mean weight. For a 0/1 "
            "mask, pass bools."
        )
