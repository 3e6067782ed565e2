"""Why a result does not stand: an error if that is known now, and NaN if not."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.checks import is_concrete
from jaxobj._core.types import PyTree


class Fault(enum.StrEnum):
    """The first that applies is reported."""

    COUPLED = (
        "The model must treat its rows independently, but a row's prediction depends on the other "
        "rows of its batch, as under batch norm. Put the model in evaluation mode, and compute "
        "lags, sums and centred columns before the call."
    )
    NOT_FINITE = (
        "The objective or its derivatives are not finite at params. Check the data for NaN and for "
        "targets outside the support, or give such rows a sample_weight of 0."
    )
    UNSOLVED = (
        "The linearised model could not be solved. It needs a smooth likelihood (Huber, and not "
        "Laplace), layers that compute in float32, and a prior on any leaf that the data barely "
        "determine, such as the bias of a rare class. If it has those, it is too ill-conditioned. "
        "Raise max_iterations, standardise the inputs, use a stronger prior, or turn on x64."
    )
    NO_SIGNAL = (
        "The evidence keeps rising as the prior's scale falls to 0: the data give no reason to "
        "move the parameters from the prior's mean. Keep them there, or check the labels."
    )
    UNSETTLED = "The prior's scale did not settle. Start from another, or raise num_samples."


def checked(result: PyTree, faults: dict[Fault, Any]) -> PyTree:
    """The result, unless one of the faults applies."""
    for fault in Fault:
        applies = faults.get(fault, False)
        if not is_concrete(applies):
            result = jax.tree.map(lambda x, applies=applies: jnp.where(applies, np.nan, x), result)
        elif applies:
            raise ValueError(fault.value)
    return result
