"""What every family shares: conversion, shape checks and the rule for edges."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import align, as_array, working_dtype
from jaxobj._core.checks import common_shape
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._core.value import Value


class Distribution(Value, abc.ABC):
    """A batch of distributions of one family: an immutable pytree of its parameters.

    A family implements `_log_prob`, and whichever of `_entropy`, `_cross_entropy` and
    `_kl_divergence` have a closed form. They are compiled, and get arguments from `_align`.
    """

    _discrete: ClassVar[bool] = False

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of distributions."""
        fields = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        return common_shape({name: jnp.shape(x) for name, x in fields.items() if x is not None})

    @property
    def event_shape(self) -> Shape:
        """The shape of one observation."""
        return ()

    def log_prob(self, x: ArrayLike) -> Array:
        """The log-probability of each observation, with no constant dropped.

        It is −inf outside the support and NaN for a NaN observation, both with zero gradient.
        """
        x = as_array(x, "the observation")
        self._check_observation(x.shape)
        return _log_prob(self, x)

    def _check_parameters(self) -> None:
        _ = self.batch_shape

    def _check_observation(self, shape: Shape) -> None:
        check_observation(self, shape)

    def _check_pair(self, q: "Distribution") -> None:
        common_shape({"p's batch": self.batch_shape, "q's batch": q.batch_shape})

    def _align(self, other: Any) -> tuple[Self, Any]:
        return align((self, other))

    @abc.abstractmethod
    def _log_prob(self, x: Array) -> Array: ...

    def _entropy(self) -> Array | None:
        return None

    def _cross_entropy(self, q: Any) -> Array | None:
        return None

    def _kl_divergence(self, q: Any) -> Array | None:
        return None

    def _as_float(self, x: Array) -> Array:
        return x.astype(working_dtype(self))


def check_observation(q: Any, shape: Shape) -> None:
    """Checks observations against anything with a `batch_shape` and an `event_shape`."""
    event, name = tuple(q.event_shape), type(q).__name__
    split = len(shape) - len(event)
    if split < 0 or shape[split:] != event:
        raise ValueError(
            f"One observation of this {name} has shape {event}, but the observations have shape "
            f"{shape}. Put each observation on the last axes."
        )
    common_shape({"the batch of observations": shape[:split], f"the {name}": tuple(q.batch_shape)})


def on_support(log_prob: Array, inside: Array, missing: Array) -> Array:
    """−inf outside the support, and NaN for a missing observation or an invalid parameter.

    `log_prob` must have been computed with a harmless stand-in for such observations.
    """
    outside = jnp.where(missing | jnp.isnan(log_prob), jnp.nan, -jnp.inf).astype(log_prob.dtype)
    return jnp.where(inside, log_prob, outside)


def direct_unless_close(p: Distribution, q: Distribution, direct: Array) -> Array:
    """The cross-entropy of two densities, given its direct formula.

    Near p = q that formula's gradient in q cancels, while the KL's does not. Far away it is the
    entropy and the KL that cancel.
    """
    entropy, kl = p._entropy(), p._kl_divergence(q)
    assert entropy is not None and kl is not None
    return jnp.where(kl < 1, entropy + kl, direct)


@jax.jit
def _log_prob(q: Distribution, x: Array) -> Array:
    q, x = q._align(x)
    return q._log_prob(x)
