"""The Hessian or the Fisher matrix of a problem's smooth part: by products, or whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.data import Dataset
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._curvature.fisher import local_divergence
from jaxobj._curvature.problem import Problem
from jaxobj._kernels.tiles import window

Product = Callable[[Array], Array]

_PIECE_ENTRIES = 2**18  # observations × directions in one piece of rows: about a CPU's cache
_BLOCK_ENTRIES = 2**23  # the same, for one block of directions over rows that cannot be split


class Curvature:
    """The Hessian, or with `fisher` its expectation over the observations under the model."""

    def __init__(self, problem: Problem, fisher: bool) -> None:
        self.problem, self.fisher = problem, fisher
        self.likelihood = problem.objective.likelihood

    def product(self, x: Array) -> Product:
        """The function that multiplies a vector by the curvature at `x`."""
        if not self.fisher:
            return _hessian_product(lambda step: self.problem.smooth(x + step), x)
        of_data = self._of_data(x, (self.problem.data, self.problem.weights))
        of_prior = self._of_prior(x)
        return lambda v: of_data(v) + of_prior(v)

    def matrix(self, x: Array, rough: Array | bool = False) -> Array:
        """The curvature at `x` as a matrix, in memory that does not grow as rows × parameters.

        If the rows go `in_pieces`, a `rough` matrix is estimated from a tenth of them.
        """
        if self.likelihood is None:
            return columns(self.product(x), x, self.problem.rows)
        rows = self.problem.data, self.problem.weights

        def whole() -> Array:
            return columns(self._of_data(x, rows), x, math.prod(self._observations(rows)))

        def checked(matrix: Array) -> Array:
            # Shapes cannot show a model that couples its rows, as batch norm does. A product can.
            scale = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
            probe = jax.random.normal(jax.random.key(0), x.shape, x.dtype)
            probe /= jnp.where(scale > 0, scale, 1)
            error = jnp.abs(matrix @ probe - self._of_data(x, rows)(probe))
            coupled = ~(error <= self.problem.eps**0.5 * (jnp.abs(matrix) @ jnp.abs(probe))).all()
            return lax.cond(
                any_in_batch(lax.stop_gradient(coupled)), jax.checkpoint(whole), lambda: matrix
            )

        if self.in_pieces:
            exact = any_in_batch(~jnp.asarray(rough))
            matrix = self._by_pieces(x, rows, jnp.where(exact, 1, 10))
            matrix = lax.cond(exact, checked, jnp.nan_to_num, matrix)
        else:
            matrix = whole()
        return matrix + columns(self._of_prior(x), x, 1)

    @functools.cached_property
    def in_pieces(self) -> bool:
        """Whether there are many rows, and the log-likelihood accepts some of them at a time."""
        if self.likelihood is None or jax.device_count() > 1:
            return False
        rows = self.problem.data, self.problem.weights
        shape, size = self._observations(rows), self._piece_size()
        if shape[0] <= 2 * size:
            return False
        try:
            return self._observations(_cut(rows, shape[0], 0, size)) == (size, *shape[1:])
        except Exception:  # The user's model needs all the rows, as when it closes over some.
            return False

    def _piece_size(self) -> int:
        shape = self._observations((self.problem.data, None))
        return max(256, _PIECE_ENTRIES // (self.problem.start.size * math.prod(shape[1:])))

    def _by_pieces(self, x: Array, rows: Dataset, stride: Array) -> Array:
        count, size = self._observations(rows)[0], self._piece_size()

        @jax.checkpoint
        def piece(index: Array) -> Array:
            start, fresh = window(index, size, count)
            data, weights = _cut(rows, count, start, size)
            shape = self._observations((data, weights))
            fresh = lax.broadcast_in_dim(fresh, shape, (0,))
            weights = (
                fresh if weights is None else jnp.where(fresh, weights, jnp.zeros_like(weights))
            )
            return columns(self._of_data(x, (data, weights)), x, math.prod(shape))

        def add(total: Array, index: Array) -> tuple[Array, None]:
            return lax.cond(index % stride == 0, lambda: total + piece(index), lambda: total), None

        indices = jnp.arange(-(-count // size))
        total = lax.scan(add, jnp.zeros((x.size, x.size), x.dtype), indices)[0]
        used = jnp.where(indices % stride == 0, jnp.minimum(size, count - indices * size), 0).sum()
        return total * (count / used.astype(x.dtype))

    def _observations(self, rows: Dataset) -> tuple[int, ...]:
        return jax.eval_shape(lambda: self.log_probs(self.problem.start, rows[0])).shape

    def log_probs(self, x: Array, data: tuple[Any, ...]) -> Array:
        assert self.likelihood is not None
        return self.likelihood.log_probs(self.problem.params(x), data, {})[0]

    def _of_prior(self, x: Array) -> Product:
        problem = self.problem
        return _hessian_product(
            lambda step: problem.objective.regularizer(problem.params(x + step)), x
        )

    def _of_data(self, x: Array, rows: Dataset) -> Product:
        data, shape = rows[0], self._observations(rows)
        weights = as_weights(rows[1], shape)
        every = jnp.zeros(self._observations((self.problem.data, None)), x.dtype)
        scale = self.problem.objective.scale(total_weight(every, self.problem.weights))
        divergence = local_divergence(self.problem, x, data) if self.fisher else None

        def total(step: Array) -> Array:
            each = -self.log_probs(x + step, data) if divergence is None else divergence(step)
            return scale * weighted_sum(jnp.broadcast_to(each, shape), weights)

        return _hessian_product(total, x)


def _hessian_product(function: Callable[[Array], Any], like: Array) -> Product:
    """Products with the Hessian of `function` at 0."""
    return jax.linearize(jax.grad(function), jnp.zeros_like(like))[1]


def columns(product: Product, like: Array, observations: int) -> Array:
    """The matrix of a product, from blocks of columns that fit in a bounded memory."""
    size = like.size
    block = max(1, _BLOCK_ENTRIES // observations)

    def column(index: Array) -> Array:
        return product((jnp.arange(size) == index).astype(like.dtype))

    if block >= size:
        matrix = jax.vmap(column, out_axes=1)(jnp.arange(size))
    else:
        blocks = -(-size // block)
        indices = jnp.arange(blocks * -(-size // blocks)).reshape(blocks, -1)
        matrix = lax.map(jax.checkpoint(jax.vmap(column)), indices).reshape(-1, size)[:size]
    return 0.5 * (matrix + matrix.T)


def _cut(rows: Dataset, count: int, start: Array | int, size: int) -> Dataset:
    def cut(x: Any) -> Any:
        return lax.dynamic_slice_in_dim(x, start, size) if jnp.shape(x)[:1] == (count,) else x

    return jax.tree.map(cut, rows)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """The flag; under `vmap`, whether any is set, so that a `cond` on it stays a real branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False
