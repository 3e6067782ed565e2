"""A prior as weight decay, and weight decay as a prior."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj._core.checks import NON_NEGATIVE, POSITIVE, Range, is_concrete
from jaxobj._core.trees import floating, merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj.fit.inspection import check_optimizer
from jaxobj.fit.updates import has_state, kinked_update, searches_lines
from jaxobj.objectives.minibatch import as_num_data
from jaxobj.priors.densities import GaussianPrior, gaussian_prior
from jaxobj.priors.kinks import scale_kinks
from jaxobj.priors.prior import Prior, as_prior
from jaxobj.priors.selection import Select


class PriorState(NamedTuple):
    """The state of a `with_prior` optimiser."""

    inner: optax.OptState


def with_prior(
    optimizer: optax.GradientTransformation, prior: Callable[[PyTree], Any], num_data: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """Adds a prior to an optimiser, so that training on the *mean* NLL ends at the MAP.

    The gradient of −log p(params)/num_data is added before `optimizer` sees the gradient, and so
    before momentum or Adam's scaling. Decoupled decay (AdamW, Lion) is added afterwards, and ends
    at a different point: see `implied_prior`. With full batches, L1 terms give exact zeros.

    Wrap the whole chain. A transformation outside `with_prior`, such as clipping, changes the point
    where training ends, and this cannot be detected. Only gradient accumulation
    (`optax.MultiSteps`) goes outside.

    Args:
        optimizer: A whole optax optimiser. `init` runs it on a tiny example, and raises if it
            decays the weights itself or sums the gradients of several calls. That check is skipped
            if its hyperparameters are being traced.
        prior: Any prior, or a function that returns log p(params).
        num_data: The total weight of the whole data set: its rows, or its unmasked tokens.

    Returns:
        An optax optimiser, whose `update` needs the parameters.

    Examples:
        >>> optimizer = with_prior(optax.sgd(1.0), gaussian_prior(scale=0.5), num_data=100)
        >>> w = jnp.array(1.0)
        >>> print(f"{optimizer.update(0 * w, optimizer.init(w), w)[0]:.2f}")
        -0.04
    """
    require_optimizer(optimizer)
    density, share = as_prior(prior), 1 / POSITIVE.or_nan(as_num_data(num_data))

    def penalty(params: PyTree, smooth: bool = False) -> Array:
        log_density = density.smooth_part(params) if smooth else density(params)
        return -log_density * share.astype(log_density.dtype)

    def with_prior_gradient(grads: PyTree, params: PyTree) -> PyTree:
        return jax.tree.map(
            lambda moved, g, more: g + more.astype(g.dtype) if moved and g is not None else g,
            jax.tree.unflatten(jax.tree.structure(params), floating(params)),
            grads,
            jax.grad(lambda x: penalty(merged(x, params), smooth=True))(trainable(params)),
        )

    def init(params: PyTree) -> PriorState:
        state = optimizer.init(params)
        if has_state(state, PriorState):
            raise ValueError(
                "with_prior wraps another with_prior, which would apply a prior twice. Wrap once, "
                "and join priors on different leaves with first + second."
            )
        check_optimizer(optimizer, params, state, any(density.kinks(params)))
        return PriorState(state)

    def update(
        grads: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PriorState]:
        if params is None:
            raise ValueError("A prior needs the parameters: call update(grads, state, params).")
        if loss := extra.get("value_fn"):
            # A line search reads from the signature which of the extra arguments to pass.
            whole = functools.wraps(loss)(lambda x, /, **kwargs: loss(x, **kwargs) + penalty(x))
            extra["value_fn"] = whole
            if searches_lines(state):
                # A value and gradient cached by the line search hold the prior already.
                names = extra.keys() & inspect.signature(loss).parameters
                own = functools.partial(loss, **{name: extra[name] for name in names})
                extra["value"], grads = jax.value_and_grad(own)(params)
        if "value" in extra:
            extra["value"] = extra["value"] + penalty(params)
        if gradient := extra.get("grad_fn"):  # SAM steps by the gradient that this gives it.
            extra["grad_fn"] = lambda x, *rest: with_prior_gradient(gradient(x, *rest), x)
        if function := extra.get("obj_fn"):
            extra["obj_fn"] = lambda x: function(x) + penalty(x, smooth=True)
        grads = with_prior_gradient(grads, params)
        kinks = scale_kinks(density.kinks(params), share)
        updates, inner = kinked_update(optimizer, grads, state.inner, params, kinks, **extra)
        return updates, PriorState(inner)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def to_l2_coefficient(prior: Prior, num_data: ArrayLike) -> Array:
    """The weight decay λ = 1/(num_data·scale²) that corresponds to a prior, for a mean NLL.

    Add it before the optimiser: `optax.chain(optax.add_decayed_weights(λ, prior.mask), adam)`.
    It is not the `weight_decay` of `optax.adamw`: for that, see `implied_prior`.

    Args:
        prior: A `gaussian_prior` with mean 0 and one scale.
        num_data: The total weight of the whole data set: its rows, or its unmasked tokens.

    Returns:
        The scalar λ.

    Examples:
        >>> print(f"{to_l2_coefficient(gaussian_prior(scale=0.5), num_data=100):.2f}")
        0.04
    """
    if not isinstance(prior, GaussianPrior):
        raise TypeError(
            "Only a single gaussian_prior is weight decay. For any other prior use "
            "with_prior(optimizer, prior, num_data)."
        )
    widths = jax.tree.leaves((prior.scale, prior.precision))
    first = widths[0].ravel()[0]
    one_scale = (len(widths) == 1 and widths[0].size == 1) or _all_equal(widths, first)
    if not one_scale or not _all_equal(jax.tree.leaves(prior.loc), 0):
        raise ValueError(
            "Weight decay pulls every weight towards 0 at one rate, but this prior is not known "
            "to have a zero mean and a single scale. Use with_prior(optimizer, prior, num_data)."
        )
    precision = _valid(first, NON_NEGATIVE) if prior.scale is None else _valid(first) ** -2
    return precision / _valid(as_num_data(num_data))


def from_l2_coefficient(value: ArrayLike, num_data: ArrayLike, *, select: Select = None) -> Prior:
    """The Gaussian prior N(0, 1/(num_data·λ)) that corresponds to a weight decay λ on a mean NLL.

    Args:
        value: The weight decay λ, which adds λ·w to the gradient of the mean NLL.
        num_data: The total weight of the whole data set: its rows, or its unmasked tokens.
        select: The leaves that decay, as for `gaussian_prior`.

    Returns:
        `gaussian_prior(precision=λ·num_data, select=select)`.

    Examples:
        >>> print(f"{from_l2_coefficient(0.04, num_data=100).precision:.1f}")
        4.0
    """
    rate = NON_NEGATIVE.parameter(value, "The L2 coefficient")
    return gaussian_prior(precision=rate * _valid(as_num_data(num_data)), select=select)


def require_optimizer(optimizer: Any) -> None:
    """Raises unless this is an optax optimiser."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser, such as optax.adam(1e-2), but is {optimizer!r}."
        )


def _valid(x: Array, allowed: Range = POSITIVE) -> Array:
    """`allowed.or_nan`, keeping a Python number weak so that it never widens float32 weights."""
    return x * jnp.where(allowed.contains(x), 1.0, jnp.nan)


def _all_equal(arrays: list[Array], value: Any) -> bool:
    return is_concrete((arrays, value)) and all(
        np.all(np.asarray(x) == np.asarray(value)) for x in arrays
    )
