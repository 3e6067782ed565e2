"""Elementwise work, laid out in rows that a CPU vectorises.

XLA's CPU backend vectorises only the last axis. If that does not divide evenly among the threads,
it vectorises only loops that load no scalar. A long formula then runs ten times slower on
1,000,001 numbers, or on rows of 10, than on 1,000,000.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.derivatives import constant
from jaxobj._core.types import Shape

_VECTOR = 8  # floats
_SHORT = 32  # In shorter rows, the scalar loop after the last vector takes most of the time.
_WIDTH = 256
_MIN_SIZE = 2**14  # Fewer entries stay on one thread.


def vectorizes_poorly(shape: Shape) -> bool:
    """Whether arrays of this shape gain more from `in_aligned_rows` than its copies cost."""
    sizes = [size for size in shape if size != 1]
    if math.prod(sizes) < _MIN_SIZE or sizes[-1] % _VECTOR == 0:
        return False
    return len(sizes) == 1 or sizes[-1] < _SHORT


def in_aligned_rows(function: Callable[..., Any], shape: Shape, *arguments: Any) -> Any:
    """`function(*arguments)`, computed in rows of 256. All its arrays broadcast to `shape`."""
    size = math.prod(shape)
    rows = -(-size // _WIDTH)

    def lay_out(x: Array) -> Array:
        if x.size == 1:
            return x.reshape(1, 1)
        x = jnp.broadcast_to(x, shape).ravel()  # Padding with real entries adds no NaN gradient.
        x = jnp.concatenate([x, constant(x[: rows * _WIDTH - size])]).reshape(rows, _WIDTH)
        return lax.optimization_barrier(x)

    def restore(x: Array) -> Array:
        x = lax.optimization_barrier(jnp.broadcast_to(x, (rows, _WIDTH)))
        return x.ravel()[:size].reshape(shape)

    return jax.tree.map(restore, function(*jax.tree.map(lay_out, arguments)))
