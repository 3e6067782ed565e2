"""The Fisher matrix's diagonal, at the size of a network."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import as_key
from jaxobj._core.compilation import compiled
from jaxobj._core.data import Dataset, as_data
from jaxobj._core.trees import trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.problem import exact_products
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.networks.batched import BATCH, Fault, as_batch_size, checked, first_fault
from jaxobj.posterior.networks.batches import Batches
from jaxobj.posterior.networks.linear_model import model_of

_ROW_ENTRIES = 2**22  # `fisher_diagonal` holds a gradient for each row of a batch.


def fisher_diagonal(
    objective: Objective,
    params: PyTree,
    *data: Any,
    key: Array,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
) -> PyTree:
    """The diagonal of the Fisher matrix, summed over the data and without the prior.

    It is the precision of elastic weight consolidation: `gaussian_prior(loc=params, precision=it)`.
    This is the true Fisher matrix, an expectation under the model, and not the squared gradient
    at the observed labels. It is exact where each row has one number to predict. Otherwise it is
    unbiased, from one draw for each row.

    Args:
        objective: Built from `log_likelihood`, in a family with a closed-form KL.
        params: Any parameters.
        *data: All the data, with rows on the first axis.
        key: A random key.
        sample_weight: A frequency for each observation.
        batch_size: Rows at a time, each of which holds a gradient.

    Returns:
        A tree like the parameters, with `None` for leaves that are not fitted.

    Examples:
        >>> from jaxobj import Normal, log_likelihood, mle_objective
        >>> objective = mle_objective(log_likelihood(lambda w, x: Normal(w * x, 1.0)))
        >>> print(fisher_diagonal(objective, 0.0, [1.0, 2.0], [0.0, 0.0], key=jax.random.key(0)))
        5.0
    """
    params, model = params_of(params), model_of(objective)
    entries = sum(x.size for x in jax.tree.leaves(trainable(params)))
    size = as_batch_size(batch_size, min(max(_ROW_ENTRIES // max(entries, 1), 1), BATCH))
    dataset = as_data(data, sample_weight)
    return checked(*_diagonal(model, params, dataset, as_key(key, "key"), size=size))


@compiled
def _diagonal(
    model: Callable[..., Any], params: PyTree, dataset: Dataset, key: Array, *, size: int
) -> tuple[PyTree, Array]:
    with exact_products():
        batches = Batches(model, params, *dataset, size)
        x = batches.start
        diagonal, coupled = batches.diagonal(x, key), batches.couples_rows(x)
    faults = {Fault.COUPLED: coupled, Fault.NOT_FINITE: ~jnp.isfinite(diagonal).all()}
    return batches.flat_objective.layout.unravel(diagonal), first_fault(faults)
