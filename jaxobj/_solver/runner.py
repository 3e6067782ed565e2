"""Runs functions of an objective: compiled in a plain call, and inlined while tracing."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.compilation import Program, inputs_of, under_jit
from jaxobj._kernels.platform import is_on_cpu
from jaxobj._solver.backend import Array
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product

Answer = TypeVar("Answer")


class Runner:
    """Each function of the `FlatObjective` is traced once, however often it runs.

    In a plain call its arguments and results are NumPy arrays of `host_dtype`, whatever its own.
    """

    def __init__(self, flat: FlatObjective) -> None:
        self._set(flat)
        self.size, self.dtype = flat.layout.size, flat.layout.dtype
        self.on_host, self.host_dtype, self.optimized = not under_jit(), np.dtype(float), True
        # A CPU's products are exact anyway, and asking for that makes some four times as slow.
        self._is_on_cpu = self.on_host and is_on_cpu(self._inputs)
        self._programs: dict[Hashable, Program] = {}
        self._answers: dict[Hashable, Any] = {}

    def with_flat(self, flat: FlatObjective) -> Self:
        """A runner for other values or tracers. An objective of one structure has one program."""
        other = copy.copy(self)
        other._set(flat)
        if self.on_host and under_jit():
            other.on_host, other._programs = False, {}
        return other

    def _set(self, flat: FlatObjective) -> None:
        self.flat, self._inputs = flat, inputs_of(flat)
        self._kind = jax.tree.structure((flat.source, flat.hyper))

    def program(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
        """`function(flat, *arguments, **options)`, traced the first time that it is asked for."""
        leaves, structure = jax.tree.flatten(arguments)
        key = self._kind, function, structure, *options.items(), *map(np.shape, leaves)
        if key not in self._programs:
            with contextlib.nullcontext() if self._is_on_cpu else exact_products():
                bound = functools.partial(function, **options)
                sent = self.send(arguments)
                self._programs[key] = Program(bound, self.flat, *sent)
        return self._programs[key]

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The results of that program, as JAX's arrays."""
        program = self.program(function, *arguments, **options)
        return program([*self._inputs, *self.send(jax.tree.leaves(arguments))], self.optimized)

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The results of that program, as the methods use them."""
        return self.receive(self.run(function, *arguments, **options))

    def call_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `call`, for a program that runs too seldom to be worth optimising."""
        other = copy.copy(self)
        other.optimized = False
        return other.call(function, *arguments)

    def ask(self, question: Callable[[FlatObjective, Array], Answer]) -> Answer:
        """The answer to a question about types and shapes. Nothing is computed."""

        def note(flat: FlatObjective) -> None:
            self._answers[self._kind, question] = question(flat, jnp.zeros(self.size, self.dtype))

        if (self._kind, question) not in self._answers:
            Program(note, self.flat)
        return self._answers[self._kind, question]

    def linear_map(self, function: Callable[..., Product], x: Array, **options: Any) -> Product:
        """The linear function `function(flat, x)`, which must be a pytree of what it stores.

        The model's forward pass runs once, and serves every product.
        """
        stored, structure = jax.tree.flatten(self.run(function, x, **options))
        return lambda v: self.call(_apply, stored, v, structure=structure)

    def rounded(self, x: Array) -> Array:
        """`x` as the objective's dtype rounds it."""
        return self.receive(self.send(x))

    def send(self, tree: Any) -> Any:
        """Arguments of the methods, as a program takes them."""
        return _cast_floats(tree, self.dtype) if self.on_host else tree

    def receive(self, tree: Any) -> Any:
        """Results of a program, as the methods use them."""
        if not self.on_host:
            return tree
        return _cast_floats(jax.tree.map(np.asarray, tree), self.host_dtype)


def exact_products() -> Any:
    """On an accelerator, the default float32 matrix product keeps only three digits."""
    return jax.default_matmul_precision("highest")


def _cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(x: Any) -> Any:
        on_host = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fV"
        return x.astype(dtype, copy=False) if on_host else x

    return jax.tree.map(cast, tree)


def _apply(_: FlatObjective, stored: list[Any], v: Array, *, structure: Any) -> Array:
    return structure.unflatten(stored)(v)
