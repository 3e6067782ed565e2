"""What the methods work on: an objective's compiled functions, its L1 terms and its bounds."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np

from jaxobj._core.integers import refuse_integer_starts
from jaxobj._core.listening import listening
from jaxobj._core.programs import coarsest_eps, largest_array
from jaxobj._core.trees import trainable
from jaxobj._solver.backend import Array, stop_gradient, xp
from jaxobj._solver.bounds import Bounds
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.region import Region
from jaxobj._solver.runner import Runner
from jaxobj.objectives.objective import prepared, reads_padding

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


class Problem(Runner):
    """Minimise the smooth part of an objective plus its L1 terms, within bounds."""

    def __init__(self, flat: FlatObjective, bounds: Bounds | None = None) -> None:
        super().__init__(flat)
        self.start = self.receive(flat.layout.ravel(self.receive(trainable(flat.initial_params))))

        heard = []
        with listening(lambda q, x, log_prob: heard.append(True) or log_prob(x)):
            program = self.program(FlatObjective.value_and_grad, self.start)
        self.scores_kinked_family = bool(heard)
        """Whether the objective calls `log_prob` of a family that declares a kink."""
        self.is_plain = program.is_plain
        """False if the objective captures a value that a transformation is tracing."""
        self.eps = coarsest_eps(program.jaxpr, [*(False for _ in self._inputs), True])
        """The rounding of the narrowest float that the parameters pass through."""
        self.entries = largest_array(program.jaxpr)
        """The size of the objective's largest array, as a measure of its work."""
        self.optimized = self.size * self.entries > _SMALL_WORK
        self.region: Region | None = None
        """The L1 terms and the bounds, if there are any."""
        self.negligible: Array = self.eps**2
        """A value that counts as 0, since a minimum of exactly 0 is approached for ever."""
        self._bounds, self._may_have_padding, self._constant = bounds, False, 0.0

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
        return self.call_once(_reads_padding, x) if self._may_have_padding else np.False_

    def prepare(self) -> Self:
        """Does the work that needs the values, and not just the shapes, of the arguments."""
        self.region, self._constant = self.call_once(_region, self.start, self._bounds)
        self.start = self.inside(self.start)
        is_in_nats = self.flat.hyper is not None or self.flat.source.is_log_joint
        if not is_in_nats:  # Other units show only at the start.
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
        return self.total(self.point(x)) + self._constant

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


def default_tol(eps: float) -> float:
    """Well above a long sum's roundoff, and a step or two of Newton's method from it."""
    return eps**0.75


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


def _region(flat: FlatObjective, start: Array, bounds: Bounds | None) -> tuple[Region | None, Any]:
    """The region, and the constant that the smooth part and the L1 terms both leave out."""
    kinks, spread = flat.l1_terms(), flat.layout.spread
    if bounds is None and not any(kinks):
        return None, 0.0
    lower, upper = bounds or ([None] * len(kinks),) * 2
    rates, centers = [x and x.rate for x in kinks], [x and x.loc for x in kinks]
    region = Region(*map(spread, (rates, centers, lower, upper), (0, 0, -np.inf, np.inf)))
    if not any(kinks):
        return region, 0.0
    x = xp.clip(xp.where(region.rate > 0, region.center, start), region.lower, region.upper)
    whole, smooth = flat.terms(x, smooth=False), flat.terms(x, smooth=True)
    rest = whole.penalty - smooth.penalty - region.cost(x)
    return region, whole.constant - smooth.constant + rest
