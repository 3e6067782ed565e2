"""What the calls that take rows in batches share: their checks, and their faults."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.checks import as_key, is_concrete, whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import Dataset, as_data
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.problem import exact_products
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.networks.linear_model import LinearModel, Settings, require_gaussian_prior

BATCH = 512  # rows: enough for matrix products to run at full speed


class Fault(enum.IntEnum):
    """Why a result does not stand."""

    NONE = 0
    COUPLED = 1
    NOT_FINITE = 2
    UNSOLVED = 3
    NO_SIGNAL = 4
    UNSETTLED = 5


_MESSAGES = {
    Fault.COUPLED: (
        "A row's prediction depends on the other rows of its batch, as under batch norm. Put the "
        "model in evaluation mode."
    ),
    Fault.NOT_FINITE: (
        "The objective or its derivatives are not finite at params. Check the data for NaN and for "
        "targets outside the support, or give such rows a sample_weight of 0."
    ),
    Fault.UNSOLVED: (
        "The linearised model could not be solved: it is too ill-conditioned for max_iterations or "
        "for this precision. Raise max_iterations, standardise the inputs, start from a stronger "
        "prior that covers every leaf, or turn on jax_enable_x64."
    ),
    Fault.NO_SIGNAL: (
        "The evidence keeps rising as the prior's scale falls to 0: the data give no reason to "
        "move the parameters from the prior's mean. Keep them there, or check the labels."
    ),
    Fault.UNSETTLED: "The prior's scale did not settle. Start from another, or raise num_samples.",
}


def on_linear_model(
    function: Callable[..., Any],
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    sample_weight: ArrayLike | None,
    key: Array,
    settings: Settings,
) -> tuple[PyTree, Any]:
    """Checks a call, and runs `function(model, keys)` compiled."""
    params = params_of(params)
    require_gaussian_prior(objective, params)
    arguments = objective, params, as_data(data, sample_weight), as_key(key, "key")
    found = _compute(*arguments, function=function, settings=settings)
    if settings.progress:
        jax.effects_barrier()
    return params, checked(*found)


def as_settings(
    num_samples: int, batch_size: int | None, max_iterations: int, progress: bool
) -> Settings:
    """Checks the options of a call."""
    return Settings(
        whole_number(num_samples, "num_samples", 1),
        as_batch_size(batch_size, BATCH),
        whole_number(max_iterations, "max_iterations", 1),
        bool(progress),
    )


def as_batch_size(given: int | None, default: int) -> int:
    """Checks the rows to a batch."""
    return default if given is None else whole_number(given, "batch_size", 1)


def checked(result: PyTree, fault: Array) -> PyTree:
    """Raises for a fault that is known now. One that is not makes the result NaN."""
    if is_concrete(fault) and fault:
        raise ValueError(_MESSAGES[Fault(int(fault))])
    return jax.tree.map(lambda x: jnp.where(fault == Fault.NONE, x, jnp.nan), result)


def first_fault(faults: dict[Fault, Any]) -> Array:
    """The first that applies."""
    return jnp.select([*faults.values()], [*map(jnp.int32, faults)], jnp.int32(Fault.NONE))


@compiled
def _compute(
    objective: Objective,
    params: PyTree,
    dataset: Dataset,
    key: Array,
    *,
    function: Callable[..., Any],
    settings: Settings,
) -> tuple[Any, Array]:
    keys = jax.random.split(key, 1 + settings.num_samples)
    with exact_products():
        model = LinearModel(objective, params, *dataset, keys[0], settings)
        batches, x = model.batches, model.start
        result, faults = function(model, keys[1:])
        first = {Fault.COUPLED: batches.couples_rows(x), Fault.NOT_FINITE: ~batches.point(x).finite}
    return result, first_fault(first | faults)
