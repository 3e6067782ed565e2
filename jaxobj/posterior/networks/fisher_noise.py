"""Random vectors whose covariance is the Fisher matrix: Jᵀ·√H·noise, for each observation's H."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float
from jaxobj._core.programs import flow
from jaxobj._solver.fisher import local_divergence
from jaxobj._solver.krylov import positive
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.independent import Independent

Outputs = list[Array]
Model = Callable[[Outputs], Distribution]
Noise = Callable[[tuple[int, ...]], Array]
"""Draws independent numbers of mean 0 and variance 1."""


def fisher_noise(model: Model, x: Outputs, weights: Array, noise: Noise) -> Outputs:
    """A draw for the model at `x`. `weights` has an entry for each observation."""
    q = jax.eval_shape(model, x)
    if isinstance(q, Independent):  # Its coordinates are observations of their own.
        shape = weights.shape + q.event_shape[: q.ndims]
        weights = lax.broadcast_in_dim(weights, shape, range(weights.ndim))
        return fisher_noise(lambda x: _coordinates(model(x)), x, weights, noise)
    of_family = _of_classes if isinstance(q, Classes) else _of_blocks
    features, root = of_family(model, x, weights.shape)
    values, pull = jax.vjp(features, x)
    # A flat draw has the same numbers, and under `vmap` it compiles four times as fast.
    standard = noise((values.size,)).reshape(values.shape).astype(values.dtype)
    scaled = jnp.sqrt(weights)[..., None] * root(values, standard)
    return pull(jnp.where(weights[..., None] == 0, 0, scaled).astype(values.dtype))[0]


def _coordinates(q: Any) -> Distribution:
    return q.q


def _of_classes(model: Callable[[Outputs], Any], x: Outputs, shape: tuple[int, ...]) -> Any:
    """In the probabilities, the Fisher matrix is diag(1/p)."""

    def features(x: Outputs) -> Array:
        probs = model(x).probs
        return jnp.broadcast_to(probs, (*shape, probs.shape[-1]))

    return features, lambda probs, noise: jnp.where(probs > 0, noise * lax.rsqrt(probs), 0)


def _of_blocks(model: Model, x: Outputs, shape: tuple[int, ...]) -> Any:
    """Each observation has a small Fisher matrix, in those of its parameters that move."""

    def leaves(x: Outputs) -> list[Array]:
        return jax.tree.leaves(model(x).aligned(rank=len(shape)))

    fixed, structure = jax.tree.flatten(model(x).aligned(rank=len(shape)))
    reached = flow(jax.make_jaxpr(leaves)(x).jaxpr, [True] * len(x))[0]
    events = {i: a.shape[len(shape) :] for i, a in enumerate(fixed) if reached[i] and is_float(a)}
    ends = np.cumsum([*map(math.prod, events.values())])

    def features(x: Outputs) -> Array:
        found = leaves(x)
        parts = (jnp.broadcast_to(found[i], shape + event) for i, event in events.items())
        return jnp.concatenate([part.reshape(*shape, -1) for part in parts], -1)

    def rebuilt(values: Array) -> Distribution:
        parts = dict(zip(events, jnp.split(values, ends[:-1], -1), strict=True))
        moved = [
            parts[i].reshape(shape + events[i]) if i in parts else a for i, a in enumerate(fixed)
        ]
        return structure.unflatten(moved)

    def root(values: Array, noise: Array) -> Array:
        each = local_divergence(rebuilt, values)
        product = jax.linearize(jax.grad(lambda step: each(step).sum()), jnp.zeros_like(values))[1]
        units = jnp.eye(values.shape[-1], dtype=values.dtype)
        blocks = jax.vmap(lambda e: product(jnp.broadcast_to(e, values.shape)), out_axes=-1)(units)
        scale = jnp.sqrt(jnp.diagonal(blocks, axis1=-2, axis2=-1))
        if values.shape[-1] == 1:
            return scale * noise
        # A block may be singular, as a triangular factor's is, and then has no Cholesky factor.
        sizes, axes = jnp.linalg.eigh(blocks / positive(scale[..., None] * scale[..., None, :]))
        return scale * (axes * (jnp.sqrt(sizes.clip(0)) * noise)[..., None, :]).sum(-1)

    return features, root
