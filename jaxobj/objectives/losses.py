"""The mean negative log-likelihood, and the mean squared error."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_array, as_float, promote
from jaxobj._core.checks import require_one_index, whole_number
from jaxobj._core.reduction import as_weights, weighted_mean
from jaxobj._core.types import ArrayLike
from jaxobj._special.exact import lost_to_rounding, rounded_here
from jaxobj.distributions.linear_categorical import LinearCategorical
from jaxobj.distributions.padding import is_built_in, replace_padding
from jaxobj.distributions.streamed import streamed_nll
from jaxobj.information import self_information


def nll(
    q: Any, x: ArrayLike, *, sample_weight: ArrayLike | None = None, count: ArrayLike | None = None
) -> Array:
    """The mean negative log-likelihood: Σ sample_weight·(−q.log_prob(x)) / count.

    Args:
        q: A batch of distributions, or any other object with a `log_prob`.
        x: The observations, of shape (*batch, *event).
        sample_weight: Non-negative frequencies or a boolean mask, of shape (*batch). An observation
            of zero weight may be NaN or outside the support.
        count: The divisor; by default the total weight.

    Returns:
        A scalar, in float32 at least.

    Examples:
        >>> from jaxobj import Categorical
        >>> q = Categorical(logits=[[2.0, 0.0], [0.0, 1.0]])
        >>> labels = jnp.array([0, -100])
        >>> print(f"{nll(q, labels, sample_weight=labels >= 0):.4f}")
        0.1269
    """
    require_one_index({"x": x, "sample_weight": sample_weight})
    if isinstance(q, LinearCategorical):
        return streamed_nll(q, x, sample_weight, count)
    if sample_weight is not None and not is_built_in(q):
        x = as_array(x, "x")
        scored = jax.eval_shape(lambda x: self_information(q, x), x)
        x = replace_padding(q, x, cast(Array, as_weights(sample_weight, scored.shape)) != 0)
    return weighted_mean(self_information(q, x), sample_weight=sample_weight, count=count)


def mse(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    event_ndims: int | None = None,
    sample_weight: ArrayLike | None = None,
    count: ArrayLike | None = None,
) -> Array:
    """The mean over observations of ‖prediction − target‖², reduced as by `weighted_mean`.

    Each observation's squared errors are summed, not averaged. A target that is not finite has zero
    gradient, so a zero weight removes its observation.

    Args:
        prediction: Of shape (*observations, *event).
        target: Of the same shape.
        event_ndims: The number of last axes that are summed; by default all but the first. With 0
            the result is the mean over all entries.
        sample_weight: Of shape (*observations), such as a (batch, time) mask.
        count: The divisor; by default the total weight.

    Returns:
        A scalar, in float32 at least.

    Examples:
        >>> print(mse([[1.0, 2.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 1.0]]))
        3.0
        >>> print(mse([[1.0, 2.0]], [[0.0, 0.0]], event_ndims=0, sample_weight=[[True, False]]))
        1.0
    """
    given = {"prediction": prediction, "target": target}
    require_one_index({**given, "sample_weight": sample_weight})
    prediction, target = promote((as_float(prediction, "prediction"), as_float(target, "target")))
    if prediction.shape != target.shape:
        raise ValueError(
            f"prediction has shape {prediction.shape} but target has shape {target.shape}. Make "
            "them equal: drop a stray axis of size 1 with x[..., 0], or add one with x[..., None]."
        )
    rank = min(target.ndim, 1)
    weights = None if sample_weight is None else as_array(sample_weight, "sample_weight")
    if event_ndims is not None:
        rank = target.ndim - whole_number(event_ndims, "event_ndims", 0)
        if rank < 0:
            raise ValueError(
                f"event_ndims is {event_ndims}, but target has shape {target.shape}. Pass the "
                "number of last axes that one observation has."
            )
    elif weights is not None and (axes := weights.ndim) > 1:
        raise ValueError(
            f"sample_weight has {axes} axes, but mse takes one weight for each row. To weight "
            f"the first {axes} axes, pass event_ndims={max(target.ndim - axes, 0)}."
        )
    known = jnp.isfinite(target)
    error = prediction - target
    for sign, (name, x) in zip((1, -1), given.items(), strict=True):
        if (lost := lost_to_rounding(x, error, name)) is not None:
            error = rounded_here(error) + sign * lost
    error = jnp.where(known, error, 0)
    squares = jnp.where(known, error * error, lax.stop_gradient(jnp.abs(target)))
    rows = squares.sum(tuple(range(rank, squares.ndim)))
    return weighted_mean(rows, sample_weight=sample_weight, count=count)
