"""The Hessian or the Fisher matrix of a problem's smooth part: by products, or whole."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._numerics.reduction import as_weights, weighted_sum
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.empirical import Empirical
from jaxobj.fit.problem import Problem
from jaxobj.fit.trees import merged, trainable
from jaxobj.information import closed_form, kl_divergence
from jaxobj.objectives.likelihood import LikelihoodObjective, LogLikelihood

Product = Callable[[Array], Array]
Rows = tuple[tuple[Any, ...], Array | None]

_PIECE_ENTRIES = 2**19  # observations × directions in one piece of rows: about a CPU's cache
_BLOCK_ENTRIES = 2**23  # the same, for one block of directions over rows that cannot be split


def has_fisher(problem: Problem) -> bool:
    """Whether the objective shows its model, and the model's family has a closed-form KL."""
    objective = problem.objective
    if not isinstance(objective, LikelihoodObjective) or not isinstance(
        objective.loglik, LogLikelihood
    ):
        return False
    loglik = objective.loglik

    def self_divergence(x: Array) -> Array | None:
        q = loglik._distribution(problem.params(x), problem.data, {})
        return (
            closed_form("kl_divergence", q, q)
            if isinstance(q, Distribution) and not isinstance(q, Empirical)
            else None
        )

    return jax.eval_shape(self_divergence, problem.start) is not None


class Curvature:
    """The Hessian, or with `fisher` its expectation over the observations under the model.

    The Fisher matrix is the Hessian of KL(q‖q′) at q′ = q, with q′ following the model's
    Jacobian. So it is Gauss-Newton's matrix for least squares, and IRLS's for a GLM.
    """

    def __init__(self, problem: Problem, fisher: bool) -> None:
        self.problem, self.fisher = problem, fisher
        objective = problem.objective
        self.likelihood = objective if isinstance(objective, LikelihoodObjective) else None

    def product(self, x: Array) -> Product:
        """The function that multiplies a vector by the curvature at `x`."""
        if not self.fisher:
            return _hessian_product(lambda step: self.problem.smooth(x + step), x)
        of_data, of_prior = (
            self._of_data(x, (self.problem.data, self.problem.weights)),
            self._of_prior(x),
        )
        return lambda v: of_data(v) + of_prior(v)

    def matrix(self, x: Array) -> Array:
        """The curvature at `x` as a matrix, in memory that does not grow as rows × parameters."""
        if self.likelihood is None:
            return columns(self.product(x), x, self.problem.rows)
        rows = self.problem.data, self.problem.weights
        shape = self._observations(rows)

        def whole() -> Array:
            return columns(self._of_data(x, rows), x, math.prod(shape))

        size = max(256, _PIECE_ENTRIES // (x.size * math.prod(shape[1:])))
        if shape[0] <= 2 * size or jax.device_count() > 1 or not self._splits(rows, shape, size):
            return whole() + columns(self._of_prior(x), x, 1)
        matrix = self._by_pieces(x, rows, shape[0], size)
        # Shapes cannot show a model that couples its rows, as batch norm does, but one product can.
        scale = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
        probe = jax.random.normal(jax.random.key(0), x.shape, x.dtype) / jnp.where(
            scale > 0, scale, 1
        )
        error = jnp.abs(matrix @ probe - self._of_data(x, rows)(probe))
        coupled = (error > self.problem.eps**0.5 * (jnp.abs(matrix) @ jnp.abs(probe))).any()
        matrix = lax.cond(
            anywhere(lax.stop_gradient(coupled)), jax.checkpoint(whole), lambda: matrix
        )
        return matrix + columns(self._of_prior(x), x, 1)

    def _by_pieces(self, x: Array, rows: Rows, count: int, size: int) -> Array:
        @jax.checkpoint
        def piece(index: Array) -> Array:
            # The last piece overlaps its neighbour, and gives those rows no weight.
            start = jnp.minimum(index * size, count - size)
            data, weights = _cut(rows, count, start, size)
            shape = self._observations((data, weights))
            fresh = start + lax.broadcasted_iota(start.dtype, shape, 0) >= index * size
            weights = (
                fresh if weights is None else jnp.where(fresh, weights, jnp.zeros_like(weights))
            )
            return columns(self._of_data(x, (data, weights)), x, math.prod(shape))

        start = jnp.zeros((x.size, x.size), x.dtype)
        return lax.scan(
            lambda total, i: (total + piece(i), None), start, jnp.arange(-(-count // size))
        )[0]

    def _splits(self, rows: Rows, shape: tuple[int, ...], size: int) -> bool:
        try:
            return self._observations(_cut(rows, shape[0], 0, size)) == (size, *shape[1:])
        except (
            Exception
        ):  # The user's model fails on part of the rows, as when it closes over some.
            return False

    def _observations(self, rows: Rows) -> tuple[int, ...]:
        return jax.eval_shape(lambda: self._log_probs(self.problem.start, rows[0])).shape

    def _log_probs(self, x: Array, data: tuple[Any, ...]) -> Array:
        assert self.likelihood is not None
        return self.likelihood._log_probs(self.problem.params(x), data, {})[0]

    def _of_prior(self, x: Array) -> Product:
        prior = None if self.likelihood is None else self.likelihood.prior
        if prior is None:
            return jnp.zeros_like
        return _hessian_product(lambda step: -prior._smooth(self.problem.params(x + step)), x)

    def _of_data(self, x: Array, rows: Rows) -> Product:
        data, shape = rows[0], self._observations(rows)
        weights = as_weights(rows[1], shape)
        if not self.fisher:
            return _hessian_product(
                lambda step: -weighted_sum(self._log_probs(x + step, data), weights), x
            )

        def model(x: Array) -> Distribution:
            assert self.likelihood is not None and isinstance(self.likelihood.loglik, LogLikelihood)
            return self.likelihood.loglik._distribution(self.problem.params(x), data, {})

        def floats(x: Array) -> tuple[Distribution, Distribution]:
            q = model(x)
            return trainable(q), q

        # Transposing reverse mode gives the Jacobian of a model that has no forward mode.
        outputs, pull, q = jax.vjp(floats, x, has_aux=True)
        push = jax.linear_transpose(pull, outputs)

        def divergence(step: Array) -> Array:
            moved = merged(jax.tree.map(jnp.add, outputs, push((step,))[0]), q)
            return weighted_sum(jnp.broadcast_to(kl_divergence(q, moved), shape), weights)

        return _hessian_product(divergence, x)


def _hessian_product(function: Callable[[Array], Array], like: Array) -> Product:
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


def _cut(rows: Rows, count: int, start: Array | int, size: int) -> Rows:
    def cut(x: Any) -> Any:
        return lax.dynamic_slice_in_dim(x, start, size) if jnp.shape(x)[:1] == (count,) else x

    return jax.tree.map(cut, rows)


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """The flag; under `vmap`, whether any is set, so that a `cond` on it stays a real branch."""
    return flag


@anywhere.def_vmap
def anywhere_vmap(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return anywhere(flag.any()), False
