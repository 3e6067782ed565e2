"""Compiles a call on the user's behalf, and keeps the result under its program.

`jax.jit` knows a function by its identity. It would miss a captured value that has changed, and
compile again for each new `lambda`. Here every call traces the user's code as it is now.

JAX remembers its conversion of a NumPy array for as long as any trace holds that conversion,
even after the array or the precision has changed. So nothing kept here may hold one.
"""

import functools
import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxobj._core.arrays import as_array, is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.programs import digest, fingerprint
from jaxobj._core.trees import settings

CAPACITY = 64
"""Entries kept, of which a program takes one or two. A solver's holds about 10 MiB, and 200 of the
65,530 memory maps that Linux allows."""


class Trace(NamedTuple):
    """A call as a program. It runs on the arrays that the code captured, then on its inputs."""

    jaxpr: Jaxpr
    captured: list[Any]
    inputs: list[Any]
    outputs: Any  # a tree of shapes and dtypes


def compiled(
    function: Callable[..., Any], witness: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Like `jax.jit`, where the arrays and floats among the positional arguments are traced.

    Args:
        function: Traced by each call, unless there is a witness. Keywords must be hashable.
        witness: A short function of the same arguments, which runs all the user's code that
            `function` does and takes its gradient, so that custom rules show. While its program,
            its captured values and the keywords stay the same, `function` is not traced again.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **options: Hashable) -> Any:
        seen = None
        if witness is not None and not under_jit():
            seen = trace(functools.partial(witness, **options), *arguments)
        return run(function, arguments, options, seen)

    return call


def run(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    witness: Trace | None,
    optimized: bool = True,
) -> Any:
    """A call of a `compiled` function, for a caller that has the witness's trace already.

    Code that is not `optimized` compiles in about half the time, and runs five times slower.
    """
    bound = functools.partial(function, **options)
    flat, inputs = _on_arrays(bound, arguments)
    if under_jit():
        return jax.jit(flat)(*inputs)
    if witness is None or not is_concrete(witness.captured):
        whole = trace(bound, *arguments)
        return _execute(_program(whole, optimized), whole.outputs, whole.captured, inputs)

    digests = tuple(map(digest, witness.captured))
    key = (
        (function, *options.items()),
        _layout([*witness.captured, *inputs]),
        (fingerprint(witness.jaxpr), digests, jax.tree.structure(witness.outputs)),
    )

    def prepare() -> tuple[Any, ...]:
        whole = trace(bound, *arguments)
        # An array that the witness captures too is fetched from there, and not kept alive here.
        places = dict(zip(digests, range(len(digests)), strict=True))
        sources = [places.get(digest(x), x) for x in whole.captured]
        return _program(whole, optimized), whole.outputs, sources

    program, outputs, sources = _CACHE.get(key, prepare)
    captured = [witness.captured[x] if type(x) is int else x for x in sources]
    return _execute(program, outputs, captured, inputs)


def trace(function: Callable[..., Any], *arguments: Any) -> Trace:
    """Traces a call afresh, whatever JAX remembers of the function."""
    flat, inputs = _on_arrays(function, arguments)
    closed, outputs = jax.make_jaxpr(flat, return_shape=True)(*inputs)
    conversions = [weakref.ref(x) for x in closed.consts if isinstance(x, np.ndarray)]
    captured = [x if isinstance(x, Array) else np.array(x) for x in closed.consts]
    jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(captured)).jaxpr
    del flat, closed
    for generation in (1, 2):  # They are often part of a cycle of closures.
        if any(conversion() is not None for conversion in conversions):
            gc.collect(generation)
    return Trace(jaxpr, captured, inputs, outputs)


def traced_leaves(tree: Any) -> list[Any]:
    """The leaves that enter a program as its inputs."""
    return _on_arrays(lambda _: None, (tree,))[1]


def under_jit() -> bool:
    """Whether a program is being traced, so that even an operation on constants is deferred."""
    return not is_concrete(jax.lax.iota(np.int32, 1))


class _Cache:
    """Forgets whatever has gone unused longest."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, Any] = OrderedDict()
        self.lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self.lock:
            entry = self.entries.pop(key, None)
        entry = make() if entry is None else entry
        with self.lock:
            self.entries[key] = entry
            while len(self.entries) > CAPACITY:
                self.entries.popitem(last=False)
        return entry


_CACHE = _Cache()


def _program(whole: Trace, optimized: bool) -> Callable[..., Any]:
    jaxpr, arguments = whole.jaxpr, (whole.captured, whole.inputs)
    key = fingerprint(jaxpr), optimized, _layout([*whole.captured, *whole.inputs])

    def program(captured: list[Any], inputs: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, captured, *inputs)  # pyright: ignore[reportAttributeAccessIssue]

    if is_concrete(arguments):
        options: Any = None if optimized else {"xla_backend_optimization_level": 0}
        return _CACHE.get(key, lambda: jax.jit(program).lower(*arguments).compile(options))
    # A transformation may call on custom rules, which hold their own copy of what they captured.
    digests = tuple(digest(x) for x in whole.captured if is_concrete(x))
    return _CACHE.get((key, digests), lambda: jax.jit(program))


def _layout(arrays: list[Any]) -> Hashable:
    """What an executable depends on, besides its program."""
    concrete = is_concrete(arrays)
    places = [x.sharding if concrete and getattr(x, "committed", False) else None for x in arrays]
    home = jax.config.values["jax_default_device"], jax.sharding.get_abstract_mesh()
    return concrete, jnp.result_type(float), *home, *places, *map(jax.typeof, arrays)


def _execute(
    program: Callable[..., Any], outputs: Any, captured: list[Any], inputs: list[Any]
) -> Any:
    results = program(captured, inputs)
    if is_concrete(results) and any(isinstance(x, np.ndarray) for x in inputs):
        jax.block_until_ready(results)  # JAX may read a NumPy array in place, after we return.
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _on_arrays(
    function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Callable[..., Any], list[Any]]:
    """The call as a new function of its traced leaves alone, and those leaves."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [
        None if kept else _traced(x) for x, kept in zip(leaves, settings(arguments), strict=True)
    ]
    static = [x if array is None else None for x, array in zip(leaves, arrays, strict=True)]

    def flat(*inputs: Any) -> Any:
        remaining = iter(inputs)
        return function(*structure.unflatten(next(remaining) if x is None else x for x in static))

    return flat, [x for x in arrays if x is not None]


def _traced(leaf: Any) -> Any:
    """The leaf as an argument of compiled code, or `None` if it is static."""
    if isinstance(leaf, np.ndarray):
        return leaf.view()
    if isinstance(leaf, Array | np.generic | float):
        return leaf
    if hasattr(leaf, "tocsr"):
        raise TypeError(
            "A SciPy sparse matrix cannot enter compiled code. Pass x.toarray(), or "
            "jax.experimental.sparse.BCOO.from_scipy_sparse(x)."
        )
    if is_float(leaf):  # such as a pandas column among the parameters
        return as_array(leaf, "params")
    return None
