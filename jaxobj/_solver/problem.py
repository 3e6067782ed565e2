"""What the methods work on: an objective's compiled functions, its L1 terms and its bounds."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.compilation import Program, inputs_of, under_jit
from jaxobj._core.integers import refuse_integer_starts
from jaxobj._core.listening import listening
from jaxobj._core.programs import coarsest_eps, largest_array
from jaxobj._core.trees import trainable
from jaxobj._solver.backend import Array, stop_gradient, xp
from jaxobj._solver.bounds import Bounds
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product
from jaxobj._solver.region import Region
from jaxobj.objectives.objective import prepared, reads_padding

Answer = TypeVar("Answer")

_SMALL_WORK = 2e6  # Below this many parameters·entries, compiling outlasts even unoptimised code.
_FEW_PARAMETERS = 64  # So many products on the host take less time than tracing a matrix.


class Point(NamedTuple):
    """A position, with the value and gradient there of the objective's smooth part."""

    x: Array
    value: Array
    gradient: Array

    @property
    def finite(self) -> Array:
        return xp.isfinite(self.value) & (xp.isfinite(self.gradient) & xp.isfinite(self.x)).all()


class Problem:
    """Minimise the smooth part of an objective plus its L1 terms, within bounds.

    It runs functions of the `FlatObjective`, each traced once. In a plain call their arguments and
    results are NumPy's, in float64 whatever the objective's own dtype.
    """

    def __init__(self, flat: FlatObjective, bounds: Bounds | None = None) -> None:
        self.flat, self.size, self.dtype = flat, flat.layout.size, flat.layout.dtype
        self.on_host = not under_jit()
        self._programs: dict[Hashable, Program] = {}
        self._kind: Hashable = None
        self._answers: dict[Hashable, Any] = {}
        self._inputs = inputs_of(flat)
        self.start = self.receive(flat.layout.ravel(self.receive(trainable(flat.initial_params))))

        heard = []
        with listening(lambda q, x, log_prob: heard.append(True) or log_prob(x)):
            program = self.program(FlatObjective.value_and_grad, self.start)
        self.scores_kinked_family = bool(heard)
        self.is_plain = program.is_plain
        """False if the objective captures a value that a transformation is tracing."""
        self.eps = coarsest_eps(program.jaxpr, [*(False for _ in self._inputs), True])
        """The rounding of the narrowest float that the parameters pass through."""
        self.entries = largest_array(program.jaxpr)
        self.optimized = self.size * self.entries > _SMALL_WORK
        self.region: Region | None = None
        """The L1 terms and the bounds, if there are any."""
        self.negligible: Array = self.eps**2
        """A value that counts as 0, since a minimum of exactly 0 is approached for ever."""
        self._bounds, self._may_have_padding = bounds, False

    def without_padding(self) -> Self:
        """The problem on the data as a fit should see them. It also refuses an integer start."""
        weights = self.flat.weights
        if weights is None or (self.on_host and weights.all()):
            self.ask(_check_start)
            return self
        other = self.with_flat(self.flat._replace(data=self.run(_prepared)))
        other._may_have_padding = True
        return other

    def reads_padding(self, x: Array) -> Array:
        """Whether the objective at `x` reads entries that were replaced as padding."""
        return self.call(_reads_padding, x) if self._may_have_padding else np.False_

    def prepare(self) -> Self:
        """Does the work that needs the values, and not just the shapes, of the arguments."""
        self.region = self.call(_region, self._bounds)
        self.start = self.inside(self.start)
        if not self.flat.is_log_joint:  # That is in nats. Other units show only at the start.
            size = abs(stop_gradient(self.point(self.start).value))
            least = float(np.finfo(self.dtype).tiny) / self.eps
            self.negligible = xp.fmax(self.eps**3 * xp.fmin(size, 1), least)
        return self

    @property
    def is_small(self) -> bool:
        """Whether this is a plain call whose time goes to compiling, and not to computing."""
        return self.on_host and not self.optimized and self.size <= _FEW_PARAMETERS

    @property
    def has_l1_terms(self) -> bool:
        return self.region is not None and self.ask(_has_l1_terms)

    @property
    def least_damping(self) -> float:
        """The damping, relative to the diagonal, that covers the roundoff of a singular matrix."""
        return self.eps * min(self.size, 1000) ** 0.5

    @property
    def default_tol(self) -> float:
        return default_tol(self.eps)

    def with_flat(self, flat: FlatObjective) -> Self:
        """The same programs on other values of the same shapes, or on the tracers of a program."""
        other = copy.copy(self)
        other.flat, other._inputs = flat, inputs_of(flat)
        if self.on_host and under_jit():
            other.on_host, other._programs = False, {}
        return other

    def variant(self, flat: FlatObjective) -> Self:
        """Another objective of the same parameters. Programs are shared, by its tree structure."""
        other = self.with_flat(flat)
        other._kind = jax.tree.structure((flat.make_objective, flat.hyper))
        return other

    def program(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
        """`function(flat, *arguments, **options)`, traced the first time that it is asked for."""
        key = self._kind, function, jax.tree.structure(arguments), *options.items()
        if key not in self._programs:
            with exact_products():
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

    def point(self, x: Array) -> Point:
        """The value and the gradient."""
        x = self.rounded(x)
        return Point(x, *self.call(FlatObjective.value_and_grad, x))

    def point_on_rounded_inputs(self, x: Array) -> Point:
        """As `point`, in a plain call, with every array rounded to float32 first."""
        program = copy.copy(self.program(FlatObjective.value_and_grad, x))

        def rounded(a: Any) -> Any:
            return np.float32(a).astype(a.dtype) if getattr(a, "dtype", None) == np.float64 else a

        program.captured = [*map(rounded, program.captured)]
        return Point(x, *self.receive(program([*map(rounded, self._inputs), x], self.optimized)))

    def value(self, x: Array) -> Array:
        """The objective, as its user would compute it."""
        return self.call(FlatObjective.value, x) if self.has_l1_terms else self.point(x).value

    def total(self, point: Point) -> Array:
        """The objective with its L1 terms, up to a constant."""
        return point.value if self.region is None else point.value + self.region.cost(point.x)

    def subgradient(self, point: Point) -> Array:
        """The subgradient of least norm."""
        if self.region is None:
            return point.gradient
        return self.region.subgradient(point.x, point.gradient)

    def free(self, x: Array) -> Array:
        """The coordinates that are at neither a kink nor a bound."""
        return xp.ones_like(x, bool) if self.region is None else self.region.free(x)

    def inside(self, x: Array) -> Array:
        """The nearest point within the bounds, or NaN if there is none."""
        if self.region is None:
            return x
        *_, lower, upper = self.region
        return xp.where(lower <= upper, xp.clip(x, lower, upper), np.nan)

    def l1_change(self, old: Array, new: Array) -> Array:
        """The change in the L1 terms."""
        return 0.0 if self.region is None else self.region.change(old, new)

    def send(self, tree: Any) -> Any:
        """Arguments of the methods, as a program takes them."""
        return _cast_floats(tree, self.dtype) if self.on_host else tree

    def receive(self, tree: Any) -> Any:
        """Results of a program, as the methods use them."""
        if not self.on_host:
            return tree
        return _cast_floats(jax.tree.map(np.asarray, tree), np.float64)


def default_tol(eps: float) -> float:
    """Well above a long sum's roundoff, and a step or two of Newton's method from it."""
    return eps**0.75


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


def _check_start(flat: FlatObjective, _: Array) -> None:
    def value(params: Any) -> Array:
        return flat.objective.evaluate(params, flat.data, flat.weights, {}, smooth=True)[0]

    refuse_integer_starts(value, flat.initial_params)


def _prepared(flat: FlatObjective) -> tuple[Any, ...]:
    return prepared(flat.objective, flat.initial_params, flat.data, flat.weights)


def _reads_padding(flat: FlatObjective, x: Array) -> Array:
    assert flat.given_data is not None
    return reads_padding(flat.objective, flat.params(x), flat.given_data, flat.data, flat.weights)


def _has_l1_terms(flat: FlatObjective, _: Array) -> bool:
    return any(flat.l1_terms())


def _region(flat: FlatObjective, bounds: Bounds | None) -> Region | None:
    kinks, spread = flat.l1_terms(), flat.layout.spread
    if bounds is None and not any(kinks):
        return None
    lower, upper = bounds or ([None] * len(kinks),) * 2
    rates, centers = [x and x.rate for x in kinks], [x and x.loc for x in kinks]
    region = spread(rates, 0), spread(centers, 0), spread(lower, -np.inf), spread(upper, np.inf)
    return Region(*region)
