"""A linear head over a large vocabulary, whose logits are never stored whole."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxobj._core.arrays import as_float, with_rank, working_dtype
from jaxobj._core.checks import POSITIVE, class_mask
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels.simplex import ClassWeights
from jaxobj._kernels.streaming import map_tokens
from jaxobj.distributions.base import map_parameters
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.one_hot import OneHot
from jaxobj.distributions.registry import (
    CROSS_ENTROPY,
    ENTROPY,
    KL,
    Registry,
    register_entropy,
)


class LinearCategorical(Classes):
    """`Categorical(logits=hidden @ kernel + bias)`, computed a tile of tokens at a time.

    Temporary memory is a few times the kernel's, whatever the number of tokens. bfloat16 inputs
    accumulate in float32. It supports reverse-mode differentiation, not `jax.jvp`.

    Args:
        hidden: The features, of shape (..., features).
        kernel: The output matrix, of shape (features, classes).
        bias: Of shape (classes,).
        soft_cap: A number c, which maps each logit z to c·tanh(z/c).
        where: True for the possible classes.

    Examples:
        >>> q = LinearCategorical(hidden=[[1.0, 2.0]], kernel=[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
        >>> print(f"{q.log_prob([1])[0]:.4f}")
        -0.4076
    """

    event_ndims = {"hidden": 1, "kernel": 2, "bias": 1, "where": 1}

    def __init__(
        self,
        hidden: ArrayLike,
        kernel: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        soft_cap: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> None:
        self.hidden, self.kernel = as_float(hidden, "hidden"), as_float(kernel, "kernel")
        self.bias = None if bias is None else as_float(bias, "bias")
        self.soft_cap = None if soft_cap is None else POSITIVE.parameter(soft_cap, "soft_cap")
        if self.kernel.ndim != 2 or self.hidden.shape[-1:] != self.kernel.shape[:1]:
            raise ValueError(
                f"hidden has shape {self.hidden.shape} and kernel {self.kernel.shape}, but they "
                "must be (..., features) and (features, classes). For a tied embedding pass "
                "its .T."
            )
        if self.bias is not None and self.bias.shape != (self.num_classes,):
            raise ValueError(
                f"bias has shape {self.bias.shape}. Give one for each class: ({self.num_classes},)."
            )
        if self.soft_cap is not None and self.soft_cap.ndim:
            raise ValueError(f"soft_cap has shape {self.soft_cap.shape}. Pass one number.")
        self.where = class_mask(where, (*self.hidden.shape[:-1], self.num_classes))

    @property
    def num_classes(self) -> int:
        return self.kernel.shape[1]

    def aligned(self, dtype: Any = None, rank: int | None = None) -> Self:
        return self  # Narrow inputs stay narrow as far as the matrix product.

    def _rows(self, batch: Shape) -> ClassWeights:
        return self._dense()._rows(batch)

    def log_density(self, x: Array) -> Array:
        return -streamed(CROSS_ENTROPY, OneHot(x, self.num_classes), self)

    def _dense(self) -> Categorical:
        dtype = working_dtype(self)
        narrow = self.hidden.dtype if self.hidden.dtype == self.kernel.dtype else dtype
        hidden, kernel = self.hidden.astype(narrow), self.kernel.astype(narrow)
        layout = _logit_layout(hidden, kernel)
        logits = jnp.tensordot(hidden, kernel, 1, preferred_element_type=dtype, out_sharding=layout)
        if self.bias is not None:
            logits += with_rank(self.bias.astype(dtype), logits.ndim)
        if self.soft_cap is not None:
            cap = POSITIVE.or_nan(self.soft_cap.astype(dtype))
            logits = cap * jnp.tanh(logits / cap)
        return Categorical(logits=logits, where=self.where)


def streamed(method: Registry, *operands: Classes) -> Array:
    """Calls a method of the first operand on the other, forming a tile of logits at a time."""
    batch = jnp.broadcast_shapes(*(x.batch_shape for x in operands))
    found, structure = jax.tree.flatten(operands)
    ndims = jax.tree.leaves([map_parameters(lambda _, n: n, x) for x in operands])
    tokens, shared = {}, {}
    for i, leaf in enumerate(found):
        rank = max(leaf.ndim - ndims[i], 0)
        if math.prod(leaf.shape[:rank]) == 1:
            shared[i] = leaf.reshape(leaf.shape[rank:])
        else:
            tokens[i] = jnp.broadcast_to(leaf, batch + leaf.shape[rank:])

    def on_tile(some_tokens: list[Array], all_shared: list[Array]) -> Array:
        leaves = dict(zip([*tokens, *shared], some_tokens + all_shared, strict=True))
        return _densely(method, *structure.unflatten(leaves[i] for i in range(len(found))))

    heads = [x for x in operands if isinstance(x, LinearCategorical)]
    tile = max(_tile(*head.kernel.shape) for head in heads)
    if max(math.prod(head.batch_shape) for head in heads) <= tile:
        return _densely(method, *operands)
    return map_tokens(on_tile, [*tokens.values()], [*shared.values()], len(batch), tile)


def _densely(method: Registry, *operands: Classes) -> Array:
    value = method(*(x._dense() if isinstance(x, LinearCategorical) else x for x in operands))
    assert value is not None
    return value


register_entropy(LinearCategorical)(functools.partial(streamed, ENTROPY))
for _quantity in (CROSS_ENTROPY, KL):
    _quantity.register(LinearCategorical, Classes)(functools.partial(streamed, _quantity))
    for _target in (Classes, OneHot):
        _quantity.register(_target, LinearCategorical)(functools.partial(streamed, _quantity))


def _logit_layout(hidden: Array, kernel: Array) -> NamedSharding | None:
    """With the features sharded on both sides, an explicit mesh must be told the result's."""
    left, right = jax.typeof(hidden).sharding, jax.typeof(kernel).sharding
    if not (left.spec[-1] and right.spec[0]):
        return None
    return NamedSharding(left.mesh, PartitionSpec(*tuple(left.spec)[:-1], right.spec[1]))


def _tile(features: int, classes: int) -> int:
    """Tokens to a tile. Each tile reads and writes the kernel's gradient, so it should hold about
    as many logits as that has entries, and never too few to keep a matrix unit busy."""
    return max(min(max(2 * features, 128), 1024), 2**20 // classes)
