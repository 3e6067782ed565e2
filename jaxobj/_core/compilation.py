"""Compiles a call on the user's behalf, and reuses the executable if the program is the same.

`jax.jit` knows a function by its identity. It would miss a captured value that has changed, and
compile again for each new `lambda`. Here each call traces the user's code as it is now, and the
traced program is the key to the cache.

Under a transformation nothing is cached, since JAX may yet apply derivative rules that the traced
program does not show.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, is_float
from jaxobj._core.checks import is_concrete
from jaxobj._core.programs import evaluate, fingerprint, forwarded_inputs, trace
from jaxobj._core.trees import settings

CAPACITY = 256
"""Executables kept, of which a fit takes 3 to 10. Each holds some of Linux's 65,530 memory maps."""


class Program:
    """`function(*arguments)`, traced now, and ready to run on other values of the same shapes.

    Its inputs are the arrays and floats among the arguments. Every other leaf is fixed.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = _as_inputs(arguments)
        fixed = [x if array is None else None for x, array in zip(leaves, arrays, strict=True)]

        def flat(*inputs: Any) -> Any:
            rest = iter(inputs)
            return function(*structure.unflatten(next(rest) if x is None else x for x in fixed))

        inputs = [x for x in arrays if x is not None]
        self.jaxpr, self.captured, outputs = trace(flat, inputs)
        self.is_plain = is_concrete((self.captured, inputs)) and not under_jit()
        """Whether the call is outside every JAX transformation."""
        self._structure = jax.tree.structure(outputs)
        config: Any = jax.config
        is_debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
        self._is_cached = self.is_plain and not is_debugging
        self._executables: dict[Hashable, Callable[..., Any]] = {}
        self._forwarded = forwarded_inputs(self.jaxpr)

    def __call__(self, inputs: Sequence[Any], optimized: bool = True) -> Any:
        """Runs the program on `inputs_of(arguments)`.

        Code that is not `optimized` compiles in half the time, and runs up to five times slower.
        """
        given, computed = [*self.captured, *inputs], iter(())
        if None in self._forwarded:
            places = tuple(x.sharding if self._is_cached and _is_placed(x) else None for x in given)
            if places not in self._executables:
                self._executables[places] = self._compile(given, places, optimized)
            computed = iter(self._executables[places](*given))
        results = (next(computed) if i is None else given[i] for i in self._forwarded)
        return self._structure.unflatten(results)

    def _compile(self, given: list[Any], places: Hashable, optimized: bool) -> Callable[..., Any]:
        split = len(self.captured)

        def program(*given: Any) -> list[Any]:
            """It leaves out the outputs that are its own inputs, which XLA would copy."""
            results = evaluate(jaxpr, given[:split], *given[split:])
            return [x for x, i in zip(results, forwarded, strict=True) if i is None]

        jaxpr, forwarded = self.jaxpr, self._forwarded
        if not self._is_cached:
            return jax.jit(program)
        options: Any = None if optimized else {"xla_backend_optimization_level": 0}
        slot = _slot(fingerprint(jaxpr), places, optimized, _configuration.eval_shape())
        slot[:] = slot or [jax.jit(program).lower(*given).compile(options)]
        return slot[0]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but each call is traced. Keywords are static."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        program = Program(functools.partial(function, **options), *arguments)
        # JAX may read a NumPy array in place, after we return, so it gets a copy.
        results = program([x.copy() if type(x) is np.ndarray else x for x in inputs_of(arguments)])
        return jax.tree.map(lambda x: x if isinstance(x, Array) else jax.device_put(x), results)

    return call


def inputs_of(arguments: Any) -> list[Any]:
    """The leaves that enter a program as its inputs."""
    return [x for x in _as_inputs(arguments) if x is not None]


def under_jit() -> bool:
    """Whether a program is being traced, so that even an operation on constants is deferred."""
    return not is_concrete(jax.device_put(np.int32(0)))


@functools.lru_cache(CAPACITY)
def _slot(*key: Hashable) -> list[Callable[..., Any]]:
    """Holds one executable. A jaxpr would keep JAX's conversion of a NumPy array alive."""
    return []


@jax.tree_util.register_static
class _Token:
    """Equal only to itself."""


@jax.jit
def _configuration() -> _Token:
    """A key for JAX's settings: it is traced again for each that bears on compiling."""
    return _Token()


def _is_placed(x: Any) -> bool:
    return getattr(x, "committed", False)


def _as_inputs(arguments: Any) -> list[Any]:
    """Each leaf as an input of compiled code, or `None` if it is static."""
    pairs = zip(jax.tree.leaves(arguments), settings(arguments), strict=True)
    return [None if is_setting else _as_input(leaf) for leaf, is_setting in pairs]


def _as_input(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.view()  # JAX would reuse its conversion of the same object.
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
