"""Checks whether an optimiser that receives a prior's gradient will end at the MAP.

An optax optimiser is a pair of opaque functions, so this runs it on a tiny copy of the parameters
and looks at its updates. The result can only raise an error. It never changes a step.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxobj._core.arrays import is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.types import PyTree
from jaxobj.fit.updates import has_state, searches_lines

_STEPS = 256
"""Enough for a warm-up to leave a learning rate of 0, and for an accumulation to end."""


class Behaviour(NamedTuple):
    """What an optimiser was seen to do."""

    decays: Any = False
    sums: Any = False
    ascends: Any = False


def check_optimizer(optimizer: Any, params: PyTree, state: optax.OptState, kinked: bool) -> None:
    """Raises if this optimiser, wrapped in `with_prior`, would not end at the MAP."""
    seen = Behaviour() if searches_lines(state) else _behaviour(optimizer, params)
    if seen.sums or has_state(state, optax.ApplyEvery):
        raise ValueError(
            "The optimiser inside with_prior sums the gradients of several calls, so the prior "
            "would count once for each. Accumulate outside: "
            "optax.MultiSteps(with_prior(optimizer, prior, num_data), k, use_grad_mean=False)."
        )
    if seen.decays:
        raise ValueError(
            "The optimiser inside with_prior has a weight decay of its own, so it would not end "
            "at the MAP. Use optax.adam in place of adamw, or pass weight_decay=0."
        )
    if seen.ascends and kinked:
        raise ValueError(
            "The transformation inside with_prior steps up the gradient, so it is only part of an "
            "optimiser, and an L1 prior must see the finished step. Wrap the whole chain, "
            "learning rate included: with_prior(optax.chain(...), prior, num_data)."
        )


def _behaviour(optimizer: Any, params: PyTree) -> Behaviour:
    # A mask may depend on a leaf's path and rank, so the tiny copy keeps both.
    shapes = jax.tree.map(
        lambda x: np.ones((1,) * np.ndim(x), np.float32) if is_float(x) else None, params
    )
    experiment = jax.jit(lambda: _experiment(optimizer, shapes))
    try:
        captured = jax.make_jaxpr(experiment)().consts
    except (TypeError, ValueError):  # It needs arguments or shapes that only its user has.
        return Behaviour()
    if not is_concrete(captured):  # Such as a learning rate under vmap.
        return Behaviour()
    lowered = experiment.lower()
    return _run(_Program(lowered.as_text(), lowered))


@dataclasses.dataclass(frozen=True)
class _Program:
    text: str
    lowered: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _run(program: _Program) -> Behaviour:
    """A compiled program runs at once, even while the caller is being traced."""
    return jax.device_get(program.lowered.compile({"xla_backend_optimization_level": 0})())


def _experiment(optimizer: Any, ones: PyTree) -> Behaviour:
    def update(weight: Any, gradient: Any, state: optax.OptState) -> tuple[PyTree, Any]:
        params, grads = optax.tree.scale(weight, ones), optax.tree.scale(gradient, ones)
        step = optax.with_extra_args_support(optimizer).update
        if has_state(state, optax.contrib.SAMState):  # It takes no other argument.
            return step(grads, state, params, grad_fn=lambda *_: grads)
        return step(grads, state, params, value=jnp.ones((), jnp.float32))

    def total_update(weight: Array, gradient: Array) -> Array:
        """The sum of each leaf's updates, while the leaf is held at `weight`."""

        def advance(state: optax.OptState, _: None) -> tuple[optax.OptState, Array]:
            updates, new = update(weight, gradient, state)
            if isinstance(new, optax.contrib.ScheduleFreeState):
                # Its updates include the rounding error of its averages. The steps of z do not.
                updates = optax.tree.sub(new.z, state.z)  # pyright: ignore[reportAttributeAccessIssue]
            return new, jnp.stack([x.sum() for x in jax.tree.leaves(updates)])

        state = optimizer.init(optax.tree.scale(weight, ones))
        return lax.scan(advance, state, length=_STEPS)[1].sum(0)

    trials = np.array([[1, 0], [0.5, 0], [1, 1]], np.float32)
    large, small, pushed = lax.map(lambda trial: total_update(*trial), trials)
    sums = False
    if has_state(state := optimizer.init(ones), optax.MultiStepsState):
        # At the start of a cycle, a running mean discards its old value and a running sum does not.
        held = optax.tree.get_all_with_path(state, "acc_grads")[0][1]
        filled = optax.tree.set(state, acc_grads=optax.tree.ones_like(held))
        held = optax.tree.get_all_with_path(update(1.0, 0.0, filled)[1], "acc_grads")[0][1]
        sums = jnp.greater(optax.tree.sum(held), 0)
    return Behaviour((large < small).any(), sums, (pushed > large).any())
