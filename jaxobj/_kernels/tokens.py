"""A function of each token, computed a tile of tokens at a time.

Each device's tokens are one group, and the groups run side by side under `vmap`. So no token leaves
its device, and the gradients of what the tokens share cross devices once, after the last tile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.types import Shape
from jaxobj._kernels import platform
from jaxobj._kernels.tiles import even_part

Arrays = list[Array]


class Tiling(NamedTuple):
    """A call, with its arrays split into per-token arrays and arrays that all tokens share."""

    function: Callable[[Arrays, Arrays], Any]  # It gets a tile's tokens on one axis.
    tokens: Arrays
    shared: Arrays
    batch: Shape
    most: int  # The largest number of tokens in a tile.

    def tile(self, length: int) -> int:
        """The size of equal tiles that cover this many tokens."""
        return even_part(length, self.most) if platform.is_static(self.batch) else self.most


def tiling(function: Callable[..., Any], arguments: tuple, batch: Shape, most: int) -> Tiling:
    """Prepares a call. The leading axes of every array, except a scalar, broadcast to `batch`."""
    leaves, structure = jax.tree.flatten(arguments)
    tokens, shared = [], []

    def reader(leaf: Any) -> Callable[[Arrays, Arrays], Any]:
        if not isinstance(leaf, Array) or (not leaf.ndim and batch):
            return lambda own, common: leaf
        lead, rest = leaf.shape[: len(batch)], leaf.shape[len(batch) :]
        t, s = len(tokens), len(shared)
        if lead == batch or (not rest and math.prod(lead) != 1):
            tokens.append(jnp.broadcast_to(leaf, batch + rest))
            return lambda own, common: own[t]
        if math.prod(lead) == 1:
            shared.append(leaf.reshape(rest))
            return lambda own, common: common[s][None]
        # Index it, since broadcasting would store a sequence's mask once for each token.
        tokens.append(jnp.broadcast_to(jnp.arange(math.prod(lead)).reshape(lead), batch))
        shared.append(leaf.reshape(math.prod(lead), *rest))
        return lambda own, common: common[s][own[t]]

    readers = [reader(leaf) for leaf in leaves]

    def on_tile(own: Arrays, common: Arrays) -> Any:
        return function(*structure.unflatten(read(own, common) for read in readers))

    return Tiling(on_tile, tokens, shared, batch, most)


def map_tokens(call: Tiling) -> Array:
    """The function's value for each token. Reverse mode computes each tile again."""
    groups = platform.Groups(call.batch, call.tokens, call.shared)
    length, tile = groups.length, call.tile(groups.length)
    if platform.is_static(call.batch):  # A size that divides the length avoids a copy.
        tile = next((x for x in range(tile, tile // 2, -1) if length % x == 0), tile)
    count = -(-length // tile)

    def resized(x: Array, size: int) -> Array:
        return x if x.shape[0] == size else x[jnp.minimum(jnp.arange(size), length - 1)]

    def one_group(tokens: Arrays, shared: Arrays) -> Array:
        tiles = [resized(x, count * tile).reshape(count, tile, *x.shape[1:]) for x in tokens]
        of_tile = jax.checkpoint(lambda x: call.function(x, shared), prevent_cse=False)
        return resized(lax.map(of_tile, tiles).reshape(count * tile), length)

    arrays = [*map(groups.split, call.tokens)], [*map(groups.share, call.shared)]
    return groups.join(by_group(one_group, groups.count, *arrays))


def by_group(function: Callable[..., Any], count: int, *arguments: Any) -> Any:
    """`vmap` over the groups. A single one keeps its matrix products free of a batch axis."""
    if count > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], arguments)))
