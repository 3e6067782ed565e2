"""A function of each token, and its gradient, computed a tile of tokens at a time.

Reverse mode would store every tile's intermediates, and recomputing them costs a matrix product.
So the forward pass forms the gradient at once, as if every token's cotangent were 1. A token's
own gradient is rescaled afterwards. So is that of the shared weights, when the tokens' cotangents
turn out equal, as they do under a sum or a mean; only otherwise is it computed again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxobj._core.arrays import working_dtype
from jaxobj._kernels.rows import window

Arrays = list[Array]
Function = Callable[[Arrays, Arrays], Array]


def map_tokens(function: Function, tokens: Arrays, shared: Arrays, rank: int, tile: int) -> Array:
    """`function(tokens, shared)`, which gives one value for each token, in tiles.

    The first `rank` axes of the arrays in `tokens` index the tokens, and `function` must accept
    any number of such axes. A token whose value is not finite must have zero gradient.
    """
    layouts = [jax.typeof(x).sharding for x in tokens + shared]
    if not any(any(layout.spec) for layout in layouts):
        return _map_groups(function, tokens, shared, rank, tile)
    # An explicit mesh wants a layout named for every reshape, so leave those to the compiler.
    mesh = next(layout.mesh for layout in layouts if any(layout.spec))
    by_token = (tuple(layout.spec)[:rank] for layout in layouts[: len(tokens)])
    automatic: Any = jax.sharding.auto_axes(
        functools.partial(_map_groups, function, rank=rank, tile=tile),
        axes=mesh.explicit_axes,
        out_sharding=NamedSharding(mesh, PartitionSpec(*next(filter(any, by_token), ()))),
    )
    return automatic(tokens, shared)


def _map_groups(function: Function, tokens: Arrays, shared: Arrays, rank: int, tile: int) -> Array:
    batch = tokens[0].shape[:rank]
    # Each device's tokens are one group, and a tile takes some from every group, so that under
    # data-parallel sharding no token leaves its device.
    manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    groups = 1 if manual else math.gcd(math.prod(batch), jax.device_count())
    if math.prod(batch) <= groups * tile:
        return function(tokens, shared)
    tokens = [x.reshape(groups, -1, *x.shape[rank:]) for x in tokens]
    count = -(-tokens[0].shape[1] // tile)
    tile = min(tile, -(-tokens[0].shape[1] // (16 * count)) * 16)  # Even tiles overlap less.
    if manual:
        # Make every input vary over the mesh now, so that no collective lands inside a loop.
        varying = functools.reduce(
            jnp.logical_and, [jnp.ones_like(x, bool, ()) for x in tokens + shared]
        )
        tokens, shared = jax.tree.map(lambda x: x * varying.astype(x.dtype), (tokens, shared))
    return jnp.reshape(_map(function, tile, tokens, shared), batch)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map(function: Function, tile: int, tokens: Arrays, shared: Arrays) -> Array:
    return _sweep(function, tile, tokens, shared, {}, {})[0]


def _forward(function: Function, tile: int, tokens: list[Any], shared: list[Any]) -> Any:
    own = {i: jnp.zeros_like(x.value) for i, x in enumerate(tokens) if x.perturbed}
    totals = {
        i: jnp.zeros_like(x.value, working_dtype(x.value))
        for i, x in enumerate(shared)
        if x.perturbed
    }
    tokens, shared = [x.value for x in tokens], [x.value for x in shared]
    values, own, totals = _sweep(function, tile, tokens, shared, own, totals)
    return values, (tokens, shared, own, totals, jnp.isfinite(values))


def _backward(function: Function, tile: int, saved: Any, cotangent: Any) -> Any:
    tokens, shared, own, totals, live = saved
    if not isinstance(cotangent, Array):  # a symbolic zero
        return [None] * len(tokens), [None] * len(shared)
    factor = jnp.where(live, cotangent, -jnp.inf).max()
    equal = live.any() & jnp.where(live, cotangent == factor, True).all()
    totals = {i: x * jnp.where(equal, factor, 0).astype(x.dtype) for i, x in totals.items()}
    if totals:
        totals = _sweep(function, tile, tokens, shared, {}, totals, cotangent, equal)[2]
    own = {i: _rescale(x, cotangent, tile) for i, x in own.items()}
    return tuple(
        [found[i].astype(x.dtype) if i in found else None for i, x in enumerate(arrays)]
        for found, arrays in ((own, tokens), (totals, shared))
    )


_map.defvjp(_forward, _backward, symbolic_zeros=True)


def _rescale(gradient: Array, cotangent: Array, tile: int) -> Array:
    """Scales each token's gradient. In a loop, because XLA then works in place."""

    def step(index: Array, gradient: Array) -> Array:
        start, fresh = window(index, tile, gradient.shape[1])
        piece, factor = (lax.dynamic_slice_in_dim(x, start, tile, 1) for x in (gradient, cotangent))
        factor = jnp.where(fresh[None], factor, 1)
        piece = piece.astype(factor.dtype) * jnp.expand_dims(factor, range(2, piece.ndim))
        return lax.dynamic_update_slice_in_dim(gradient, piece.astype(gradient.dtype), start, 1)

    return lax.fori_loop(0, -(-gradient.shape[1] // tile), step, gradient)


def _sweep(
    function: Function,
    tile: int,
    tokens: Arrays,
    shared: Arrays,
    own: dict[int, Array],
    totals: dict[int, Array],
    cotangent: Array | None = None,
    skip: Array | None = None,
) -> tuple[Array, dict[int, Array], dict[int, Array]]:
    """The values. The tokens' gradients are written to `own`, the shared added to `totals`."""
    length = tokens[0].shape[1]
    count = -(-length // tile)

    def step(index: Array, state: Any) -> Any:
        values, own, totals = state
        # The last tile overlaps its neighbour. It goes first, and the neighbour overwrites it.
        start, fresh = window(count - 1 - index, tile, length)
        pieces = [lax.dynamic_slice_in_dim(x, start, tile, 1) for x in tokens]

        def of(some_tokens: dict[int, Array], some_shared: dict[int, Array]) -> Array:
            # With one token axis the gradient's matrix products need no transposed copy.
            flat = [lax.collapse(some_tokens.get(i, x), 0, 2) for i, x in enumerate(pieces)]
            found = function(flat, [some_shared.get(i, x) for i, x in enumerate(shared)])
            return found.reshape(-1, tile)

        found, pull = jax.vjp(of, {i: pieces[i] for i in own}, {i: shared[i] for i in totals})
        seed = jnp.ones_like(found)
        if cotangent is not None:
            seed = lax.dynamic_slice_in_dim(cotangent, start, tile, 1)
        in_tokens, in_shared = pull(jnp.where(fresh[None], seed, 0))
        values, own = jax.tree.map(
            lambda whole, piece: lax.dynamic_update_slice_in_dim(whole, piece, start, 1),
            (values, own),
            (found, in_tokens),
        )
        return values, own, {i: x + in_shared[i].astype(x.dtype) for i, x in totals.items()}

    dtype = jax.eval_shape(function, tokens, shared).dtype
    values = jnp.zeros_like(tokens[0][(..., *[0] * (tokens[0].ndim - 2))], dtype)
    steps = count if skip is None else jnp.where(skip, 0, count)
    return lax.fori_loop(0, steps, step, (values, own, totals))
