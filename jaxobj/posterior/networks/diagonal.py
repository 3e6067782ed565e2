"""The Fisher matrix's diagonal, at the size of a network."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import as_key, whole_number
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.entry import Task, run_as_given
from jaxobj._solver.flat import Layout
from jaxobj._solver.problem import Problem
from jaxobj.fit.solution import params_of
from jaxobj.objectives.functions import as_objective
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import Fault, Faults, checked
from jaxobj.posterior.networks.likelihood import BATCH, LinearLikelihood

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
    key = as_key(key, "key")

    def compute(problem: Problem) -> tuple[PyTree, Faults]:
        flat = problem.flat
        likelihood = LinearLikelihood.of(flat, problem.start, size)
        coupled, diagonal = likelihood.couples_rows(flat), likelihood.diagonal(flat, key)
        faults = {Fault.COUPLED_BATCH: coupled, Fault.NOT_FINITE: ~jnp.isfinite(diagonal).all()}
        return flat.layout.unravel(diagonal), faults

    task = Task(as_objective(objective, "objective"), params, data, sample_weight)
    return checked(*run_as_given(compute, task, key, on_host=False))
