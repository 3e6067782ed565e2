"""Ordinary numbers in place of the NaNs and sentinels in rows of zero weight.

A zero weight removes a row's value, but its gradient may still be 0·NaN. Other rows may read such a
row, though, as in a time series or after a prompt. So entries are replaced only if the user's own
function gives the same value and gradient, bit for bit, whatever those entries hold.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float, promote
from jaxobj._core.pseudo_random import nearby
from jaxobj._core.reduction import contributes
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree

# At a zero start a model reads nothing yet, so the parameters are moved. Raw columns may overflow
# at the longer steps, and the last is as good as the start.
_STEPS = (0.1, 1e-4, 1e-8)
_FILLS = 4  # as given, the column's least, its greatest, and a real row's
_TRIALS = len(_STEPS) * _FILLS
_FAR = 4  # An entry this many of its column's ranges outside that range may overflow later on.


class _Padding(NamedTuple):
    """The entries of one array that have zero weight."""

    kinds: tuple[Array, Array, Array]
    """Masks of those that are not finite, of those far from the rest, and of the others."""
    fills: tuple[Array, Array, Array]


def without_padding(
    value: Callable[[PyTree, tuple[Any, ...]], Array],
    params: PyTree,
    data: tuple[Any, ...],
    weights: Array | None,
) -> tuple[Any, ...]:
    """The data, with padding replaced where `value(params, data)` does not read it.

    Entries that look ordinary are replaced only if the gradient is not finite with them.
    """
    if weights is None or not weights.ndim or not weights.size:
        return data
    leaves, structure = jax.tree.flatten(data)
    padding = {i: found for i, x in enumerate(leaves) if (found := _find(x, weights))}
    if not padding:
        return data
    start = lax.stop_gradient(jax.tree.map(promote, trainable(params)))

    def filled(chosen: Array, fill: Array | int) -> tuple[Any, ...]:
        new = [*leaves]
        for column, (i, found) in enumerate(padding.items()):
            mask = jnp.stack([x & chosen[k, column] for k, x in enumerate(found.kinds)]).any(0)
            other = jnp.stack(found.fills)[jnp.maximum(fill - 1, 0)]
            new[i] = jnp.where(mask & (fill > 0), other, leaves[i])
        return structure.unflatten(new)

    @jax.jit
    def trial(chosen: Array, number: Array) -> tuple[Array, PyTree]:
        step, rows = jnp.asarray(_STEPS)[number // _FILLS], filled(chosen, number % _FILLS)
        moved = jax.tree.map(lambda x: nearby(x, step), start)
        found = jax.value_and_grad(lambda x: value(merged(x, params), rows))(moved)
        return lax.stop_gradient(found)

    present = jnp.array([[x.any() for x in found.kinds] for found in padding.values()]).T
    return filled(_unread(trial, present), _FILLS - 1)


def changes_value(
    value: Callable[[tuple[Any, ...]], Array], given: tuple[Any, ...], replaced: tuple[Any, ...]
) -> Array:
    """Whether the result of `without_padding` has another value than the data as given."""
    pairs = zip(jax.tree.leaves(given), jax.tree.leaves(replaced), strict=True)
    changed = [(a != b).any() for a, b in pairs if a is not b]
    if not changed:
        return jnp.array(False)

    def on(original: Array) -> Array:  # One piece of compiled code rounds both alike.
        data = jax.tree.map(
            lambda a, b: a if a is b else jnp.where(original, a, b), given, replaced
        )
        return lax.stop_gradient(value(data))

    needed = jnp.stack(changed).any()
    return lax.cond(
        needed,
        lambda: needed & ~jnp.array_equal(*lax.map(on, jnp.array([True, False])), equal_nan=True),
        lambda: needed,
    )


def _unread(trial: Callable[[Array, Array], tuple[Array, PyTree]], present: Array) -> Array:
    """Which of the kinds of padding that are `present` in each array may be replaced.

    Each kind is tried in all arrays at once, and if that fails in one array at a time.
    """
    kinds, arrays = present.shape
    groups = [np.ones(arrays, bool), *np.eye(arrays, dtype=bool)][: 1 + arrays * (arrays > 1)]
    candidates = [np.outer(*pair) for pair in itertools.product(np.eye(kinds, dtype=bool), groups)]
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(trial, present, jnp.int32(0)))
    no = blank[0] != 0  # Under shard_map it has the type of the trials' results.

    def attempt(state: tuple[Array, Array], candidate: Array) -> tuple[tuple[Array, Array], None]:
        accepted, usable = state
        new = candidate & present & ~accepted

        def compare(number: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            found = trial(accepted | new, number)
            return state[0] & ((number % _FILLS == 0) | _agree(found, state[1])), found

        needed = new.any() & ~(candidate[-1].any() & usable)
        # The first candidate is empty: one trial shows whether the data serve as they are.
        opening = ~candidate.any() & present.any()
        first = jnp.where(needed, 0, _TRIALS - opening.astype(np.int32))
        agreed, (value, gradient) = lax.fori_loop(first, np.int32(_TRIALS), compare, (~no, blank))
        taken = needed & agreed & jnp.isfinite(value)
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(gradient)]).all()
        return (accepted | (new & taken), jnp.where(taken | opening, finite, usable)), None

    order = jnp.asarray(np.stack([np.zeros(present.shape, bool), *candidates]))
    return lax.scan(attempt, (present & no, no), order)[0][0]


def _agree(first: tuple[Array, PyTree], second: tuple[Array, PyTree]) -> Array:
    """Whether the values are equal, and the gradients too wherever both are finite."""
    pairs = zip(jax.tree.leaves(first[1]), jax.tree.leaves(second[1]), strict=True)
    same = [((a == b) | ~jnp.isfinite(a - b)).all() for a, b in pairs]
    return jnp.stack([jnp.array_equal(first[0], second[0], equal_nan=True), *same]).all()


def _find(x: Any, weights: Array) -> _Padding | None:
    """The padding of an array whose leading axes are those of the weights."""
    if not isinstance(x, Array) or not jnp.issubdtype(x.dtype, jnp.number) or not x.size:
        return None
    same = [a == b for a, b in zip(x.shape, weights.shape, strict=False)]
    rank = [*same, False].index(False)
    if not rank:
        return None

    def by_row(mask: Array) -> Array:
        return jnp.expand_dims(mask.any(tuple(range(rank, mask.ndim))), tuple(range(rank, x.ndim)))

    x, kept, rows = lax.stop_gradient(x), by_row(weights.astype(bool)), tuple(range(rank))
    limits = (jnp.finfo if is_float(x) else jnp.iinfo)(x.dtype)
    high = jnp.where(kept, x, limits.min).max(rows, keepdims=True)
    low = jnp.where(kept, x, limits.max).min(rows, keepdims=True)
    number = jnp.arange(kept.size).reshape(kept.shape)
    last = number == jnp.where(kept, number, -1).max()
    real = jnp.where(last, x, limits.min).max(rows, keepdims=True)

    entry, top, bottom = (a if is_float(a) else a.astype(float) for a in (x, high, low))
    near = (entry >= bottom - _FAR * (top - bottom)) & (entry <= top + _FAR * (top - bottom))
    finite, unused = jnp.isfinite(entry), ~by_row(contributes(weights)) & kept.any()
    kinds = ~finite & ~kept & kept.any(), finite & ~near & unused, finite & near & unused
    return _Padding(kinds, (low, high, real))
