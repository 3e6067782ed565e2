"""The mean negative log-likelihood, and the mean squared error."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_array, as_float, is_float, promote
from jaxobj._core.reduction import weighted_mean
from jaxobj._core.types import ArrayLike
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.classes import class_numbers
from jaxobj.distributions.linear_categorical import LinearCategorical
from jaxobj.information import self_information


def nll(
    q: Any, x: ArrayLike, *, sample_weight: ArrayLike | None = None, count: ArrayLike | None = None
) -> Array:
    """The mean of −q.log_prob(x), reduced as by `weighted_mean`.

    `q` is any object with a `log_prob`.

    Examples:
        >>> from jaxobj import Categorical
        >>> q = Categorical(logits=[[2.0, 0.0], [0.0, 1.0]])
        >>> labels = jnp.array([0, -100])
        >>> print(f"{nll(q, labels, sample_weight=labels >= 0):.4f}")
        0.1269
    """
    if sample_weight is not None:
        x = _replace_padding(q, as_array(x, "x"), as_array(sample_weight, "sample_weight"))
    return weighted_mean(self_information(q, x), sample_weight=sample_weight, count=count)


def mse(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    count: ArrayLike | None = None,
) -> Array:
    """The mean over rows of ‖prediction − target‖², reduced as by `weighted_mean`.

    Rows lie on the first axis, and each row's squared errors are summed, not averaged. A target
    that is not finite has zero gradient, so a zero weight removes its row.

    Examples:
        >>> print(mse([[1.0, 2.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 1.0]]))
        3.0
    """
    prediction, target = promote((as_float(prediction, "prediction"), as_float(target, "target")))
    if prediction.shape != target.shape:
        raise ValueError(
            f"prediction has shape {prediction.shape} but target has shape {target.shape}. Make "
            "them equal: drop a stray axis of size 1 with x[..., 0], or add one with x[..., None]."
        )
    known = jnp.isfinite(target)
    error = jnp.where(known, prediction - target, 0)
    squares = jnp.where(known, error * error, lax.stop_gradient(jnp.abs(target)))
    rows = squares.sum(tuple(range(1, squares.ndim)))
    return weighted_mean(rows, sample_weight=sample_weight, count=count)


def _replace_padding(q: Any, x: Array, weights: Array) -> Array:
    """Swaps the observations of zero weight for ones that suit `q` better."""
    if weights.shape != x.shape or x.dtype == bool or not x.size:
        return x
    kept = weights != 0
    if isinstance(q, LinearCategorical):
        # An impossible label tells the head early that a token has no gradient.
        return jnp.where(kept, class_numbers(x, q.num_classes), -1) if not is_float(x) else x
    if isinstance(q, Distribution):
        return x
    # Another library's gradient may be NaN at padding, but is not at a real observation.
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    real = jnp.where(kept.any(), jnp.where(kept, x, lowest).max(), 1)
    return jnp.where(kept, x, lax.stop_gradient(real))
