"""The Fisher matrix, from the library's own KL.

It is the Hessian of KL(q‖q′) at q′ = q, with q′ following the model's Jacobian. So one piece of
code gives Gauss-Newton's matrix for least squares, and IRLS's for a GLM.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import promote
from jaxobj._core.derivatives import derivative, jacobian
from jaxobj._core.trees import merged, trainable
from jaxobj.distributions.base import Distribution, is_elementwise
from jaxobj.distributions.empirical import Empirical
from jaxobj.distributions.registry import KL
from jaxobj.information import kl_divergence


def has_kl(q: Any) -> bool:
    """Whether this is a distribution of a family that has a closed-form KL."""
    return isinstance(q, Distribution) and not isinstance(q, Empirical) and KL(q, q) is not None


def has_fisher(q: Any) -> bool:
    """Whether it has that, or gives its Fisher matrix directly."""
    return isinstance(q, Distribution) and (q.fisher_form() is not None or has_kl(q))


def local_divergence(model: Callable[[Any], Distribution], x: Any) -> Callable[[Any], Array]:
    """A function of a step from `x`, whose Hessian at 0 is each observation's Fisher matrix."""

    def floats(x: Any) -> tuple[Distribution, Distribution]:
        q = model(x)
        return trainable(q), q

    _, push, _, q = jacobian(floats, x, has_aux=True)
    from_kl = _elementwise_divergence if is_elementwise(q) else _divergence
    divergence = q.fisher_form() or from_kl(q)
    return lambda step: divergence(push(step))


def _divergence(q: Distribution) -> Callable[[Distribution], Array]:
    """KL(q‖q + change), where the change is a tree like q's floating leaves."""
    return lambda change: kl_divergence(q, merged(jax.tree.map(jnp.add, trainable(q), change), q))


def _elementwise_divergence(q: Distribution) -> Callable[[Distribution], Array]:
    """KL(q‖q + change) to second order, for a family whose parameters are scalars.

    Its coefficients are found once, and then cost one product for each direction tried.
    """
    leaves, structure = jax.tree.flatten(trainable(q))
    leaves = [jnp.broadcast_to(leaf, q.batch_shape) for leaf in promote(leaves)]
    gradient = jax.grad(lambda moved: kl_divergence(q, merged(structure.unflatten(moved), q)).sum())
    fisher = [
        derivative(lambda leaf, i=i: gradient([*leaves[:i], leaf, *leaves[i + 1 :]]))(leaves[i])
        for i in range(len(leaves))
    ]
    # XLA would recompute a chain of cheap operations for each direction, but stores a quotient.
    one = lax.optimization_barrier(jnp.ones((), leaves[0].dtype))
    fisher = jax.tree.map(lambda coefficient: coefficient / one, fisher)

    def divergence(change: Distribution) -> Array:
        steps = [jnp.broadcast_to(step, q.batch_shape) for step in promote(jax.tree.leaves(change))]
        pairs = ((i, j) for i in range(len(steps)) for j in range(len(steps)))
        return jnp.asarray(sum(0.5 * fisher[i][j] * steps[i] * steps[j] for i, j in pairs))

    return divergence
