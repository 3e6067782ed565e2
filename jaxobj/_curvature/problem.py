"""An objective and its data, as a function of one flat vector."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxobj._core.arrays import cast_like, working_dtype
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj.objectives.likelihood import LikelihoodObjective
from jaxobj.objectives.objective import Objective, prepared, trainable_kinks
from jaxobj.priors import kinks
from jaxobj.priors.kinks import Kink


class Point(NamedTuple):
    """A position, with the value and gradient there of the objective's smooth part."""

    x: Array
    value: Array
    gradient: Array

    @property
    def finite(self) -> Array:
        return (
            jnp.isfinite(self.value)
            & jnp.isfinite(self.gradient).all()
            & jnp.isfinite(self.x).all()
        )


class Problem:
    """Minimise smooth(x) + Σ rate·|x − loc|, where `kink` holds the rates and centres."""

    def __init__(
        self, objective: Objective, params: PyTree, data: tuple[Any, ...], weights: Array | None
    ) -> None:
        data = prepared(objective, params, data, weights)
        self.objective, self.data, self.weights, self._params = objective, data, weights, params
        leaves = jax.tree.map(lambda x: x.astype(working_dtype(x)), trainable(params))
        with jax.numpy_dtype_promotion("standard"):
            self.start, self.unravel = ravel_pytree(leaves)
        value = jax.eval_shape(lambda: self._smooth(self.params(self.start)))
        self.eps = max(
            float(jnp.finfo(working_dtype(x)).eps)
            for x in [*jax.tree.leaves(leaves), jnp.zeros((), value.dtype)]
        )
        # A minimum of exactly 0 is approached for ever, so some value must count as nothing.
        # A likelihood is in nats; the units of any other function may be far smaller.
        in_nats = isinstance(objective, LikelihoodObjective)
        self.negligible = self.eps**2 if in_nats else self.eps**3
        self.leaf_kinks = trainable_kinks(objective, self.params(self.start))
        self.kink = self._flat_kink(jax.tree.leaves(leaves)) if any(self.leaf_kinks) else None
        self.rows = max((len(x) for x in jax.tree.leaves(data) if jnp.ndim(x)), default=1)
        self.point = jax.jit(self._point)

    def params(self, x: Array) -> PyTree:
        """The user's tree at `x`."""
        return merged(self.unravel(x), self._params)

    def smooth(self, x: Array) -> Array:
        """The objective without its L1 terms."""
        return self._smooth(self.params(x)).astype(x.dtype)

    def total(self, point: Point) -> Array:
        """The objective with its L1 terms, up to a constant."""
        return point.value + kinks.cost(point.x, self.kink)

    def subgradient(self, point: Point) -> Array:
        """The subgradient of least norm."""
        return kinks.least_subgradient(point.gradient, point.x, self.kink)

    def off_kinks(self, x: Array) -> Array:
        """The coordinates in which the objective is smooth at `x`."""
        if self.kink is None:
            return jnp.ones_like(x, bool)
        return (kinks.offset(x, self.kink) != 0) | (self.kink.rate == 0)

    def kink_change(self, old: Array, new: Array) -> Array | float:
        """The change in the L1 terms, summed from each coordinate's so that it keeps its digits."""
        if self.kink is None:
            return 0.0
        before, after = kinks.offset(old, self.kink), kinks.offset(new, self.kink)
        same_side = jnp.sign(before) == jnp.sign(after)
        each = jnp.where(
            same_side, jnp.sign(before) * (new - old), jnp.abs(after) - jnp.abs(before)
        )
        return (self.kink.rate * each).sum()

    def resolution(self, point: Point, diagonal: Array) -> Array:
        """The least change in the value that is not rounding, of the value or of the model."""
        size, position = jnp.abs(self.total(point)), jnp.linalg.norm(jnp.sqrt(diagonal) * point.x)
        return 8 * self.eps * (size + jnp.sqrt(size) * position) + self.negligible

    def smooth_change(self, old: Point, new: Point, diagonal: Array) -> Array:
        """new.value − old.value. Near a minimum that drowns in rounding, and slopes tell more."""
        step, scale = new.x - old.x, jnp.sqrt(diagonal)
        by_values, by_slopes = (
            new.value - old.value,
            0.5 * ((old.gradient + new.gradient) * step).sum(),
        )
        short = jnp.linalg.norm(scale * step) < self.eps**0.5 * jnp.linalg.norm(scale * old.x)
        agree = jnp.abs(by_values - by_slopes) <= 4 * self.resolution(old, diagonal)
        return jnp.where(jnp.isfinite(by_values) & (short | agree), by_slopes, by_values)

    def _smooth(self, params: PyTree) -> Array:
        return self.objective.evaluate(params, self.data, self.weights, {}, smooth=True)[0]

    def _point(self, x: Array) -> Point:
        return Point(x, *jax.value_and_grad(self.smooth)(x))

    def _flat_kink(self, leaves: list[Array]) -> Kink:
        def flat(field: str) -> Array:
            settings = (getattr(kink, field, None) for kink in self.leaf_kinks)
            parts = [
                jnp.zeros_like(x) + (0 if setting is None else cast_like(x, setting))
                for x, setting in zip(leaves, settings, strict=True)
            ]
            return jnp.concatenate([x.ravel().astype(self.start.dtype) for x in parts])

        return Kink(flat("rate"), flat("loc"))
