"""The prior that AdamW's decoupled weight decay implies."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, Range, is_concrete
from jaxobj._core.types import ArrayLike
from jaxobj.objectives.minibatch import as_num_data
from jaxobj.priors.densities import gaussian_prior
from jaxobj.priors.prior import Prior
from jaxobj.priors.selection import Select

_DECAY_RATE = Range("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


def implied_prior(
    opt_state: optax.OptState,
    *,
    weight_decay: ArrayLike,
    num_data: ArrayLike,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    select: Select = None,
) -> Prior:
    """The Gaussian prior that has the same effect on the weights as AdamW's decay.

    Each weight has the precision `num_data · weight_decay · (√v̂ + eps)`, where v̂ is Adam's
    bias-corrected mean of its squared gradients. AdamW's step is

        −learning_rate · (m̂ + weight_decay · (√v̂ + eps) · w) / (√v̂ + eps),

    so it stops where the gradient of the mean NLL cancels the gradient of this prior.

    The prior depends on the data and on the run, since v̂ includes the minibatch noise. For a
    network, the run ends at a stationary point, which may not be a minimum. It gets close to that
    point only if `weight_decay` times the sum of the learning rates is well above 1.

    Args:
        opt_state: Any optax state that holds one Adam state, or an NNX optimiser. The loss must
            have been a mean NLL. Leaves that Adam does not update get a flat prior.
        weight_decay: The scalar that was passed to AdamW.
        num_data: The total weight of the whole data set: its rows, or its unmasked tokens.
        b2: The scalar that was passed to AdamW.
        eps: The scalar that was passed to AdamW.
        select: The leaves that decay, as for `gaussian_prior`. You can pass AdamW's `mask`.

    Returns:
        A `gaussian_prior` whose `precision` is a tree like the parameters.

    Examples:
        >>> adamw, w = optax.adamw(1e-3, weight_decay=0.1), jnp.ones(2)
        >>> _, state = adamw.update(jnp.array([0.5, -2.0]), adamw.init(w), w)
        >>> print(implied_prior(state, weight_decay=0.1, num_data=100).precision.round(2))
        [ 5. 20.]
    """
    adam = _adam_state(opt_state)
    _require_injected(opt_state, b2=b2, eps=eps)
    (count,) = jax.tree.leaves(adam.count)  # NNX keeps it in a variable.
    if is_concrete(count) and np.any(np.asarray(count) == 0):
        raise ValueError(
            "This Adam state has seen no gradient, and so implies no prior yet. Pass the state "
            "from the end of training."
        )
    rate = _scalar(weight_decay, "weight_decay", NON_NEGATIVE)
    floor, total = _scalar(eps, "eps", NON_NEGATIVE), POSITIVE.or_nan(as_num_data(num_data))
    decay = _scalar(b2, "b2", _DECAY_RATE)

    def precision(squares: Any) -> Array | float:
        if isinstance(squares, optax.MaskedNode):
            return 0.0
        squares = promote(jnp.asarray(squares))
        like = squares.dtype
        correction = -jnp.expm1(jnp.asarray(count, like) * jnp.log(decay.astype(like)))
        strength = total.astype(like) * rate.astype(like)
        return strength * (jnp.sqrt(squares / correction) + floor.astype(like))

    precisions = jax.tree.map(precision, adam.nu, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    return gaussian_prior(precision=precisions, select=select)


def _adam_state(state: Any) -> optax.ScaleByAdamState:
    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, optax.ScaleByAdamState))
    found = [x for x in parts if isinstance(x, optax.ScaleByAdamState)]
    if not found:
        raise TypeError(
            "opt_state holds no Adam state. Pass the state of optax.adamw, such as train's "
            ".opt_state. For a decay that is added to the gradient, use from_l2_coefficient."
        )
    if len(found) > 1:
        raise ValueError(
            f"opt_state holds {len(found)} Adam states, each with settings of its own. Pass one at "
            "a time, with select= for its leaves, and add the priors."
        )
    return found[0]


def _require_injected(state: Any, **given: Any) -> None:
    """`optax.inject_hyperparams` keeps the settings in the state, where they can be checked."""
    for part in jax.tree.leaves(state, is_leaf=lambda x: hasattr(x, "hyperparams")):
        for name in given.keys() & getattr(part, "hyperparams", {}).keys():
            (held,) = jax.tree.leaves(part.hyperparams[name])
            if not is_concrete((held, given[name])):
                continue
            if not math.isclose(np.asarray(given[name], held.dtype), held, rel_tol=1e-6):
                raise ValueError(
                    f"opt_state was made with {name}={float(held):.6g}, and not {given[name]}. "
                    f"Pass that as {name}=."
                )


def _scalar(x: ArrayLike, name: str, allowed: Range) -> Array:
    if callable(x):
        raise TypeError(f"{name} is a schedule. Pass its value at the last step.")
    value = allowed.parameter(x, name)
    if value.ndim:
        raise ValueError(f"{name} has shape {value.shape}. Pass one number, as to optax.adamw.")
    return allowed.or_nan(value)
