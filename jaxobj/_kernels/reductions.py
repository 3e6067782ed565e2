"""The maximum and the total of each row, in two forms.

The plain form takes a pass for each. The running form is an online softmax: it takes one pass, and
rescales the total whenever the maximum rises.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._kernels.platform import in_fewest_passes, stored_on_cpu
from jaxobj._kernels.simplex import ClassWeights, Scale, class_index, row_sum

_Running = tuple[Array, Array]


def scale_without(q: ClassWeights, labels: Array) -> Scale:
    """The top, and the total of all weights except the label's."""
    return in_fewest_passes(running_scale_without, plain_scale_without, q, labels)


def both_scales(p: ClassWeights, q: ClassWeights) -> tuple[Scale, Scale, Array]:
    """The scales of two rows, and q's entry at p's top."""
    same = p.values.shape == q.values.shape
    return in_fewest_passes(running_scales, plain_scales, p, q) if same else plain_scales(p, q)


def row_sums(first: Array, second: Array) -> tuple[Array, Array]:
    """The row sums of two arrays that share their work."""
    return in_fewest_passes(joint_sums, lambda a, b: (row_sum(a), row_sum(b)), first, second)


def joint_sums(first: Array, second: Array) -> tuple[Array, Array]:
    """One complex sum. XLA would store what two sums share, even in one `lax.reduce`."""
    total = row_sum(lax.complex(first, second))
    return total.real, total.imag


def plain_scale_without(q: ClassWeights, labels: Array) -> Scale:
    top = q.top()
    return Scale(top, row_sum(weights_without(q, top, labels)))


def weights_without(q: ClassWeights, top: Array, labels: Array) -> Array:
    """The weights, with 0 at the label."""
    return jnp.where(class_index(q.values) == labels, 0, q.weights(top))


def plain_scales(p: ClassWeights, q: ClassWeights) -> tuple[Scale, Scale, Array]:
    own = scale_of(p)
    return own, scale_of(q), entry_at_top(p, own.top, q)


def scale_of(q: ClassWeights) -> Scale:
    """The top, and the total of the weights."""
    top = q.top()
    return Scale(top, row_sum(stored_on_cpu(q.weights(top))))


def log_total(q: ClassWeights, scale: Scale) -> Array:
    """The logarithm of the total, which is accurate even when the top is nearly all of it."""
    others = row_sum(jnp.where(q.values == scale.top, 0, q.weights(scale.top)))
    return jnp.log1p(jnp.where(jnp.abs(scale.total - 1) < 0.5, others, scale.total - 1))


def entry_at_top(p: ClassWeights, top: Array, q: ClassWeights) -> Array:
    """q's entry for p's likeliest class."""
    return jnp.where(p.values == top, q.values, q.impossible).max(-1, keepdims=True)


def running_scale_without(q: ClassWeights, labels: Array) -> Scale:
    entries, start = _entries(q, class_index(q.values) != labels)
    found = lax.reduce(entries, start, lambda a, b: _merge(q, a, b), [q.values.ndim - 1])
    return _as_scale(found)


def running_scales(p: ClassWeights, q: ClassWeights) -> tuple[Scale, Scale, Array]:
    def merge(a: tuple, b: tuple) -> tuple:
        first = (a[0][0] > b[0][0]) | ((a[0][0] == b[0][0]) & (a[2] > b[2]))
        return _merge(p, a[0], b[0]), _merge(q, a[1], b[1]), lax.select(first, a[2], b[2])

    lowest = q.values.dtype.type(q.impossible)
    entries, start = zip(_entries(p, True), _entries(q, True), (q.values, lowest), strict=True)
    own, other, pivot = lax.reduce(entries, start, merge, [p.values.ndim - 1])
    return _as_scale(own), _as_scale(other), pivot[..., None]


def _entries(q: ClassWeights, counted: Array | bool) -> tuple[_Running, tuple]:
    """The operands and the initial values of the running reduction."""
    dtype, least = q.values.dtype, _least(q)
    totals = (counted & (q.values != q.impossible)).astype(dtype)
    # Dividing by 0 marks an invalid entry. With `where`, XLA would store a full array in a loop.
    totals /= ((q.values >= q.impossible) & (q.values < jnp.inf)).astype(dtype)
    return (jnp.maximum(q.values, least), totals), (least, dtype.type(0))


def _merge(q: ClassWeights, a: _Running, b: _Running) -> _Running:
    top = lax.max(a[0], b[0])
    fall = type(q)(lax.min(a[0], b[0])).weights(top)
    return top, lax.select(a[0] > b[0], a[1] + b[1] * fall, b[1] + a[1] * fall)


def _as_scale(found: _Running) -> Scale:
    return Scale(*(jnp.where(found[1] < jnp.inf, x, jnp.nan)[..., None] for x in found))


def _least(q: ClassWeights) -> Any:
    """The smallest usable top. It replaces an impossible entry, whose weights would be NaN."""
    info = jnp.finfo(q.values.dtype)
    return info.tiny if q.impossible == 0 else info.min
