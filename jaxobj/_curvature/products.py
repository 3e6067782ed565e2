"""The Hessian or the Fisher matrix of a problem's smooth part: by products, or whole."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.branches import any_in_batch
from jaxobj._core.data import Dataset
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._curvature.fisher import local_divergence
from jaxobj._curvature.krylov import Product, positive, scatter
from jaxobj._curvature.problem import Problem
from jaxobj._kernels.platform import is_sharded
from jaxobj._kernels.tiles import window

_PIECE_ENTRIES = 2**18  # observations × directions in one piece of rows: about a CPU's cache
_BLOCK_ENTRIES = 2**23  # the same, for one block of directions over rows that cannot be split
_LEAST_PIECE = 256  # Fewer rows would leave the products too small to run at full speed.
_ROUGH_STRIDE = 10  # Far from the minimum, a tenth of the rows steer as well as all.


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
        of_regularizer = self._of_regularizer(x)
        return lambda v: of_data(v) + of_regularizer(v)

    def matrix(self, x: Array, rough: Array | bool = False, basis: Array | None = None) -> Array:
        """The curvature at `x` as a matrix, in memory that does not grow as rows × parameters.

        If the rows go `in_pieces`, a `rough` matrix is estimated from some of them.
        With a `basis` it is basis·H·basisᵀ, with the rounding of that and not of H.
        """

        def gather(product: Product, observations: int) -> Array:
            return columns(_in_basis(product, basis), x, observations)

        if self.likelihood is None or not (self.fisher or self.in_pieces):
            return gather(self.product(x), self._entries)
        rows = self.problem.data, self.problem.weights

        def whole() -> Array:
            return gather(self._of_data(x, rows), self._entries)

        def checked(matrix: Array) -> Array:
            # Shapes cannot show a model that couples its rows, as batch norm does. A product can.
            probe = scatter(x, 0) * lax.rsqrt(positive(jnp.abs(jnp.diag(matrix))))
            error = jnp.abs(matrix @ probe - _in_basis(self._of_data(x, rows), basis)(probe))
            coupled = ~(error <= self.problem.eps**0.5 * (jnp.abs(matrix) @ jnp.abs(probe))).all()
            return lax.cond(
                any_in_batch(lax.stop_gradient(coupled)), jax.checkpoint(whole), lambda: matrix
            )

        if self.in_pieces:
            exact = any_in_batch(~jnp.asarray(rough))
            matrix = self._by_pieces(x, rows, jnp.where(exact, 1, _ROUGH_STRIDE), gather)
            matrix = lax.cond(exact, checked, jnp.nan_to_num, matrix)
        else:
            matrix = whole()
        return matrix + gather(self._of_regularizer(x), 1)

    @functools.cached_property
    def in_pieces(self) -> bool:
        """Whether there are many rows, and the log-likelihood accepts some of them at a time."""
        rows = self.problem.data, self.problem.weights
        if self.likelihood is None or is_sharded(rows, self.problem.start):
            return False
        shape, size = self._shape, self._piece_size()
        if shape[0] <= 2 * size:
            return False
        try:
            return self._observations(_cut(rows, shape[0], 0, size)[0]) == (size, *shape[1:])
        except (TypeError, ValueError, IndexError, AssertionError):
            return False  # A shape does not fit, as when the model closes over some of the rows.

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        return self._observations(self.problem.data)

    @property
    def _entries(self) -> int:
        return self.problem.rows if self.likelihood is None else math.prod(self._shape)

    def _piece_size(self) -> int:
        entries = self.problem.start.size * math.prod(self._shape[1:])
        return max(_LEAST_PIECE, _PIECE_ENTRIES // entries)

    def _by_pieces(
        self, x: Array, rows: Dataset, stride: Array, gather: Callable[[Product, int], Array]
    ) -> Array:
        count, size = self._shape[0], self._piece_size()
        shape = (size, *self._shape[1:])
        weights = as_weights(rows[1], self._shape)

        @jax.checkpoint
        def piece(index: Array) -> Array:
            start, fresh = window(index, size, count)
            data, cut = _cut((rows[0], weights), count, start, size)
            fresh = lax.broadcast_in_dim(fresh, shape, (0,))
            cut = fresh if cut is None else jnp.where(fresh, cut, jnp.zeros_like(cut))
            return gather(self._of_data(x, (data, cut), shape), math.prod(shape))

        def add(total: Array, index: Array) -> tuple[Array, None]:
            return lax.cond(index % stride == 0, lambda: total + piece(index), lambda: total), None

        indices = jnp.arange(-(-count // size))
        total = lax.scan(add, jnp.zeros((x.size, x.size), x.dtype), indices)[0]
        used = jnp.where(indices % stride == 0, jnp.minimum(size, count - indices * size), 0).sum()
        return total * (count / used.astype(x.dtype))

    def _observations(self, data: tuple[Any, ...]) -> tuple[int, ...]:
        return jax.eval_shape(lambda: self.log_probs(self.problem.start, data)).shape

    def log_probs(self, x: Array, data: tuple[Any, ...]) -> Array:
        """The log-probability of each observation in `data`."""
        likelihood = self.likelihood
        assert likelihood is not None
        return self.problem.apply(lambda params: likelihood.log_probs(params, data, {})[0], x)

    def _of_regularizer(self, x: Array) -> Product:
        problem = self.problem
        return _hessian_product(
            lambda step: problem.apply(problem.objective.regularizer, x + step), x
        )

    def _of_data(self, x: Array, rows: Dataset, shape: tuple[int, ...] | None = None) -> Product:
        problem, data, shape = self.problem, rows[0], shape or self._shape
        weights = as_weights(rows[1], shape)
        count = total_weight(
            jnp.zeros(self._shape, x.dtype), as_weights(problem.weights, self._shape)
        )
        divergence = local_divergence(problem, x, data) if self.fisher else None

        def total(step: Array) -> Array:
            each = -self.log_probs(x + step, data) if divergence is None else divergence(step)
            summed = weighted_sum(jnp.broadcast_to(each, shape), weights)
            return summed * problem.objective.scale(count).astype(summed.dtype)

        return _hessian_product(total, x)


def exact_products() -> AbstractContextManager:
    """On an accelerator, the default float32 product keeps only three digits."""
    return jax.default_matmul_precision("highest")


def _in_basis(product: Product, basis: Array | None) -> Product:
    return product if basis is None else lambda v: basis @ product(v @ basis)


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
