"""A likelihood's gradient and Fisher matrix as sums over batches of rows, in bounded memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.reduction import as_weights
from jaxobj._core.trees import trainable
from jaxobj._core.types import PyTree
from jaxobj._kernels.tiles import even_part
from jaxobj._solver.curvature import curvature_product
from jaxobj._solver.fisher import has_fisher
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product
from jaxobj._solver.problem import Point
from jaxobj.objectives.likelihood import mle_objective
from jaxobj.objectives.objective import prepared
from jaxobj.objectives.observations import log_likelihood
from jaxobj.posterior.networks.noise import Noise, fisher_noise

Result = TypeVar("Result")

_COUPLING = 1e-3  # A row's log-probability may round differently in another batch, but not so much.


class Batches:
    """The negative log-likelihood of a model, with `size` rows or fewer in memory at a time."""

    def __init__(
        self,
        model: Callable[..., Any],
        params: PyTree,
        data: tuple[Any, ...],
        weights: Array | None,
        size: int,
    ) -> None:
        self._loglik, self._data = log_likelihood(model), data
        shape = jax.eval_shape(lambda: self._loglik(params, *data)).shape
        if not shape or not shape[0]:
            raise ValueError(f"The observations have shape {shape}. Put rows on a first axis.")
        self._rows, self._size = shape[0], even_part(shape[0], size)
        first = self._take(jnp.arange(self._size))
        try:
            found = jax.eval_shape(lambda: self._loglik(params, *first)).shape
        except (TypeError, ValueError) as error:
            found = error
        if found != (self._size, *shape[1:]):
            raise ValueError(
                f"The model does not take {self._size} of its {self._rows} rows at a time "
                f"({found}). Pass every array that has an entry for each row as data, and close "
                "over any other."
            )
        objective = mle_objective(self._loglik)
        self.flat_objective = FlatObjective.of(
            objective, params, prepared(objective, params, first, None), None
        )
        self.start = self.flat_objective.layout.ravel(trainable(params))
        if not has_fisher(self.flat_objective.distribution(self.start)):
            raise TypeError(
                "The Fisher matrix needs a family with a closed-form KL. Register one with "
                "jaxobj.extend.register_kl, or use laplace_approximation, which takes the Hessian."
            )
        self._shape, self._weights = shape, as_weights(weights, shape)
        self._stand_ins = None  # A row that has weight stands in for each that has none.
        if self._weights is not None:
            used = (self._weights != 0).reshape(self._rows, -1).any(-1)
            self._stand_ins = jnp.where(used, jnp.arange(self._rows), used.argmax())

    def point(self, x: Array) -> Point:
        """The value and the gradient."""
        return Point(x, *self._sum(lambda piece, _: jax.value_and_grad(piece.smooth)(x)))

    def product(self, x: Array) -> Product:
        """The function that multiplies a vector by the Fisher matrix at `x`."""
        if self._size == self._rows:  # The model's own pass then serves every product.
            return curvature_product(self._piece(0), x, fisher=True)
        return lambda v: self._sum(lambda piece, _: curvature_product(piece, x, fisher=True)(v))

    def noise(self, x: Array, key: Array) -> Array:
        """A Gaussian vector whose covariance is the Fisher matrix."""

        def of_piece(piece: FlatObjective, index: Array) -> Array:
            draw = functools.partial(jax.random.normal, jax.random.fold_in(key, index))
            return self._noise(x, piece.data, piece.weights, draw)

        return self._sum(of_piece)

    def diagonal(self, x: Array, key: Array) -> Array:
        """The Fisher matrix's diagonal, from one draw for each row.

        Random signs make it exact where a row has one observation, with one parameter that moves.
        """

        def of_piece(piece: FlatObjective, index: Array) -> Array:
            def of_row(row: Array, key: Array) -> Array:
                data, weights = _rows_of((piece.data, piece.weights), self._size, row[None])
                return self._noise(x, data, weights, functools.partial(jax.random.rademacher, key))

            keys = jax.random.split(jax.random.fold_in(key, index), self._size)
            return jnp.square(jax.vmap(of_row)(jnp.arange(self._size), keys)).sum(0)

        return self._sum(of_piece)

    def couples_rows(self, x: Array) -> Array:
        """Whether the first row scores differently alone and in its batch."""
        few, more = (
            self._loglik(
                self.flat_objective.params(x), *self._take(self._usable(jnp.arange(count)))
            )
            for count in (1, min(max(self._size, 2), self._rows))
        )
        return (jnp.abs(few - more[:1]) > _COUPLING * (1 + jnp.abs(few))).any()

    def _noise(self, x: Array, data: tuple[Any, ...], weights: Any, draw: Noise) -> Array:
        def model(x: Array) -> Any:
            return self._loglik.distribution(self.flat_objective.params(x), data, {})

        return fisher_noise(model, x, NON_NEGATIVE.or_nan(weights.astype(x.dtype)), draw)

    def _sum(self, function: Callable[[FlatObjective, Array], Result]) -> Result:
        def add(total: Result, index: Array) -> tuple[Result, None]:
            return jax.tree.map(jnp.add, total, function(self._piece(index), index)), None

        indices = jnp.arange(-(-self._rows // self._size))
        shapes = jax.eval_shape(lambda: function(self._piece(indices[0]), indices[0]))
        return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), indices)[0]

    def _piece(self, index: Array | int) -> FlatObjective:
        rows = index * self._size + jnp.arange(self._size)
        weights = lax.broadcast_in_dim(rows < self._rows, (self._size, *self._shape[1:]), (0,))
        rows = jnp.minimum(rows, self._rows - 1)
        if self._weights is not None:
            weights = jnp.where(weights, self._weights[rows], jnp.zeros((), self._weights.dtype))
        return self.flat_objective._replace(data=self._take(self._usable(rows)), weights=weights)

    def _usable(self, rows: Array) -> Array:
        return rows if self._stand_ins is None else self._stand_ins[rows]

    def _take(self, rows: Array) -> tuple[Any, ...]:
        return _rows_of(self._data, self._rows, rows)


def _rows_of(tree: PyTree, count: int, rows: Array) -> PyTree:
    return jax.tree.map(lambda x: x[rows] if jnp.shape(x)[:1] == (count,) else x, tree)
