"""The Hessian or the Fisher matrix of a problem's smooth part: by products, or whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._numerics.arrays import promote
from jaxobj._numerics.derivatives import derivative
from jaxobj._numerics.reduction import as_weights, weighted_sum
from jaxobj.distributions.base import Distribution
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.empirical import Empirical
from jaxobj.distributions.multivariate_normal import MultivariateNormal
from jaxobj.fit.problem import Problem
from jaxobj.fit.trees import merged, trainable
from jaxobj.information import closed_form, kl_divergence
from jaxobj.objectives.likelihood import LikelihoodObjective, LogLikelihood

Product = Callable[[Array], Array]
Rows = tuple[tuple[Any, ...], Array | None]

_PIECE_ENTRIES = 2**18  # observations × directions in one piece of rows: about a CPU's cache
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
            coupled = (error > self.problem.eps**0.5 * (jnp.abs(matrix) @ jnp.abs(probe))).any()
            return lax.cond(
                anywhere(lax.stop_gradient(coupled)), jax.checkpoint(whole), lambda: matrix
            )

        if self.in_pieces:
            exact = anywhere(~jnp.asarray(rough))
            matrix = self._by_pieces(x, rows, jnp.where(exact, 1, 10))
            matrix = lax.cond(exact, checked, lambda matrix: matrix, matrix)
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

    def _by_pieces(self, x: Array, rows: Rows, stride: Array) -> Array:
        count, size = self._observations(rows)[0], self._piece_size()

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

        def add(total: Array, index: Array) -> tuple[Array, None]:
            return lax.cond(index % stride == 0, lambda: total + piece(index), lambda: total), None

        indices = jnp.arange(-(-count // size))
        total = lax.scan(add, jnp.zeros((x.size, x.size), x.dtype), indices)[0]
        used = jnp.where(indices % stride == 0, jnp.minimum(size, count - indices * size), 0).sum()
        return total * (count / used.astype(x.dtype))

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

        if isinstance(q, Classes | MultivariateNormal):

            def divergence(change: Distribution) -> Array:
                return kl_divergence(q, merged(jax.tree.map(jnp.add, outputs, change), q))
        else:
            divergence = _elementwise_divergence(q)

        def total(step: Array) -> Array:
            return weighted_sum(jnp.broadcast_to(divergence(push((step,))[0]), shape), weights)

        return _hessian_product(total, x)


def _elementwise_divergence(q: Distribution) -> Callable[[Distribution], Array]:
    """KL(q‖q + change) to second order, for a family whose parameters are scalars.

    Its coefficients are found once, and then cost one product for each direction tried.
    """
    leaves, structure = jax.tree.flatten(trainable(q))
    leaves = [jnp.broadcast_to(leaf, q.batch_shape) for leaf in promote(leaves)]
    slopes = jax.grad(lambda moved: kl_divergence(q, merged(structure.unflatten(moved), q)).sum())
    fisher = [
        derivative(lambda leaf, i=i: slopes([*leaves[:i], leaf, *leaves[i + 1 :]]))(leaves[i])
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
