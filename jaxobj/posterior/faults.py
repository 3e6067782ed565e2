"""Why a result does not stand: an error if that is known now, and NaN if not."""

import enum
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.checks import is_concrete
from jaxobj._core.types import PyTree
from jaxobj.objectives.objective import Objective


class Fault(enum.StrEnum):
    """The first that applies is reported."""

    COUPLED_BATCH = (
        "The model must treat its rows independently, but a row's prediction depends on the other "
        "rows of its batch, as under batch norm. Put the model in evaluation mode, and compute "
        "lags, sums and centred columns before the call."
    )
    NOT_FINITE = (
        "The objective or its derivatives are not finite at params. Check the data for NaN and for "
        "targets outside the support, or give such rows a sample_weight of 0."
    )
    KINKS = (
        "The likelihood has kinks, so its curvature at the minimum says nothing of the errors. "
        "Bootstrap the fit, with jax.vmap over sample_weight, or use a smooth family such as Huber."
    )
    NOT_DEFINITE = "params is not an isolated minimum. A call outside jax.grad says why."
    NOT_A_MINIMUM = "params is not a minimum. A call outside jax.grad says why."
    COUPLED_SCORES = (
        "Robust errors need independent rows, but a row's log-likelihood depends on the other "
        "rows' data, as in Cox's partial likelihood. Pass lagged values as columns of their own, "
        "or bootstrap the fit."
    )
    ONE_CLUSTER = (
        "Robust errors need at least two different clusters, or rows, that have weight: the scores "
        "of a single one add up to 0. Check groups and sample_weight."
    )
    SCORES_NOT_FINITE = "The rows' derivatives are not finite at params. Check the data for NaN."
    SEPARABLE = (
        "The leaves that have no prior can separate the data, or rule out a class, by themselves. "
        "So the linearised model has no posterior. Give every leaf a prior; it may be a wide one."
    )
    UNSOLVED = (
        "The linearised model could not be solved. It needs a smooth likelihood (Huber, and not "
        "Laplace), layers that compute in float32, and a prior on any leaf that the data barely "
        "determine. If it has those, it is too ill-conditioned. Raise max_iterations, standardise "
        "the inputs, use a stronger prior, or turn on x64."
    )
    NO_SIGNAL = (
        "The evidence keeps rising as the prior's scale falls to 0: the data give no reason to "
        "move the parameters from the prior's mean. Keep them there, or check the labels."
    )
    UNSETTLED = "The prior's scale did not settle. Start from another, or raise num_samples."


Faults = dict[Fault, Any]
"""For each fault that was tested, whether it applies."""


def checked(result: PyTree, faults: Faults) -> PyTree:
    """The result, unless a fault applies. A NaN result has NaN derivatives too."""
    if not is_concrete(faults):
        poison = jnp.where(any_fault(faults), np.nan, 1)
        return jax.tree.map(lambda x: x * poison.astype(x.dtype), result)
    if fault := first_fault(faults):
        raise ValueError(fault.value)
    return result


def any_fault(faults: Faults) -> Any:
    """Whether any applies. They may be traced."""
    return functools.reduce(operator.or_, faults.values())


def first_fault(faults: Faults) -> Fault | None:
    """The one to report, of faults that are not traced."""
    return next((fault for fault in Fault if faults.get(fault, False)), None)


def require_log_joint(objective: Any) -> None:
    """Refuses an objective that is not a negative log posterior."""
    if isinstance(objective, Objective) and objective.is_per_observation:
        raise TypeError(
            "A minibatch objective is on the per-observation scale, which would make every error "
            "bar √N times too wide. Pass the objective that it was built from, with all the data."
        )
    if not (isinstance(objective, Objective) and objective.is_log_joint):
        raise TypeError(
            "Error bars and the evidence need a normalised log-density, which a loss with a "
            "penalty or a plain function is not known to be. Use map_objective or mle_objective."
        )
