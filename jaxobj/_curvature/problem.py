"""An objective and its data, as a function of one flat vector."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from jaxobj._core.arrays import cast_like, working_dtype
from jaxobj._core.programs import coarsest_eps
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._curvature.columns import on_columns
from jaxobj._curvature.region import Region
from jaxobj.objectives.objective import Objective, prepared, trainable_kinks

Result = TypeVar("Result")

Bounds = tuple[list[Array | None], list[Array | None]]
"""A lower and an upper bound, or `None`, for each fitted leaf."""


class Point(NamedTuple):
    """A position, with the value and gradient there of the objective's smooth part."""

    x: Array
    value: Array
    gradient: Array

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & (jnp.isfinite(self.gradient) & jnp.isfinite(self.x)).all()


class Problem:
    """Minimise smooth(x) over a `region`, plus its L1 terms. With neither, `region` is `None`."""

    def __init__(
        self,
        objective: Objective,
        params: PyTree,
        data: tuple[Any, ...],
        weights: Array | None,
        bounds: Bounds | None = None,
    ) -> None:
        self.objective, self.weights, self._params = objective, weights, params
        self.data = prepared(objective, params, data, weights)
        self.rows = max((len(x) for x in jax.tree.leaves(data) if jnp.ndim(x)), default=1)
        leaves = jax.tree.map(lambda x: x.astype(working_dtype(x)), trainable(params))
        with jax.numpy_dtype_promotion("standard"):
            self.start, self.unravel = ravel_pytree(leaves)
        self.leaf_kinks = trainable_kinks(objective, self.params(self.start))
        self.region: Region | None = None
        self._chosen: tuple[Array, Array, bool] | None = None
        if any(self.leaf_kinks) or bounds is not None:
            self.region = self._region(jax.tree.leaves(leaves), bounds)
            self.start = self.inside(self.start)
        self.eps = coarsest_eps(self._program.jaxpr, [True])
        """The rounding of the narrowest float that the parameters pass through."""
        # A minimum of exactly 0 is approached for ever, so some value must count as nothing.
        # A likelihood is in nats; any other function's units are known only from its start.
        self.negligible: Array | float = self.eps**2
        if not objective.is_log_joint:
            size = jnp.abs(lax.stop_gradient(self.smooth(self.start)))
            least = jnp.finfo(size.dtype).tiny / self.eps
            self.negligible = jnp.fmax(self.eps**3 * jnp.fmin(size, 1), least)

    def params(self, x: Array) -> PyTree:
        """The user's tree at `x`."""
        return merged(self.unravel(x), self._params)

    def apply(self, function: Callable[[PyTree], Result], x: Array) -> Result:
        """`function(params)` at `x`."""
        if self._chosen is None:
            return function(self.params(x))
        rest, chosen, sparse = self._chosen
        whole = rest.at[chosen].set(x, unique_indices=True)
        if sparse:
            return on_columns(lambda whole: function(self.params(whole)), whole, chosen)
        return function(self.params(whole))

    def value(self, x: Array, smooth: bool = False) -> Array:
        """The objective, as its user would compute it."""
        evaluate = functools.partial(self.objective.evaluate, smooth=smooth)
        return self.apply(lambda params: evaluate(params, self.data, self.weights, {})[0], x)

    def smooth(self, x: Array) -> Array:
        """The objective without its L1 terms."""
        return self.value(x, smooth=True).astype(x.dtype)

    def point(self, x: Array) -> Point:
        """The value and the gradient, from a program that is traced once."""
        return Point(x, *jaxpr_as_fun(self._program)(x))

    def restricted(self, x: Array, chosen: Array) -> "Problem":
        """The problem in the `chosen` coordinates, with the others pinned as they are in `x`."""
        part = copy.copy(self)
        del part._program
        at_zero = all(kink is None or kink.loc is None for kink in self.leaf_kinks)
        part.start, part._chosen = x[chosen], (x, chosen, at_zero and not self._bounded)
        part.region = jax.tree.map(lambda setting: setting[chosen], self.region)
        return part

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
        return jnp.ones_like(x, bool) if self.region is None else self.region.free(x)

    def inside(self, x: Array) -> Array:
        """The nearest point within the bounds, or NaN if there is none."""
        if self.region is None:
            return x
        *_, lower, upper = self.region
        return jnp.where(lower <= upper, jnp.clip(x, lower, upper), jnp.nan)

    def kink_change(self, old: Array, new: Array) -> Array | float:
        """The change in the L1 terms."""
        return 0.0 if self.region is None else self.region.change(old, new)

    @functools.cached_property
    def _program(self) -> Any:
        return jax.make_jaxpr(jax.value_and_grad(lambda x: self.smooth(x)))(self.start)

    def _region(self, leaves: list[Array], bounds: Bounds | None) -> Region:
        def flat(settings: list[Any], default: float) -> Array:
            parts = [
                jnp.full_like(x, default) if setting is None else cast_like(x, setting)
                for x, setting in zip(leaves, settings, strict=True)
            ]
            parts = [jnp.broadcast_to(part, x.shape) for part, x in zip(parts, leaves, strict=True)]
            return jnp.concatenate([x.ravel().astype(self.start.dtype) for x in parts])

        self._bounded = bounds is not None
        lower, upper = bounds or ([None] * len(leaves),) * 2
        rates = [kink and kink.rate for kink in self.leaf_kinks]
        centers = [kink and kink.loc for kink in self.leaf_kinks]
        return Region(flat(rates, 0), flat(centers, 0), flat(lower, -jnp.inf), flat(upper, jnp.inf))
