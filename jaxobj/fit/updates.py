"""Exact zeros for L1 terms, with any optimiser and without knowing its step size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from jaxobj._core.types import PyTree
from jaxobj.priors.kinks import Kinks, least_subgradient, stop_at_kink


def searches_lines(state: optax.OptState) -> bool:
    """Whether an optimiser's state shows a line search."""
    return has_state(
        state, (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)
    )


def has_state(state: optax.OptState, kind: Any) -> bool:
    """Whether an optimiser's state holds a part of this type."""
    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return any(isinstance(x, kind) for x in parts)


def kinked_update(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    kinks: Kinks,
    **extra: Any,
) -> tuple[PyTree, optax.OptState]:
    """An optimiser's update for a smooth function plus L1 terms. `grads` is the smooth part's.

    The optimiser gets the subgradient of least norm, and an entry that would cross its kink stops
    there. The extra arguments `value` and `value_fn` include the L1 terms.
    """
    if any(kinks) and has_state(state, optax.contrib.ScheduleFreeState):
        raise ValueError(
            "A schedule-free optimiser returns an average of its iterates, which an L1 term "
            "cannot hold at exact zeros. Use an optimiser with a schedule, such as optax.adam."
        )
    if any(kinks) and has_state(state, optax.contrib.SAMState):
        raise ValueError(
            "SAM takes its gradient at a nearby point, where an L1 term's exact zeros are lost. "
            "Use the optimiser inside it, or a Gaussian prior."
        )
    leaves, structure = jax.tree.flatten(params)

    def each(function: Callable[..., Any], *trees: PyTree) -> PyTree:
        columns = map(structure.flatten_up_to, trees)
        return structure.unflatten(map(function, *columns, leaves, kinks))

    subgradient = each(least_subgradient, grads)
    if "grad" in extra:
        extra["grad"] = subgradient
    if any(kinks) and (function := extra.get("value_fn")):

        @functools.wraps(function)
        def value_fn(trial: PyTree, /, **kwargs: Any) -> Array:
            # A line search must see the point that the step would really reach.
            steps = each(lambda new, x, kink: new if kink is None else new - x, trial)
            steps = each(stop_at_kink, steps, subgradient)
            return function(each(lambda s, x, kink: s if kink is None else x + s, steps), **kwargs)

        extra["value_fn"] = value_fn
    updates, state = optax.with_extra_args_support(optimizer).update(
        subgradient, state, params, **extra
    )
    return each(stop_at_kink, updates, subgradient), state
