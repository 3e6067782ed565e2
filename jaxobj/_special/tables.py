"""Information in tables of non-negative numbers, on the last two axes."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, divide, refined, with_slopes
from jaxobj._special.deviance import Magnitude, deviance, log_ratio, magnitude
from jaxobj._special.exact import minus_product, rounded_here


@jax.jit
def mutual_information(table: Array, lost: Array | None) -> Array:
    """The sum of each entry's deviance from the product of the marginals.

    `lost` is the rounding error of the entries.
    """
    rows, columns, total = _margins(table)
    shares = rounded_here(divide(columns, total))
    # Exact residuals have marginals of 0. Enforcing that removes the marginals' rounding error.
    rough = constant(minus_product(table, rows, shares) + (0 if lost is None else lost))
    in_rows, in_columns, in_all = _margins(rough)
    residual = rough - in_rows * shares - rows / total * (in_columns - in_all * shares)

    log_shares = magnitude(columns).log - jnp.log(total)
    expected = Magnitude(rows * shares, magnitude(rows).log + log_shares)
    u = log_ratio(expected, magnitude(table), -residual)
    accurate = deviance(table, expected.value, u).sum((-2, -1), keepdims=True) / total
    # In an empty row, the limit is that of an entry that makes up the whole row. Likewise columns.
    first = jnp.where(rows == 0, -log_shares, jnp.log(total) - magnitude(rows).log)
    pointwise = jnp.where(table == 0, jnp.where(rows * columns == 0, first, jnp.inf), -u)
    return _expectation(table, pointwise, accurate)


@jax.jit
def conditional_entropy(table: Array) -> Array:
    """The mean of −log p(column given row)."""
    rows = table.sum(-1, keepdims=True)
    # For an entry that is most of its row, row − entry cancels. So sum the other entries.
    most = table > 0.75 * rows
    others = jnp.where(most, jnp.where(most, 0, table).sum(-1, keepdims=True), rows - table)
    surprise = log_ratio(magnitude(rows), magnitude(table), others)
    return _expectation(table, jnp.where(rows == 0, 0, surprise))


def _expectation(table: Array, pointwise: Array, accurate: Array | None = None) -> Array:
    """The mean of `pointwise` under the table. Infinite gradients are replaced by 0.

    The gradient assumes that the derivative of `pointwise` has mean 0, as a log-probability's does.
    """
    total, finite = _margins(table)[2], ~jnp.isinf(pointwise)
    pointwise = jnp.where(finite, pointwise, 0)
    mean = (divide(table, total) * pointwise).sum((-2, -1), keepdims=True)
    mean = mean if accurate is None else refined(mean, accurate)
    grads = jnp.where(finite, divide(pointwise - mean, total), 0)
    # `with_slopes` sums over one axis, so each row carries its own part of the derivative.
    carried = with_slopes(jnp.zeros_like(table[..., 0]), (table, grads))
    return constant(mean[..., 0, 0]) + carried.sum(-1)


def _margins(table: Array) -> tuple[Array, Array, Array]:
    rows = table.sum(-1, keepdims=True)
    return rows, table.sum(-2, keepdims=True), rows.sum(-2, keepdims=True)
