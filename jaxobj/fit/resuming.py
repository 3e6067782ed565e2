"""Reads the number of steps taken from an optimiser's state.

Many states have a field named `count`, but some count within a cycle, and some are inside a wrapper
that skips steps. So only the states listed here are trusted, and the count is checked afterwards.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxobj._core.checks import is_concrete
from jaxobj._core.types import PyTree

# These states count their updates, as do optax's ScaleBy...State. They are named and not imported,
# since optax's versions have different ones.
_COUNTERS = frozenset(
    {"AddNoiseState", "EmaState", "FactoredState", "MuonState", "SophiaState", "ProdigyState"}
    | {
        "InjectHyperparamsState",
        "InjectStatefulHyperparamsState",
        "DAdaptAdamWState",
        "MomoAdamState",
    }
)
# These wrappers update their inner state at every step.
_WRAPPERS = frozenset(
    {"tuple", "list", "dict", "OrderedDict", "PriorState", "MaskedState", "PartitionState"}
    | {"MultiTransformState", "ScheduleFreeState"}
)
_ADVICE = (
    "This opt_state does not say how many steps were taken, so training would take the wrong "
    "batches and keys. Pass their number as first_step=."
)


def steps_taken(state: optax.OptState | None) -> Any:
    """The number of updates that led to this state."""
    for count in _counts(state):
        return int(count) if is_concrete(count) else count
    raise ValueError(_ADVICE)


def check_step_count(params: PyTree, counted: Array | int, steps: int) -> PyTree:
    """The parameters, if the count rose by one at each step. Otherwise an error, or NaN."""
    if not is_concrete(counted):
        return jax.tree.map(lambda x: jnp.where(counted == steps, x, jnp.nan), params)
    if counted != steps:
        raise ValueError(_ADVICE)
    return params


def require_state(state: optax.OptState, fresh: optax.OptState) -> None:
    """Raises unless `state` has the layout of a fresh one."""

    def layout(tree: optax.OptState) -> Any:
        return jax.tree.structure(tree), [*map(jnp.shape, jax.tree.leaves(tree))]

    if layout(state) != layout(fresh):
        raise ValueError(
            "opt_state is not this optimiser's state for these parameters. Pass the opt_state of "
            "an earlier result, with its params and the same optimizer."
        )


def _counts(state: Any) -> Iterator[Array]:
    name, of_optax = type(state).__name__, type(state).__module__.startswith("optax.")
    if of_optax and (name in _COUNTERS or name.startswith("ScaleBy")):
        yield from [state.count] if "count" in getattr(state, "_fields", ()) else []
    elif name in _WRAPPERS:
        for part in state.values() if isinstance(state, dict) else state:
            yield from _counts(part)
