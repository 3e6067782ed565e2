"""The Fisher matrix's diagonal, at the size of a network."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import as_key, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data, explaining_frames
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.flat import Layout
from jaxobj._solver.runner import exact_products
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.networks.batches import BATCH, Batches
from jaxobj.posterior.networks.faults import Fault, checked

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
        >>> import jax
        >>> from jaxobj import Normal, log_likelihood, mle_objective
        >>> objective = mle_objective(log_likelihood(lambda w, x: Normal(w * x, 1.0)))
        >>> print(fisher_diagonal(objective, 0.0, [1.0, 2.0], [0.0, 0.0], key=jax.random.key(0)))
        5.0
    """
    params = params_of(params)
    most = min(max(_ROW_ENTRIES // Layout(params).size, 1), BATCH)
    size = most if batch_size is None else whole_number(batch_size, "batch_size", 1)
    with explaining_frames(data), exact_products():
        batches = Batches.of(objective, params, *as_data(data, sample_weight), size)
        return checked(*_diagonal(batches, as_key(key, "key")))


@compiled
def _diagonal(batches: Batches, key: Array) -> tuple[PyTree, dict[Fault, Array]]:
    coupled, diagonal = batches.couples_rows(), batches.diagonal(key)
    faults = {Fault.COUPLED: coupled, Fault.NOT_FINITE: ~jnp.isfinite(diagonal).all()}
    return batches.layout.unravel(diagonal), faults
