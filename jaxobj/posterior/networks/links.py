"""Moves a distribution along a straight line in its family's unconstrained parameters.

A model that returns `probs=sigmoid(z)` is the same as one that returns `logits=z`, and must have
the same linearisation. So a change in a probability is applied to its logit, and a change in a
positive number to its logarithm. Any change then gives a valid distribution.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import divide_or_zero
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.multivariate_normal import MultivariateNormal

_POSITIVE = ("concentration", "concentration0", "concentration1", "rate", "dispersion", "df")


def moved(q: Any, change: Any) -> Any:
    """`q` after a first-order `change`: a tree like it, with `None` for parameters that stay."""
    new = copy.copy(q)
    for name, step in vars(change).items():
        if name not in q.static_fields and jax.tree.leaves(step):
            vars(new).update(_moved_parameter(q, name, vars(q)[name], step))
    return new


def _moved_parameter(q: Distribution, name: str, value: Any, step: Any) -> dict[str, Any]:
    """The new attributes. Where the family has an unconstrained form, they are in that form."""
    if isinstance(value, Distribution):
        return {name: moved(value, step)}
    if name == "probs" and isinstance(q, Categorical):
        return {name: None, "logits": jnp.log(value) + divide_or_zero(step, value)}
    if name == "probs" and "logits" in vars(q) and not isinstance(q, Classes):
        logits = jnp.log(value) - jnp.log1p(-value)
        return {name: None, "logits": logits + divide_or_zero(step, value * (1 - value))}
    if f"log_{name}" in vars(q):
        return {name: None, f"log_{name}": jnp.log(value) + divide_or_zero(step, value)}
    if isinstance(q, MultivariateNormal) and name != "loc":
        if name == "covariance":
            value, step = jax.jvp(jnp.linalg.cholesky, (value,), (step,))
        diagonal = jnp.broadcast_to(jnp.eye(value.shape[-1], dtype=bool), value.shape)
        scaled = _scaled(value, jnp.where(diagonal, step, 0))
        return {"covariance": None, "scale_tril": jnp.where(diagonal, scaled, value + step)}
    if name in _POSITIVE and type(q).__module__.startswith("jaxobj."):
        return {name: _scaled(value, step)}
    return {name: jax.tree.map(jnp.add, value, step)}


def _scaled(value: Array, step: Array) -> Array:
    return value * jnp.exp(divide_or_zero(step, value))
