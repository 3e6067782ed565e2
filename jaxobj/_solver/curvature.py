"""The Hessian or the Fisher matrix of a problem's smooth part: by products, or whole."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._core.reduction import as_weights, total_weight, weighted_sum
from jaxobj._core.rows import rows_of
from jaxobj._core.types import Shape
from jaxobj._kernels.platform import is_sharded
from jaxobj._kernels.tiles import even_part
from jaxobj._solver.backend import Array, select, stop_gradient, when, xp
from jaxobj._solver.batches import sum_over_batches
from jaxobj._solver.fisher import has_fisher, has_kl, local_divergence
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product, positive
from jaxobj._solver.problem import Problem

_BATCH_ENTRIES = 2**18  # observations × directions in one batch of rows: about a CPU's cache
_BLOCK_ENTRIES = 2**23  # the same, for one block of directions over rows that cannot be split
_LEAST_BATCH = 256  # Fewer rows would leave the products too small to run at full speed.
_ROUGH_STRIDE = np.int32(10)  # Far from the minimum, a tenth of the rows give as good a step.


class Curvature(NamedTuple):
    """The Hessian, or with `fisher` its expectation over the observations under the model."""

    problem: Problem
    fisher: bool
    block: int | None = None
    """So many products are compiled together anyway. A plain call pads a single one to as many."""

    def product(self, x: Array) -> Product:
        """The function that multiplies a vector by the curvature at `x`."""
        block = self.problem.size if self.problem.is_small else self.block
        if block and self.problem.on_host:
            return lambda v: self.products(x, np.tile(v, (block, 1)))[0]
        return self.problem.linear_map(_linear_map, x, fisher=self.fisher)

    def products(self, x: Array, vectors: Array) -> Array:
        """The curvature at `x` times each row of `vectors`."""
        return self.problem.call(_products, x, vectors, fisher=self.fisher)

    def matrix(self, x: Array, rough: Array = np.False_, basis: Array | None = None) -> Array:
        """The curvature at `x` as a matrix, in memory that does not grow as rows × parameters.

        If the rows go `in_batches`, a `rough` matrix is estimated from some of them.
        With a `basis` it is basis·H·basisᵀ, with the roundoff of that and not of H.
        """
        vectors = xp.diag(xp.ones_like(x)) if basis is None else basis
        if self.in_batches:
            rows = self._products_in_batches(x, vectors, rough)
        else:
            rows = self.products(x, vectors)
        return _symmetric(rows, basis)

    def _products_in_batches(self, x: Array, vectors: Array, rough: Array) -> Array:
        call = functools.partial(self.problem.call, fisher=self.fisher)
        rows = call(_sum_of_products, x, vectors, select(rough, _ROUGH_STRIDE, np.int32(1)))

        def is_wrong() -> Array:
            """Shapes cannot show a model that couples its rows, as batch norm does. This can."""
            at, found, given = stop_gradient((x, rows, vectors))
            mix = pseudo_random(at, 0) * positive(abs((found * given).sum(1))) ** -0.5
            error = abs(mix @ found - self.product(at)(mix @ given))
            return ~(error <= self.problem.eps**0.5 * (abs(mix) @ abs(found))).all()

        wrong = when(~rough, is_wrong, np.False_)
        whole = when(wrong, lambda: call(_products, x, vectors, checkpoint=True), rows)
        return select(rough, xp.nan_to_num(rows), whole)

    @property
    def in_batches(self) -> bool:
        """Whether there are many rows, and the log-likelihood accepts some of them at a time."""
        has_many_rows = self.problem.flat.rows > 2 * _LEAST_BATCH and not self.problem.is_small
        return has_many_rows and self.problem.ask(_can_split_rows)


def offers_fisher(flat: FlatObjective, x: Array) -> bool:
    """Whether the objective shows its model, and the model's family has a Fisher matrix."""
    return has_fisher(flat.distribution(x))


def fisher_is_kl(flat: FlatObjective, x: Array) -> bool:
    """Whether it has one from a KL. A robust family's is far too large at a small scale."""
    return has_kl(flat.distribution(x))


def hessian_product(function: Callable[[Array], Any], like: Array) -> Product:
    """Products with the Hessian of `function` at 0."""
    return lambda v: jax.jvp(jax.grad(function), (jnp.zeros_like(like),), (v,))[1]


def as_matrix(product: Product, like: Array, observations: int, basis: Array = None) -> Array:
    """The symmetric matrix of a product, from blocks of columns that fit in a bounded memory."""
    vectors = jnp.eye(like.size, dtype=like.dtype) if basis is None else basis
    rows = _in_blocks(product, vectors, observations)
    return _symmetric(rows, basis)


def _symmetric(rows: Array, basis: Array | None) -> Array:
    matrix = rows if basis is None else rows @ basis.T
    return 0.5 * (matrix + matrix.T)


def _in_blocks(product: Product, vectors: Array, observations: int) -> Array:
    count = len(vectors)
    size = even_part(count, max(1, _BLOCK_ENTRIES // observations))
    if size == count:
        return jax.vmap(product)(vectors)
    padded = jnp.pad(vectors, ((0, -count % size), (0, 0))).reshape(-1, size, vectors.shape[1])
    return jnp.concatenate(lax.map(jax.checkpoint(jax.vmap(product)), padded))[:count]


def _local(flat: FlatObjective, x: Array, fisher: bool) -> Callable[[Array], Array]:
    """A function of a step from `x`, whose Hessian at 0 is the curvature."""
    if not fisher:
        return lambda step: flat.smooth(x + step)
    shape = _shape(flat, x)
    of_data, scale = _data_term(flat, x, shape, fisher), _data_scale(flat, x, shape)
    return lambda step: scale * of_data(step) + _regularizer(flat, x + step)


def _regularizer(flat: FlatObjective, x: Array) -> Array:
    return jnp.asarray(flat.objective.regularizer(flat.params(x)), x.dtype)


def _linear_map(flat: FlatObjective, x: Array, *, fisher: bool) -> Product:
    return jax.linearize(jax.grad(_local(flat, x, fisher)), jnp.zeros_like(x))[1]


def _products(
    flat: FlatObjective, x: Array, vectors: Array, *, fisher: bool, checkpoint: bool = False
) -> Array:
    def products() -> Array:
        product = hessian_product(_local(flat, x, fisher), x)
        return _in_blocks(product, vectors, math.prod(_shape(flat, x)))

    return jax.checkpoint(products)() if checkpoint else products()


def _sum_of_products(
    flat: FlatObjective, x: Array, vectors: Array, stride: Array, *, fisher: bool
) -> Array:
    """The sum over every `stride`th batch of the rows, scaled up to stand for them all."""
    whole = _shape(flat, x)
    size = _batch_size(x, whole)
    shape = size, *whole[1:]

    def of_batch(batch: FlatObjective, index: Array) -> tuple[Array, Array]:
        product = hessian_product(_data_term(batch, x, shape, fisher), x)
        rows = jnp.minimum(size, whole[0] - index * size)
        return _in_blocks(product, vectors, math.prod(shape)), rows

    total, rows = sum_over_batches(of_batch, flat, whole, size, stride)
    prior = hessian_product(lambda step: _regularizer(flat, x + step), x)
    scale = _data_scale(flat, x, whole) * whole[0] / rows.astype(x.dtype)
    return scale * total + jax.vmap(prior)(vectors)


def _data_term(flat: FlatObjective, x: Array, shape: Shape, fisher: bool) -> Product:
    """A function of a step from `x`, whose Hessian is the weighted sum of the observations'."""
    each = (
        local_divergence(flat.distribution, x) if fisher else lambda step: -flat.log_probs(x + step)
    )
    weights = as_weights(flat.weights, shape)
    return lambda step: weighted_sum(jnp.broadcast_to(each(step), shape), weights).astype(x.dtype)


def _data_scale(flat: FlatObjective, x: Array, shape: Shape) -> Array:
    count = total_weight(jnp.zeros(shape, x.dtype), as_weights(flat.weights, shape))
    return flat.objective.scale(count).astype(x.dtype)


def _shape(flat: FlatObjective, x: Array) -> Shape:
    """The shape of the observations."""
    if flat.objective.likelihood is None:
        return (flat.rows,)
    return jax.eval_shape(lambda x: flat.log_probs(x), x).shape


def _batch_size(x: Array, shape: Shape) -> int:
    return max(_LEAST_BATCH, _BATCH_ENTRIES // (x.size * math.prod(shape[1:])))


def _can_split_rows(flat: FlatObjective, x: Array) -> bool:
    if flat.objective.likelihood is None or is_sharded(flat.data, flat.weights, x):
        return False
    shape = _shape(flat, x)
    size = _batch_size(x, shape)
    if not shape or shape[0] <= 2 * size:
        return False
    try:
        batch = flat._replace(data=rows_of(flat.data, shape[0], jnp.arange(size)))
        return _shape(batch, x) == (size, *shape[1:])
    except (TypeError, ValueError, IndexError, AssertionError):
        return False  # A shape does not fit, as when the model closes over some of the rows.
