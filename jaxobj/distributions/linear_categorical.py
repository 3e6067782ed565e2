"""A linear head over a large vocabulary, whose logits are never stored whole."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxobj._core.arrays import as_float, with_rank, working_dtype
from jaxobj._core.checks import POSITIVE, class_mask
from jaxobj._core.types import ArrayLike, Shape
from jaxobj._kernels.streaming import map_tokens
from jaxobj.distributions.categorical import Categorical
from jaxobj.distributions.classes import Classes
from jaxobj.distributions.one_hot import OneHot

# The fields that may differ from token to token, with the number of axes that one token's has.
_TOKEN_FIELDS = {"hidden": 1, "where": 1, "logits": 1, "probs": 1, "labels": 0, "smoothing": 0}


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
        self.where = class_mask(where, (*self.batch_shape, self.num_classes))

    @property
    def batch_shape(self) -> Shape:
        return self.hidden.shape[:-1]

    @property
    def num_classes(self) -> int:
        return self.kernel.shape[1]

    def _align(self, other: Any) -> tuple[Self, Any]:
        return self, other  # Narrow inputs stay narrow as far as the matrix product.

    def _log_prob(self, x: Array) -> Array:
        return -streamed("_cross_entropy", OneHot(x, self.num_classes), self)

    def _entropy(self) -> Array:
        return streamed("_entropy", self)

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


def streamed(method: str, *operands: Classes) -> Array:
    """Calls a method of the first operand on the other, forming a tile of logits at a time."""
    batch = jnp.broadcast_shapes(*(x.batch_shape for x in operands))
    found, structure = jax.tree.flatten_with_path(operands)
    tokens, shared = {}, {}
    for i, (path, leaf) in enumerate(found):
        rank = max(leaf.ndim - _TOKEN_FIELDS.get(path[-1].name, leaf.ndim), 0)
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


def _densely(method: str, *operands: Classes) -> Array:
    p, *others = (x._dense() if isinstance(x, LinearCategorical) else x for x in operands)
    p, others = p._align(others)
    return getattr(p, method)(*others)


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
