"""Exact zeros for L1 terms, under any optimiser and with no step size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxobj._numerics.arrays import PyTree, is_float
from jaxobj.objectives.objective import Objective
from jaxobj.priors.terms import Kink, Kinks, beside


def trainable_kinks(objective: Objective, params: PyTree) -> Kinks:
    """The objective's kinks, for the floating leaves alone."""
    pairs = zip(objective._kinks(params), jax.tree.leaves(params), strict=True)
    return [kink for kink, leaf in pairs if is_float(leaf)]


def offset(x: Array, kink: Kink) -> Array:
    """How far each coordinate is from its kink."""
    return x if kink.loc is None else x - beside(x, kink.loc)


def least_subgradient(gradient: Array, x: Array, kink: Kink | None) -> Array:
    """The subgradient of least norm, given the smooth part's gradient. It is 0 at a minimum."""
    if kink is None:
        return gradient
    rate, side = beside(gradient, kink.rate), jnp.sign(offset(x, kink)).astype(gradient.dtype)
    return gradient + jnp.where(side == 0, -jnp.clip(gradient, -rate, rate), rate * side)


def heading(subgradient: Array, x: Array, kink: Kink) -> Array:
    """The side of its kink that each coordinate is on, or may leave it for: −1, 0 or 1."""
    side = jnp.sign(offset(x, kink))
    return jnp.where(side == 0, -jnp.sign(subgradient).astype(x.dtype), side)


def stop_at_kink(update: Array, subgradient: Array, x: Array, kink: Kink | None) -> Array:
    """Shortens the update of any coordinate that would end on the wrong side of its kink."""
    if kink is None:
        return update
    away = offset(x, kink).astype(update.dtype)
    allowed = heading(subgradient, x, kink).astype(update.dtype) * (away + update) > 0
    return jnp.where(allowed | (beside(x, kink.rate) == 0) | jnp.isnan(update), update, -away)


def cost(x: Array, kink: Kink | None) -> Array | float:
    """Σ rate·|x − loc|."""
    if kink is None:
        return 0.0
    away = offset(x, kink)
    return (beside(x, kink.rate) * away * jnp.sign(away)).sum()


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
    """An optimiser's update for a smooth function, whose gradient is `grads`, plus the kinks.

    `value` and `value_fn` among the extra arguments are of the whole sum.
    """
    leaves, structure = jax.tree.flatten(params)

    def each(function: Callable[..., Any], *trees: PyTree) -> PyTree:
        columns = map(structure.flatten_up_to, trees)
        return structure.unflatten(map(function, *columns, leaves, kinks))

    subgradient = each(least_subgradient, grads)
    if "grad" in extra:
        extra["grad"] = subgradient
    if any(kinks) and (function := extra.get("value_fn")):

        def value_fn(trial: PyTree, **kwargs: Any) -> Array:
            # A line search must see the point that the step would really reach.
            steps = each(lambda new, x, kink: new if kink is None else new - x, trial)
            steps = each(stop_at_kink, steps, subgradient)
            return function(each(lambda s, x, kink: s if kink is None else x + s, steps), **kwargs)

        extra["value_fn"] = value_fn
    updates, state = optax.with_extra_args_support(optimizer).update(
        subgradient, state, params, **extra
    )
    return each(stop_at_kink, updates, subgradient), state
