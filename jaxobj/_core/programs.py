"""Traced programs: making and running one, whether two are equal, and what flows where in one.

This is the only file that uses JAX's internals, so check it first when a JAX release breaks
something.
"""

import gc
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    Literal,
    Primitive,
)
from jax.interpreters import ad, batching, mlir

from jaxobj._core.checks import is_concrete

# These parameters hold Python functions that are made anew by each trace. The equation's own
# jaxpr says what it computes, and a derivative that has been taken is in the program already.
_RULES = frozenset(
    {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule", "computation", "policy"}
)
_FINGERPRINTS: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()

evaluate = jax.core.eval_jaxpr  # pyright: ignore[reportAttributeAccessIssue]
"""`evaluate(jaxpr, captured, *inputs)` runs a program, and returns the list of its outputs."""

transformation_level = (
    getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state  # pyright: ignore[reportAttributeAccessIssue]
)
"""Its results are equal only within one `jit`, `vmap` or `grad`. JAX 0.10 moved it."""

_ZERO = Primitive("zero_with_derivative_one")
_ZERO.def_impl(jax.numpy.zeros_like)
_ZERO.def_abstract_eval(lambda x: x)
ad.defjvp(_ZERO, lambda tangent, x: tangent)
batching.defvectorized(_ZERO)
mlir.register_lowering(_ZERO, mlir.lower_fun(jax.numpy.zeros_like, multiple_results=False))
zero_with_derivative_one = _ZERO.bind
"""As `x − stop_gradient(x)`, but it costs nothing and is 0 for an infinite `x` too."""


def trace(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Jaxpr, list[Any], Any]:
    """The program of a new function, the arrays that it captures, and the shapes of its outputs.

    JAX remembers its conversion of a NumPy array for as long as anything holds that conversion,
    even after the array or the precision has changed. So the results hold copies.
    """
    closed, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*inputs)
    conversions = [weakref.ref(x) for x in closed.consts if isinstance(x, np.ndarray)]
    captured = [x if isinstance(x, jax.Array) else np.array(x) for x in closed.consts]
    jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(captured)).jaxpr
    del closed
    for generation in (1, 2):  # The conversions are often part of a cycle of closures.
        if any(conversion() is not None for conversion in conversions):
            gc.collect(generation)
    return jaxpr, captured, outputs


def forwarded_inputs(jaxpr: Jaxpr) -> list[int | None]:
    """For each output, its place among the captured arrays and inputs if it is one of them."""
    places: dict[Any, int] = {x: i for i, x in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    return [None if isinstance(x, Literal) else places.get(x) for x in jaxpr.outvars]


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for two programs only if they compute the same from their constants and inputs."""
    if jaxpr not in _FINGERPRINTS:
        numbers: dict[Any, int] = {}

        def define(variables: Sequence[Any]) -> Hashable:
            for variable in variables:
                numbers.setdefault(variable, len(numbers))
            return tuple(variable.aval for variable in variables)

        def read(atoms: Sequence[Any]) -> Hashable:
            return tuple(
                (x.aval, _digest(x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms
            )

        parts = [define(jaxpr.constvars), define(jaxpr.invars)]
        for step in jaxpr.eqns:
            settings = tuple((k, _setting(v)) for k, v in step.params.items() if k not in _RULES)
            parts.append((step.primitive, settings, read(step.invars), define(step.outvars)))
        _FINGERPRINTS[jaxpr] = (*parts, read(jaxpr.outvars))
    return _FINGERPRINTS[jaxpr]


def _digest(value: Any) -> Hashable:
    """Equal for two arrays only if they hold the same now. A tracer's equals no other."""
    if not is_concrete(value) or not getattr(value, "is_fully_addressable", True):
        return object()
    if jax.numpy.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, array.dtype, hashlib.sha256(content.data).digest()


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Every equation, at any depth."""
    for step in jaxpr.eqns:
        yield step
        for inner in _inner_programs(step):
            yield from equations(inner)


def flow(jaxpr: Jaxpr, marked: Sequence[bool]) -> tuple[list[bool], set[np.dtype]]:
    """Which outputs the marked inputs reach as numbers, and the dtypes that they pass through.

    A comparison, an index and a random key take no number onwards.
    """
    reached: set[Any] = {x for x, mark in zip(jaxpr.invars, marked, strict=True) if mark}
    dtypes = {x.aval.dtype for x in reached}

    def marks(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(x, Literal) and x in reached for x in atoms]

    steps: list[Any] = list(jaxpr.eqns)
    for step in steps:
        inputs = marks(_operands(step))
        if not any(inputs):
            continue
        outputs = [True] * len(step.outvars)
        if programs := _inner_programs(step):
            outputs = [False] * len(step.outvars)
            for inner in programs:
                aligned = len(inner.invars) == len(inputs) and step.primitive.name != "scan"
                found, more = flow(inner, inputs if aligned else _floats(inner.invars))
                if len(found) != len(outputs) or not aligned:
                    found = _floats(step.outvars)
                outputs = [a or b for a, b in zip(outputs, found, strict=True)]
                dtypes |= more
        for x, mark in zip(step.outvars, outputs, strict=True):
            if mark and _is_a(x, np.number):
                reached.add(x)
                dtypes.add(x.aval.dtype)
    return marks(jaxpr.outvars), dtypes


def inputs_read(program: Jaxpr, wanted: list[bool]) -> list[bool]:
    """Which inputs of a traced program its wanted outputs depend on."""

    def variables(atoms: Any, flags: Iterable[bool]) -> set[Any]:
        return {x for x in itertools.compress(atoms, flags) if not isinstance(x, Literal)}

    needed = variables(program.outvars, wanted)
    for step in reversed(program.eqns):
        outputs = [x in needed for x in step.outvars]
        # A jitted function may be handed the whole tree, and read a part of it.
        called = step.params["jaxpr"].jaxpr if "donated_invars" in step.params else None
        read = inputs_read(called, outputs) if called else itertools.repeat(any(outputs))
        needed |= variables(step.invars, read)
    return [x in needed for x in program.invars]


def coarsest_eps(jaxpr: Jaxpr, marked: Sequence[bool]) -> float:
    """The rounding of the narrowest float that the marked inputs reach, but float32's at most."""
    floats = (x for x in flow(jaxpr, marked)[1] if jax.numpy.issubdtype(x, np.inexact))
    return min(max(float(jax.numpy.finfo(x).eps) for x in floats), float(np.finfo(np.float32).eps))


def largest_array(jaxpr: Jaxpr) -> float:
    """The size of the largest array, as a measure of the work. A loop's is not known."""
    steps = list(equations(jaxpr))
    if any(step.primitive.name in ("scan", "while") for step in steps):
        return np.inf
    atoms = (x for step in steps for x in (*step.invars, *step.outvars))
    return max((getattr(x.aval, "size", 1) for x in atoms), default=1)


def coarsest_eps_of_rows(jaxpr: Jaxpr, rows: int) -> float:
    """The rounding of the narrowest float array that has an axis of this length."""
    arrays = (x for step in equations(jaxpr) for x in step.outvars if _is_a(x, np.floating))
    dtypes = {x.aval.dtype for x in arrays if rows in x.aval.shape} or {np.float32}
    return max(float(jax.numpy.finfo(dtype).eps) for dtype in dtypes)


def draws_by_position(jaxpr: Jaxpr, rows: int) -> bool:
    """Whether the program makes an entry for each of these rows out of one random key alone."""
    return any(
        [_is_a(x, jax.dtypes.prng_key) and not x.aval.shape for x in step.invars] == [True]
        and any(x.aval.shape[:1] == (rows,) for x in step.outvars)
        for step in equations(jaxpr)
    )


def silenced(jaxpr: Jaxpr) -> Jaxpr:
    """The program without the steps that have no result, such as `jax.debug.print`."""
    return jaxpr.replace(eqns=[step for step in jaxpr.eqns if step.outvars])


def _operands(step: Any) -> Sequence[Any]:
    """The inputs of an equation, less those that only choose among the others."""
    name, inputs = step.primitive.name, step.invars
    if name in ("gather", "dynamic_slice"):
        return inputs[:1]
    if name == "dynamic_update_slice":
        return inputs[:2]
    if name.startswith("scatter"):
        return inputs[::2]
    if name in ("scan", "while"):  # What a loop does with an integer is taken to be counting.
        return [x for x in inputs if _is_a(x, np.floating)]
    return inputs[1:] if name in ("cond", "select_n") else inputs


def _is_a(atom: Any, kind: type) -> bool:
    return hasattr(atom.aval, "dtype") and jax.numpy.issubdtype(atom.aval.dtype, kind)


def _floats(atoms: Sequence[Any]) -> list[bool]:
    return [_is_a(x, np.floating) for x in atoms]


def _inner_programs(step: Any) -> list[Jaxpr]:
    values = (x for v in step.params.values() for x in (v if isinstance(v, tuple) else (v,)))
    programs = (x.jaxpr if isinstance(x, ClosedJaxpr) else x for x in values)
    return [x for x in programs if isinstance(x, Jaxpr)]


def _setting(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr), tuple(map(_digest, value.consts))
    if isinstance(value, Jaxpr):
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    return value if isinstance(value, Hashable) else object()
