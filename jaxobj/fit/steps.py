"""One optax step on an objective, at the scale of one observation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.derivatives import divide_or_zero
from jaxobj._core.reduction import as_weights, total_weight
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj.fit.updates import has_state, kinked_update
from jaxobj.fit.weight_decay import PriorState
from jaxobj.objectives.objective import Objective, Terms, trainable_kinks
from jaxobj.priors.kinks import scale_kinks

State = tuple[PyTree, optax.OptState]
Record = tuple[Terms, Any]
"""The objective's terms and auxiliary output before a step."""
Step = Callable[[State, Any, dict[str, Any]], tuple[State, Record]]


def stepper(
    objective: Objective,
    params: PyTree,
    dataset: tuple[tuple[Any, ...], Array | None],
    kwargs: dict[str, Any],
    optimizer: optax.GradientTransformation,
    share: float = 1.0,
) -> tuple[State, Step]:
    """The initial state, and a step function for batches with this `share` of the rows."""
    # In bfloat16 a step below 1/256 of a weight would be rounded away.
    start = jax.tree.map(promote, trainable(params))
    state = optimizer.init(start)
    if has_state(state, optax.LookaheadState):
        raise ValueError(
            "optax.lookahead updates a slow and a fast set of parameters, and train keeps one. "
            "Use it in a loop of your own, with optax.LookaheadParams, or pass its inner one."
        )
    if objective.prior is not None and has_state(state, PriorState):
        raise ValueError(
            "The objective and the optimiser both hold a prior, so it would be applied twice. Use "
            "map_objective with a plain optimiser, or mle_objective with with_prior."
        )
    on_data, on_rest, fixed = jnp.asarray(1.0), jnp.asarray(1.0), {}
    if objective.likelihood is not None:
        data, weights = dataset
        num_data = count_observations(objective, merged(start, params), data, weights, kwargs)
        if objective.is_per_observation:
            fixed = {} if weights is None else {"count": share * num_data}
        else:
            if objective.is_log_joint:
                on_rest = jnp.where(num_data == 0, 1, divide_or_zero(on_rest, num_data))
            on_data = on_rest / share
    kinks = scale_kinks(trainable_kinks(objective, params), on_rest)

    def step(state: State, batch: Any, kwargs: dict[str, Any]) -> tuple[State, Record]:
        rows, weights = batch

        def evaluate(x: PyTree, smooth: bool = False) -> tuple[Array, Record]:
            terms, aux = objective.split(
                merged(x, params), rows, weights, fixed | kwargs, smooth=smooth
            )
            pairs = zip(terms, (on_data, on_rest, on_rest), strict=True)
            terms = Terms(*(term * factor.astype(term.dtype) for term, factor in pairs))
            return terms.total, (terms, aux)

        x, opt_state = state
        (value, record), grads = jax.value_and_grad(evaluate, has_aux=True)(x, smooth=any(kinks))
        value, record = evaluate(x) if any(kinks) else (value, record)
        # An impossible observation has zero gradient. Make it NaN, so that it is not just ignored.
        guard = jnp.where(jnp.isfinite(value), 1.0, jnp.nan)
        grads = jax.tree.map(lambda g: g * guard.astype(g.dtype), grads)
        extra = {"value": value, "grad": grads, "value_fn": lambda x: evaluate(x)[0]}
        if has_state(opt_state, optax.contrib.SophiaState):
            extra["obj_fn"] = extra["value_fn"]
        if has_state(opt_state, optax.contrib.SAMState):  # It takes no other argument.
            guarded = jax.grad(lambda x: guard.astype(value.dtype) * evaluate(x)[0])
            extra = {"grad_fn": lambda x, _: guarded(x)}
        updates, opt_state = kinked_update(optimizer, grads, opt_state, x, kinks, **extra)
        return (optax.apply_updates(x, updates), opt_state), record

    return (start, state), step


def count_observations(
    objective: Objective,
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
    kwargs: dict[str, Any],
) -> Array:
    """The total weight of the observations. Without weights, an observation is a row."""
    likelihood = objective.likelihood
    assert likelihood is not None
    found = jax.eval_shape(lambda: likelihood.log_probs(params, data, kwargs)[0])
    return total_weight(jnp.zeros(found.shape[:1], found.dtype), as_weights(weights, found.shape))
