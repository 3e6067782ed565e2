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
from jaxobj._core.reduction import as_weights, weighted_sum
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


class LinearLikelihood(NamedTuple):
    """What is known of a model before it runs. The methods take the objective with its data."""

    observations: Shape
    batch_size: int
    moving: tuple[bool, ...]  # for each leaf of the distribution, whether the parameters reach it
    is_continuous: bool

    @classmethod
    def of(cls, flat: FlatObjective, x: Array, batch_size: int) -> "LinearLikelihood":
        """It also refuses a model that has no Fisher matrix."""

        def outputs(x: Array) -> tuple[Any, Array]:
            q = _distribution(flat, x)
            if not has_fisher(q):
                raise TypeError(
                    "The Fisher matrix needs an objective built from log_likelihood(model), in a "
                    "family with a closed-form KL. Register one with jaxobj.extend.register_kl, or "
                    "use laplace_approximation, which takes the Hessian."
                )
            return q, q.log_prob(flat.data[-1])

        program, (q, log_probs) = jax.make_jaxpr(outputs, return_shape=True)(x)
        shape, reached = log_probs.shape, flow(program.jaxpr, [True])[0]
        if not shape or not shape[0]:
            raise ValueError(f"The observations have shape {shape}. Put rows on a first axis.")
        pairs = zip(jax.tree.leaves(q), reached, strict=False)
        moving = tuple(is_float(x) and flag for x, flag in pairs)
        return cls(shape, even_part(shape[0], batch_size), moving, q.discrete is False)

    def couples_rows(self, flat: FlatObjective) -> Array:
        """Whether a row's distribution depends on the other rows of its batch."""

        def outputs(x: Array, *data: Any) -> list[Array]:
            q = _distribution(flat._replace(data=data), x)
            log_probs = q.log_prob(data[-1])
            leaves = filter(is_float, jax.tree.leaves(q.aligned(rank=log_probs.ndim)))
            # A parameter that all rows share is compared too, since it may be their mean.
            rows = (jnp.broadcast_to(x, (len(log_probs), *x.shape[1:])) for x in leaves)
            return [log_probs, *rows]

        weights = as_weights(flat.weights, self.observations)
        return model_couples_rows(outputs, _anchor(flat), flat.data, weights, _CHECKED_ROWS)

    def evaluate(self, flat: FlatObjective, steps: Array) -> tuple[Array, Array]:
        """The negative log-likelihood at each step, and its gradient."""

        def at(batch: Batch, step: Array) -> tuple[Array, Array]:
            value, gradient = jax.value_and_grad(batch.nll)(batch.push(step))
            return value.astype(step.dtype), batch.pull(gradient)

        return self.total(flat, lambda batch, _: jax.vmap(functools.partial(at, batch))(steps))

    def fisher(self, flat: FlatObjective, steps: Array, vectors: Array) -> Array:
        """Each vector times the Fisher matrix at its own step, or at the only one."""
        at, axis = (steps[0], None) if len(steps) == 1 else (steps, 0)
        return self.total(flat, lambda batch, _: jax.vmap(batch.fisher, (axis, 0))(at, vectors))

    def noise(
        self, flat: FlatObjective, step: Array, key: Array, stream: Array, count: int
    ) -> tuple[Array, Array]:
        """`count` standard normal vectors, and as many whose covariance is the Fisher matrix."""
        own, key = jax.random.split(jax.random.fold_in(key, stream))

        def of_batch(batch: Batch, index: Array) -> Array:
            def draw(key: Array) -> Array:
                return batch.noise(step, functools.partial(jax.random.normal, key))

            return jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, index), count))

        standard = jax.random.normal(own, (count, *step.shape), step.dtype)
        return standard, self.total(flat, of_batch)

    def diagonal(self, flat: FlatObjective, key: Array) -> Array:
        """The Fisher matrix's diagonal, from one draw for each row.

        Random signs make it exact where a row has one observation, with one parameter that moves.
        """
        size = self.batch_size

        def of_batch(batch: Batch, index: Array) -> Array:
            def of_row(row: Array, key: Array) -> Array:
                data, weights = rows_of((batch.data, batch.weights), size, row[None])
                one = Batch(flat._replace(data=data, weights=weights), self.moving)
                signs = functools.partial(jax.random.rademacher, key)
                return one.noise(jnp.zeros_like(_anchor(flat)), signs)

            keys = jax.random.split(jax.random.fold_in(key, index), size)
            return jnp.square(jax.vmap(of_row)(jnp.arange(size), keys)).sum(0)

        return self.total(flat, of_batch)

    def total(self, flat: FlatObjective, function: Callable[["Batch", Array], Any]) -> Any:
        """The sum of `function(batch, its number)`."""

        def of_batch(rows: FlatObjective, index: Array) -> Any:
            return function(Batch(rows, self.moving), index)

        return sum_over_batches(of_batch, flat, self.observations, self.batch_size)


class Batch:
    """The linearised model on some rows. A `change` lists those of its outputs that move."""

    def __init__(self, rows: FlatObjective, moving: tuple[bool, ...]) -> None:
        assert rows.weights is not None
        self.data, self.weights, self._moving = rows.data, rows.weights, moving

        def outputs(x: Array) -> tuple[list[Array], Any]:
            q = _distribution(rows, x)
            return [*itertools.compress(jax.tree.leaves(q), self._moving)], q

        _, self.push, self.pull, self._q = jacobian(outputs, _anchor(rows), has_aux=True)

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


def _anchor(flat: FlatObjective) -> Array:
    return flat.layout.ravel(trainable(flat.initial_params))


def _distribution(flat: FlatObjective, x: Array) -> Any:
    """The model's distribution, in float32 at least, and with a head's logits stored."""
    q = flat.distribution(x)
    return jax.tree.map(promote, densely(lambda q: q, q) if heads(q) else q)
