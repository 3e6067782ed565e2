"""A weighted sum over tokens, whose gradient is computed in the same loop as its value.

The sum is one number, so its cotangent can only scale that gradient, and no tile is needed twice.
Tokens of zero weight are sorted to the end, and never read.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxobj._core.arrays import is_float, promote
from jaxobj._core.programs import evaluate, silenced
from jaxobj._core.pseudo_random import nearby
from jaxobj._core.reduction import contributes, weighted_sum
from jaxobj._core.rows import couples_rows, spread_rows
from jaxobj._kernels import platform
from jaxobj._kernels.tokens import Arrays, Tiling, by_group

_Gradients = dict[int, Array]  # by the position of their array
_OfTile = Callable[[Arrays, Arrays, Array], tuple[Array, Any]]

_PROBES = 12  # tokens spread over a group, on which the function is checked


class _Loop(NamedTuple):
    function: _OfTile
    tile: int
    passed: int  # The number of shared arrays that were passed. The rest were captured.
    lockstep: bool  # A group that is all padding still runs, on dummy values, as the others do.


def sum_tokens(call: Tiling, weights: Array | None, factor: Array) -> tuple[Array, Any]:
    """factor·Σ weights·values, and each token's aux, where the call returns `(values, aux)`."""
    tokens = call.tokens if weights is None else [*call.tokens, weights]
    groups = platform.Groups(call.batch, tokens, call.shared)
    tokens, shared = [*map(groups.split, tokens)], [*map(groups.share, [*call.shared, factor])]
    tile, live, longest = call.tile(groups.length), None, jnp.asarray(groups.length)
    if weights is not None:
        live = contributes(tokens[-1])
        longest = platform.most_on_any_device(live.sum(-1).max())

    def of_tile(tokens: Arrays, shared: Arrays, filled: Array) -> tuple[Array, Any]:
        own = filled if weights is None else _zero_unless(filled, tokens[-1])
        values, aux = call.function(tokens, shared)
        total = weighted_sum(values, own)
        return total * shared[-1].astype(total.dtype), as_aux(aux, own)

    def one_group(tokens: Arrays, shared: Arrays, live: Array | None) -> tuple[Array, Any]:
        pieces = [x[jnp.zeros(tile, int)] for x in tokens]
        filled = jnp.arange(tile) < (tile if live is None else live.sum())
        closed, captured = _closure_converted(of_tile, (pieces, shared, filled))
        loop = _Loop(closed, tile, len(shared), groups.count > 1 or bool(platform.manual_axes()))
        return _total(loop, tokens, [*shared, *map(groups.on_mesh, captured)], live, longest)

    totals, aux = by_group(one_group, groups.count, tokens, shared, live)
    return totals.sum(), jax.tree.map(groups.join, aux)


def couples_tokens(call: Tiling, weights: Array | None, random: bool) -> Array:
    """Whether a token's result depends on other tokens, tested on a few tokens of each device.

    Every float is perturbed, so that neither zeros nor equal entries hide a dependence.
    """
    tokens = call.tokens if weights is None else [*call.tokens, weights]
    groups = platform.Groups(call.batch, tokens, call.shared)

    def one_group(tokens: Arrays, shared: Arrays) -> Array:
        live = None if weights is None else tokens[-1].astype(bool)
        rows = [spread_rows(live, groups.length, _PROBES)]
        for x in tokens[: len(call.tokens)]:
            if x.ndim == 1 and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)):
                # A reward may differ from the rest in a few tokens only.
                x = x if live is None else jnp.where(live, x, x[rows[0][0]])
                rows += [jnp.stack([x.argmin(), x.argmax()])]
        chosen = jnp.concatenate(rows)
        chosen = chosen if live is None else jnp.where(live[chosen], chosen, chosen[0])
        probes = [promote(x[chosen]) if is_float(x) else x[chosen] for x in tokens]

        def score(rows: Array) -> Any:
            closed, captured = _closure_converted(
                lambda _, __, rows: call.function([x[rows] for x in probes], shared),
                ([], [], rows),
                silent=True,
            )
            moved = [nearby(lax.stop_gradient(x), 0.1) if is_float(x) else x for x in captured]
            return closed([], moved, rows)

        coupled = couples_rows(score, len(chosen), random=random)
        return coupled if live is None else coupled & live.any()

    arrays = [*map(groups.split, tokens)], [*map(groups.share, call.shared)]
    return by_group(one_group, groups.count, *lax.stop_gradient(arrays)).any()


def as_aux(aux: Any, weights: Array | None) -> Any:
    """Per-token arrays with no gradient, and 0 at a zero weight."""
    aux = lax.stop_gradient(aux)
    return (
        aux
        if weights is None
        else jax.tree.map(lambda x: _zero_unless(weights.astype(bool), x), aux)
    )


def _closure_converted(
    function: _OfTile, example: Any, silent: bool = False
) -> tuple[_OfTile, Arrays]:
    """Closure conversion: a function that takes its captured arrays as shared, and those arrays.

    `silent` drops side effects, such as `jax.debug.print`.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    jaxpr, count = silenced(program.jaxpr) if silent else program.jaxpr, len(example[1])

    def closed(tokens: Arrays, shared: Arrays, filled: Array) -> Any:
        found = evaluate(jaxpr, shared[count:], *tokens, *shared[:count], filled)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return closed, list(program.consts)


def _zero_unless(rows: Array, x: Array) -> Array:
    return jnp.where(jnp.expand_dims(rows, range(rows.ndim, x.ndim)), x, jnp.zeros_like(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(loop: _Loop, *arguments: Any) -> Any:
    return _run(loop, [], [], *arguments)[:2]


@functools.partial(_total.defjvp, symbolic_zeros=True)
def _total_jvp(loop: _Loop, primals: Any, tangents: Any) -> Any:
    tokens, shared, live, _ = primals
    in_tokens, in_shared = (
        [i for i, t in enumerate(x) if not isinstance(t, SymbolicZero)] for x in tangents[:2]
    )
    if platform.manual_axes() and any(i >= loop.passed for i in in_shared):
        # A captured value's gradient would add up over devices before each one's cotangent is
        # known. So leave this to JAX, which computes each tile again.
        def total(own: _Gradients, common: _Gradients) -> Any:
            return _run(
                loop, [], [], _updated(tokens, own), _updated(shared, common), *primals[2:]
            )[:2]

        at, along = (_chosen(x[0], x[1], in_tokens, in_shared) for x in (primals, tangents))
        return jax.jvp(total, at, along)
    value, aux, own, common = _run(loop, in_tokens, in_shared, *primals)
    if live is not None and loop.lockstep:
        common = {i: jnp.where(live.any(), x, 0) for i, x in common.items()}
    change = jnp.zeros_like(value)
    for gradients, steps in zip((own, common), tangents, strict=False):
        for i, gradient in gradients.items():
            change += (gradient.astype(value.dtype) * steps[i].astype(value.dtype)).sum()
    return (value, aux), (change, zero_from_primal(aux, symbolic_zeros=True))


def _run(
    loop: _Loop,
    in_tokens: list[int],
    in_shared: list[int],
    tokens: Arrays,
    shared: Arrays,
    live: Array | None,
    longest: Array,
) -> tuple[Array, Any, _Gradients, _Gradients]:
    """The total, the aux, and the gradients in the tokens' and shared arrays that are listed."""
    length, tile = tokens[0].shape[0], loop.tile
    count = length if live is None else live.sum()
    order = jnp.arange(length) if live is None else jnp.argsort(~live)

    def visit(start: Array) -> tuple[Array, tuple[Any, _Gradients], tuple[Array, _Gradients]]:
        # Spare slots repeat the first token, so padding is never read, whatever it holds.
        slots = start + jnp.arange(tile)
        filled = slots < count
        rows = order[jnp.where(filled, slots, 0)]
        pieces = [x[rows] for x in tokens]
        if live is not None and loop.lockstep:
            pieces = [
                jnp.where(count > 0, x, jnp.ones_like(x)) if is_float(x) else x for x in pieces
            ]

        def of(own: _Gradients, common: _Gradients) -> tuple[Array, Any]:
            return loop.function(_updated(pieces, own), _updated(shared, common), filled)

        moving = _chosen(pieces, shared, in_tokens, in_shared)
        (total, aux), (own, common) = jax.value_and_grad(of, (0, 1), has_aux=True)(*moving)
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, "float32")), common)
        return jnp.where(filled, rows, length), (aux, own), (total, wide)

    no_rows, no_each, no_sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, 0))

    def add(sums: Any, start: Array) -> Any:
        rows, each, new = visit(start)
        return rows, each, jax.tree.map(jnp.add, sums, new)

    def skip(sums: Any, _: Array) -> Any:
        return no_rows + length, no_each, sums

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: Any, start: Array) -> tuple[Any, None]:
        # A `while_loop` over the live tiles would have no reverse mode, so this is a scan with a
        # branch. The branch also keeps JAX from storing a tile's constants outside the loop.
        # Some JAX versions copy a branch's operands, so the tokens' arrays stay outside it, and
        # they copy more if `skip` and `add` are swapped. Without weights the condition is always
        # false, so XLA removes the branch and a GPU does not wait for the host at each tile.
        done = start != start if live is None else start >= longest
        rows, each, sums = lax.cond(done, skip, add, state[1], start)
        each = jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), state[0], each)
        return (each, sums), None

    blank = (
        jax.tree.map(lambda x: jnp.zeros_like(x, shape=(length, *x.shape[1:])), no_each),
        no_sums,
    )
    ((aux, own), (total, common)), _ = lax.scan(step, blank, jnp.arange(0, length, tile))
    return total, aux, own, common


def _chosen(tokens: Arrays, shared: Arrays, *positions: list[int]) -> tuple[_Gradients, ...]:
    return tuple(
        {i: x[i] for i in some} for x, some in zip((tokens, shared), positions, strict=True)
    )


def _updated(arrays: Arrays, new: _Gradients) -> Arrays:
    return [new.get(i, x) for i, x in enumerate(arrays)]
