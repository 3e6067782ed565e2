"""Every choice that depends on where a program runs.

Each choice follows the platform that the program is lowered for, and the mesh that its arrays are
on. None reads the default backend, which may not be where the program runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxobj._core.types import Shape
from jaxobj._kernels.lanes import in_aligned_rows, vectorizes_poorly
from jaxobj._kernels.tiles import over_tiles

Result = TypeVar("Result")

_TILE_ENTRIES = 2**19  # A few temporaries of this size stay in a CPU's cache.
_LARGE = 2**22  # Below this many entries, a loop's copies cost more than its temporaries save.


def is_sharded(*trees: Any) -> bool:
    """Whether the compiler may split one of these arrays over several devices."""
    return _devices(trees) > 1


def has_float64() -> bool:
    """Whether the device that runs a plain call computes in float64."""
    return _plain_platforms() <= {"cpu", "gpu"}


def is_on_cpu(*trees: Any) -> bool:
    """Whether a plain call on these arrays runs on a CPU."""
    return _plain_platforms(*trees) == {"cpu"}


def _plain_platforms(*trees: Any) -> set[str]:
    arrays = jax.device_put(0), *(x for x in jax.tree.leaves(trees) if isinstance(x, Array))
    return {device.platform for x in arrays for device in x.devices()}


def is_static(shape: Shape) -> bool:
    """Whether every size is known. Under `jax.export`, a size may be symbolic."""
    return not any(map(jax.export.is_symbolic_dim, shape))


def map_rows(function: Callable[..., Result], shape: Shape, *arguments: Any) -> Result:
    """Applies a function of rows of this shape to trees of arrays, which broadcast to it.

    XLA's CPU backend stores every intermediate that two reductions share, so there the rows go
    through in tiles that fit the cache. On a GPU or a sharded array a loop would be slower,
    so the function gets all rows at once.
    """
    # Two sets of rows make about twice the temporaries.
    if not _is_large((sum(map(callable, arguments)), *shape)) or is_sharded(arguments):
        return function(*arguments)
    rows = _TILE_ENTRIES // shape[-1]
    return lax.platform_dependent(
        *arguments, cpu=lambda *x: over_tiles(function, shape[:-1], rows, *x), default=function
    )


def map_batch(function: Callable[..., Result], rank: int, *arguments: Any) -> Result:
    """Applies a function that has a value for each element of the arrays' first `rank` axes.

    A CPU's threads split the first axis, but one of size 3 or 5 stays on a single thread. So on a
    CPU the batch axes are flattened, if that needs no copy.
    """
    shapes = [x.shape for x in jax.tree.leaves(arguments)]
    if not any(map(_is_large, shapes)) or not all(map(is_static, shapes)) or is_sharded(arguments):
        return function(*arguments)
    batch = jnp.broadcast_shapes(*(shape[:rank] for shape in shapes))
    first = next((size for size in batch[:-1] if size > 1), 0)
    if first % 2 == 0 or any(shape[:rank] not in (batch, (1,) * rank) for shape in shapes):
        return function(*arguments)

    def join(x: Array) -> Array:  # The barrier keeps the gradient's pass in this shape too.
        return lax.optimization_barrier(x.reshape(-1, *x.shape[rank:]))

    def joined(*arguments: Any) -> Result:
        return jax.tree.map(lambda x: x.reshape(batch), function(*jax.tree.map(join, arguments)))

    return lax.platform_dependent(*arguments, cpu=joined, default=function)


def map_entries(function: Callable[..., Result], *arguments: Any) -> Result:
    """Applies a long elementwise formula to trees of arrays, in a layout that a CPU vectorises."""
    shape: Any = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(arguments)))
    if not (is_static(shape) and vectorizes_poorly(shape)) or is_sharded(arguments):
        return function(*arguments)
    return lax.platform_dependent(
        *arguments, cpu=functools.partial(in_aligned_rows, function, shape), default=function
    )


def in_fewest_passes(
    one_pass: Callable[..., Result], plain: Callable[..., Result], *arguments: Any
) -> Result:
    """Runs a reduction as `one_pass` on a GPU, and as the `plain` sums and maxima elsewhere.

    A `lax.reduce` with a custom reducer is only fast on a GPU, and only for unsharded arrays.
    """
    if not _is_large(jax.tree.leaves(arguments)[0].shape) or is_sharded(arguments):
        return plain(*arguments)
    return lax.platform_dependent(*arguments, cuda=one_pass, rocm=one_pass, default=plain)


def for_next_pass(statistics: Result) -> Result:
    """The same numbers, behind a barrier on an accelerator, so that the next pass recomputes.

    To share work between two passes, an accelerator would store an array as large as the rows.
    A CPU stores only a tile, which is cheaper than recomputing it.
    """
    statistics = lax.stop_gradient(statistics)
    return lax.platform_dependent(statistics, cpu=lambda x: x, default=lax.optimization_barrier)


def stored_on_cpu(x: Array) -> Array:
    """`x`, which a CPU computes in one loop and stores.

    Otherwise XLA may repeat the formula in each pass that reads `x`. Or it may move the last steps
    into a library's sum, and store each operand of those steps.
    """
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def pick(values: Array, index: Array) -> Array:
    """The entries of each row at `index`, which is in range."""
    if not is_sharded(values, index):
        return jnp.take_along_axis(values, index, axis=-1, mode="promise_in_bounds")
    # A comparison, unlike a gather, leaves a sharded class axis where it is.
    hits = _hits(index, values.shape[-1])
    return jnp.where(hits, values[..., None, :], 0).sum(-1, dtype=values.dtype)


def spread_out(entries: Array, index: Array, width: int, fill: float) -> Array:
    """Scatters the entries to `index` in rows of `fill`. An index of −1 is skipped."""
    if is_sharded(entries, index):
        return jnp.where(_hits(index, width), entries[..., None], fill).max(-2)
    rows = jnp.full_like(entries, fill, shape=(*index.shape[:-1], width))
    batch = (lax.broadcasted_iota(index.dtype, index.shape, axis) for axis in range(index.ndim - 1))
    return rows.at[(*batch, jnp.where(index < 0, width, index))].set(entries, mode="drop")


def product_layout(left: Array, right: Array) -> NamedSharding | None:
    """The sharding of left @ right, which an explicit mesh needs if the summed axis is sharded."""
    first, second = jax.typeof(left).sharding, jax.typeof(right).sharding
    if not (first.spec[-1] and second.spec[0]):
        return None
    return NamedSharding(first.mesh, PartitionSpec(*tuple(first.spec)[:-1], second.spec[1]))


class Groups:
    """The tokens, cut into `count` groups that each stay on one device."""

    def __init__(self, batch: Shape, tokens: list[Array], shared: list[Array]) -> None:
        self._batch, self._arrays = batch, tokens + shared
        layouts = [jax.typeof(x).sharding for x in tokens + shared]
        self._mesh = next((x.mesh for x in layouts if any(x.spec)), None)
        specs = (tuple(x.spec)[: len(batch)] for x in layouts[: len(tokens)])
        self._spec = next(filter(any, specs), (None,) * len(batch))
        self._axes = tuple(jax.tree.leaves(self._spec))
        if self._mesh is not None:
            self.count = math.prod(self._mesh.shape[axis] for axis in self._axes)
        else:  # An automatic mesh does not show which of its axes split the tokens. Any may.
            self.count = (
                math.gcd(math.prod(batch), _devices(self._arrays)) if is_static(batch) else 1
            )
        self.length = math.prod(batch) // self.count

    def split(self, x: Array) -> Array:
        """The tokens' array, with one axis for the groups and one for their tokens."""
        rank, x = len(self._batch), self._varying(x)
        layout = self._layout(x, rank, self._axes or None, None)
        return jnp.reshape(x, (self.count, self.length, *x.shape[rank:]), out_sharding=layout)

    def join(self, x: Array) -> Array:
        """The inverse of `split`."""
        return jnp.reshape(
            x, self._batch + x.shape[2:], out_sharding=self._layout(x, 2, *self._spec)
        )

    def share(self, x: Array) -> Array:
        """A copy for each group, so that its gradient crosses devices once, after the last tile."""
        x = self._varying(x)
        if self._mesh is not None:
            x = jax.sharding.reshard(x, self._layout(x, 0))
        layout = self._layout(x, 0, self._axes or None)
        return jnp.broadcast_to(x, (self.count, *x.shape), out_sharding=layout)

    def on_mesh(self, x: Array) -> Array:
        """An array from outside the explicit mesh, such as a Python number, copied onto it."""
        if self._mesh is None or not jax.typeof(x).sharding.mesh.empty:
            return x
        return jax.sharding.reshard(x, self._layout(x, 0))

    def _layout(self, x: Array, skipped: int, *leading: Any) -> NamedSharding | None:
        """The sharding to name on an explicit mesh. Only the groups may use the groups' axes."""
        if self._mesh is None:
            return None
        rest = (jax.tree.leaves(axes) for axes in tuple(jax.typeof(x).sharding.spec)[skipped:])
        kept = (tuple(axis for axis in axes if axis not in self._axes) or None for axes in rest)
        return NamedSharding(self._mesh, PartitionSpec(*leading, *kept))

    def _varying(self, x: Array) -> Array:
        """Under `shard_map`, marks `x` as varying over the mesh before a loop, not inside it."""
        if not manual_axes():
            return x
        yes = functools.reduce(jnp.logical_and, [jnp.ones_like(y, bool, ()) for y in self._arrays])
        return lax.select(yes, x, x)


def manual_axes() -> tuple[str, ...]:
    """The mesh axes that an enclosing `shard_map` maps over."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def most_on_any_device(count: Array) -> Array:
    """The largest count under `shard_map`, so that all devices run a loop's collectives."""
    return lax.pmax(count, manual_axes()) if manual_axes() else count


def _hits(index: Array, width: int) -> Array:
    return index[..., None] == jnp.arange(width, dtype=index.dtype).reshape(*(1,) * index.ndim, -1)


def _is_large(shape: Shape) -> bool:
    return is_static(shape) and math.prod(shape) >= _LARGE


def _devices(tree: Any) -> int:
    """The size of the arrays' mesh, without the axes that `shard_map` maps over."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, Array)]
    return max(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in (
            *(jax.typeof(x).sharding.mesh for x in arrays),
            jax.sharding.get_abstract_mesh(),
        )
    )
