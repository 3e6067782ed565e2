"""The likelihood of a linearised model, as sums over batches of rows. All of this is traced.

A `step` is a flat vector: the parameters, less those at which the model was linearised. Functions
take many steps at once, on a first axis, so that the model's forward pass serves them all.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import is_float, promote
from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.derivatives import jacobian
from jaxobj._core.programs import flow
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._core.rows import model_couples_rows, rows_of
from jaxobj._core.trees import trainable
from jaxobj._core.types import Shape
from jaxobj._kernels.tiles import even_part
from jaxobj._solver.batches import sum_over_batches
from jaxobj._solver.fisher import has_fisher, local_divergence
from jaxobj._solver.flat import FlatObjective
from jaxobj.distributions.linear_categorical import densely, heads
from jaxobj.posterior.networks.fisher_noise import Noise, fisher_noise
from jaxobj.posterior.networks.links import moved

BATCH = 512  # rows: enough for matrix products to run at full speed
_CHECKED_ROWS = 64


class Shapes(NamedTuple):
    """What is known of a model before it runs."""

    observations: Shape
    batch_size: int
    moving: tuple[bool, ...]  # for each leaf of the distribution, whether the parameters reach it

    @classmethod
    def of(cls, flat: FlatObjective, x: Array, batch_size: int) -> "Shapes":
        """It also refuses a model that has no Fisher matrix."""

        def outputs(x: Array) -> tuple[list[Array], Array]:
            q = _distribution(flat, x)
            if not has_fisher(q):
                raise TypeError(
                    "The Fisher matrix needs an objective built from log_likelihood(model), in a "
                    "family with a closed-form KL. Register one with jaxobj.extend.register_kl, or "
                    "use laplace_approximation, which takes the Hessian."
                )
            return jax.tree.leaves(q), q.log_prob(flat.data[-1])

        program, (leaves, log_probs) = jax.make_jaxpr(outputs, return_shape=True)(x)
        shape, reached = log_probs.shape, flow(program.jaxpr, [True])[0]
        if not shape or not shape[0]:
            raise ValueError(f"The observations have shape {shape}. Put rows on a first axis.")
        moving = tuple(is_float(x) and flag for x, flag in zip(leaves, reached, strict=False))
        return cls(shape, even_part(shape[0], batch_size), moving)


class LinearLikelihood:
    """The likelihood of the model made linear about the initial parameters."""

    def __init__(self, flat: FlatObjective, shapes: Shapes) -> None:
        self.flat, self.shapes = flat, shapes
        self.anchor = flat.layout.ravel(trainable(flat.initial_params))
        self.weights = as_weights(flat.weights, shapes.observations)

    def num_data(self) -> Array:
        """The total weight of the observations."""
        return total_weight(jnp.zeros(self.shapes.observations, self.anchor.dtype), self.weights)

    def couples_rows(self) -> Array:
        """Whether a row's distribution depends on the other rows of its batch."""

        def outputs(x: Array, *data: Any) -> list[Array]:
            q = _distribution(self.flat._replace(data=data), x)
            log_probs = q.log_prob(data[-1])
            leaves = filter(is_float, jax.tree.leaves(q.aligned(rank=log_probs.ndim)))
            # A parameter that all rows share is compared too, since it may be their mean.
            rows = (jnp.broadcast_to(x, (len(log_probs), *x.shape[1:])) for x in leaves)
            return [log_probs, *rows]

        return model_couples_rows(outputs, self.anchor, self.flat.data, self.weights, _CHECKED_ROWS)

    def evaluate(self, steps: Array) -> tuple[Array, Array]:
        """The negative log-likelihood at each step, and its gradient."""

        def at(batch: _Batch, step: Array) -> tuple[Array, Array]:
            value, gradient = jax.value_and_grad(batch.nll)(batch.push(step))
            return value.astype(step.dtype), batch.pull(gradient)

        return self._total(lambda batch, _: jax.vmap(functools.partial(at, batch))(steps))

    def fisher(self, steps: Array, vectors: Array) -> Array:
        """Each vector times the Fisher matrix at its own step, or at the only one."""
        at, axis = (steps[0], None) if len(steps) == 1 else (steps, 0)
        return self._total(lambda batch, _: jax.vmap(batch.fisher, (axis, 0))(at, vectors))

    def noise(self, step: Array, key: Array, stream: Array, count: int) -> tuple[Array, Array]:
        """`count` standard normal vectors, and as many whose covariance is the Fisher matrix."""
        own, key = jax.random.split(jax.random.fold_in(key, stream))

        def of_batch(batch: _Batch, index: Array) -> Array:
            def draw(key: Array) -> Array:
                return batch.noise(step, functools.partial(jax.random.normal, key))

            return jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, index), count))

        standard = jax.random.normal(own, (count, *step.shape), step.dtype)
        return standard, self._total(of_batch)

    def sum(self, function: Callable[[Any, Array], Array], step: Array) -> Array:
        """The weighted sum of `function(distribution, observations)` at a step."""

        def of_batch(batch: _Batch, _: Array) -> Array:
            values = function(batch.distribution(batch.push(step)), batch.data[-1])
            return weighted_sum(values, batch.weights)

        return self._total(of_batch)

    def diagonal(self, key: Array) -> Array:
        """The Fisher matrix's diagonal, from one draw for each row.

        Random signs make it exact where a row has one observation, with one parameter that moves.
        """
        size = self.shapes.batch_size

        def of_batch(batch: _Batch, index: Array) -> Array:
            def of_row(row: Array, key: Array) -> Array:
                data, weights = rows_of((batch.data, batch.weights), size, row[None])
                one = _Batch(self, self.flat._replace(data=data, weights=weights))
                signs = functools.partial(jax.random.rademacher, key)
                return one.noise(jnp.zeros_like(self.anchor), signs)

            keys = jax.random.split(jax.random.fold_in(key, index), size)
            return jnp.square(jax.vmap(of_row)(jnp.arange(size), keys)).sum(0)

        return self._total(of_batch)

    def _total(self, function: Callable[["_Batch", Array], Any]) -> Any:
        def of_batch(rows: FlatObjective, index: Array) -> Any:
            return function(_Batch(self, rows), index)

        return sum_over_batches(of_batch, self.flat, *self.shapes[:2])


class _Batch:
    """The linearised model on some rows. A `change` lists those of its outputs that move."""

    def __init__(self, whole: LinearLikelihood, rows: FlatObjective) -> None:
        assert rows.weights is not None
        self.data, self.weights, self._moving = rows.data, rows.weights, whole.shapes.moving

        def outputs(x: Array) -> tuple[list[Array], Any]:
            q = _distribution(rows, x)
            return [*itertools.compress(jax.tree.leaves(q), self._moving)], q

        _, self.push, self.pull, self._q = jacobian(outputs, whole.anchor, has_aux=True)

    def distribution(self, change: list[Array]) -> Any:
        rest = iter(change)
        leaves = (next(rest) if flag else None for flag in self._moving)
        return moved(self._q, jax.tree.structure(self._q).unflatten(leaves))

    def nll(self, change: list[Array]) -> Array:
        return -weighted_sum(self.distribution(change).log_prob(self.data[-1]), self.weights)

    def fisher(self, at: Array, vector: Array) -> Array:
        change = self.push(at)
        each = local_divergence(self.distribution, change)

        def divergence(step: list[Array]) -> Array:
            return weighted_sum(jnp.broadcast_to(each(step), self.weights.shape), self.weights)

        zeros = [*map(jnp.zeros_like, change)]
        return self.pull(jax.jvp(jax.grad(divergence), (zeros,), (self.push(vector),))[1])

    def noise(self, step: Array, draw: Noise) -> Array:
        weights = NON_NEGATIVE.or_nan(self.weights.astype(step.dtype))
        return self.pull(fisher_noise(self.distribution, self.push(step), weights, draw))


def _distribution(flat: FlatObjective, x: Array) -> Any:
    """The model's distribution, in float32 at least, and with a head's logits stored."""
    q = flat.distribution(x)
    return jax.tree.map(promote, densely(lambda q: q, q) if heads(q) else q)
