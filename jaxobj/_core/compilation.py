"""Compiles a call on the user's behalf, and keeps the result under its program.

`jax.jit` knows a function by its identity. It would miss a captured value that has changed, and
compile again for each new `lambda`. Here every call traces the user's code as it is now.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from jaxobj._core.arrays import as_array, is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.programs import digest, fingerprint
from jaxobj._core.trees import settings

CAPACITY = 32
"""Programs kept. Each holds about 10 MiB, and 200 of the 65,530 memory maps that Linux allows."""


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
) -> Any:
    """A call of a `compiled` function, for a caller that has the witness's trace already."""
    bound = functools.partial(function, **options)
    if under_jit():
        flat, inputs = _on_arrays(bound, arguments)
        return jax.jit(flat)(*inputs)
    if witness is None:
        whole = trace(bound, *arguments)
        return _execute(_program(whole), whole.outputs, whole.captured, whole.inputs)

    digests = tuple(map(digest, witness.captured))
    key = (
        function,
        tuple(options.items()),
        (jnp.result_type(float), is_concrete(witness.inputs)),
        (fingerprint(witness.jaxpr), digests, jax.tree.structure(witness.outputs)),
    )

    def prepare() -> tuple[Any, ...]:
        whole = trace(bound, *arguments)
        # An array that the witness captures too is fetched from there, and not kept alive here.
        places = dict(zip(digests, range(len(digests)), strict=True))
        sources = [places.get(digest(x), x) for x in whole.captured]
        sources = [x.copy() if isinstance(x, np.ndarray) else x for x in sources]
        return _program(whole), whole.outputs, sources

    if not is_concrete(witness.captured):
        return run(function, arguments, options, None)
    program, outputs, sources = _CACHE.get(key, prepare)
    captured = [witness.captured[x] if type(x) is int else x for x in sources]
    return _execute(program, outputs, captured, witness.inputs)


def trace(function: Callable[..., Any], *arguments: Any) -> Trace:
    """Traces a call afresh, whatever JAX remembers of the function."""
    flat, inputs = _on_arrays(function, arguments)
    closed, outputs = jax.make_jaxpr(flat, return_shape=True)(*inputs)
    return Trace(closed.jaxpr, list(closed.consts), inputs, outputs)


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


def _program(whole: Trace) -> Callable[..., Any]:
    key, jaxpr = fingerprint(whole.jaxpr), whole.jaxpr
    if not is_concrete((whole.captured, whole.inputs)):
        # A transformation may call on custom rules, which hold their own copy of these.
        key = key, tuple(digest(x) for x in whole.captured if is_concrete(x))
    evaluate = jax.core.eval_jaxpr  # pyright: ignore[reportAttributeAccessIssue]
    return _CACHE.get(key, lambda: jax.jit(lambda consts, inputs: evaluate(jaxpr, consts, *inputs)))


def _execute(
    program: Callable[..., Any], outputs: Any, captured: list[Any], inputs: list[Any]
) -> Any:
    results = program(captured, inputs)
    if is_concrete(results) and not all(isinstance(x, Array) for x in captured):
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
    if isinstance(leaf, Array | np.ndarray | np.generic | float):
        return leaf
    if hasattr(leaf, "tocsr"):
        raise TypeError(
            "A SciPy sparse matrix cannot enter compiled code. Pass x.toarray(), or "
            "jax.experimental.sparse.BCOO.from_scipy_sparse(x)."
        )
    if is_float(leaf):  # such as a pandas column among the parameters
        return as_array(leaf, "params")
    return None
