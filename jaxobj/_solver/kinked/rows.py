"""An objective whose likelihood has kinks, taken apart into smooth functions. JAX traces these.

Each observation of a kinked family adds weight·(below·max(−r, 0) + above·max(r, 0)) to an otherwise
smooth objective, where r is its residual x − loc. All such terms form one flat vector of rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import as_float, with_rank
from jaxobj._core.listening import listening
from jaxobj._core.programs import flow, trace, transformation_level
from jaxobj._core.types import PyTree
from jaxobj._solver.flat import FlatObjective
from jaxobj.objectives.objective import Objective, Terms
from jaxobj.priors.kinks import Kinks


class Rows(NamedTuple):
    """An entry for each kinked term."""

    residual: Any
    below: Any
    above: Any
    size: Any  # |x| + |loc|, which sets the residual's roundoff

    def cost(self, residual: Any) -> Any:
        """The terms, without their weights, at other residuals."""
        return residual * (self.above * (residual > 0) - self.below * (residual < 0))

    def derivative(self, share: Any) -> Any:
        """A subgradient of each term in its residual: −below at a `share` of 0, and above at 1."""
        return share * self.above - (1 - share) * self.below


class Linearization(NamedTuple):
    """The objective at a point."""

    value: Any
    gradient: Any  # with the residuals held fixed inside the kinked terms
    rows: Rows
    weights: Any  # the objective's derivative in each term


class Relaxation(NamedTuple):
    """Smooth terms in place of the kinked ones: derivative·r + ½·stiffness·(r − anchor)².

    With no stiffness the objective is then the Lagrangian, which is stationary at a minimiser.
    """

    share: Any
    anchor: Any
    stiffness: Any
    coupling: Any  # 1, or 0 to leave out the Hessian's terms between the scales and the residuals


Replacement = Callable[[Rows, slice], Array]
"""Gives the terms for some of the rows, and is told which."""


def survey(flat: FlatObjective, x: Array) -> tuple[int, bool]:
    """The number of rows, or 0 if the parameters move no residual; and if they move a scale."""
    jaxpr, _, shapes = trace(lambda x: _heard(flat, x, _any_terms)[1], [x])
    moves = Rows(*flow(jaxpr, [True])[0])
    return shapes.residual.size if moves.residual else 0, moves.below or moves.above


def linearize(flat: FlatObjective, x: Array, *, count: int) -> Linearization:
    """The objective at `x`, for the `count` rows that it has."""

    def value(x: Array, offsets: Array) -> tuple[Array, Rows]:
        def terms(rows: Rows, where: slice) -> Array:
            return rows.cost(lax.stop_gradient(rows.residual)) + offsets[where]

        return _heard(flat, x, terms)

    gradients = jax.value_and_grad(value, (0, 1), has_aux=True)
    (total, rows), (gradient, weights) = gradients(x, jnp.zeros(count, x.dtype))
    return Linearization(total, gradient, rows, weights)


def residual_pullback(flat: FlatObjective, x: Array) -> Callable[[Array], tuple[Array]]:
    """Products with the transposed Jacobian of the residuals, as a pytree."""
    return jax.vjp(lambda x: _heard(flat, x, _any_terms)[1].residual, x)[1]


def relaxed(flat: FlatObjective, relaxation: Relaxation) -> FlatObjective:
    """The smooth objective that a relaxation makes of a kinked one."""
    return flat._replace(source=_RelaxedObjective(flat.objective, relaxation), hyper=None)


class _RelaxedObjective(Objective):
    def __init__(self, inner: Objective, relaxation: Relaxation) -> None:
        self.inner, self.relaxation, self.has_aux = inner, relaxation, False

    def split(self, *arguments: Any, **options: Any) -> tuple[Terms, Any]:
        *each, coupling = self.relaxation

        def terms(rows: Rows, where: slice) -> Array:
            return _relaxed_terms(rows, Relaxation._make([*(x[where] for x in each), coupling]))

        return _replacing_kinks(lambda: self.inner.split(*arguments, **options), terms)[0]

    def kinks(self, params: PyTree) -> Kinks:
        return self.inner.kinks(params)


def _any_terms(rows: Rows, _: slice) -> Array:
    """For a caller that wants the rows alone."""
    return rows.residual


def _heard(flat: FlatObjective, x: Array, terms: Replacement) -> tuple[Array, Rows]:
    value, found = _replacing_kinks(lambda: flat.smooth(x), terms)
    columns = zip(Rows(*[jnp.zeros(0, x.dtype)] * 4), *found, strict=True)
    return value, Rows(*(jnp.concatenate([a.astype(x.dtype) for a in parts]) for parts in columns))


def _replacing_kinks(function: Callable[[], Any], terms: Replacement) -> tuple[Any, list[Rows]]:
    """`function()`, with each kinked term replaced, and the rows of each call of `log_prob`."""
    found: list[Rows] = []
    level = transformation_level()

    def listener(q: Any, x: Any, log_prob: Callable[[Any], Array]) -> Array:
        if transformation_level() != level:  # Values cannot leave the user's own vmap or jit.
            return log_prob(x)
        smooth, rows = _take_apart(q, as_float(x, "the observation"))
        start = sum(x.residual.size for x in found)
        found.append(rows)
        new = terms(rows, slice(start, start + rows.residual.size))
        return smooth - new.reshape(*smooth.shape, -1).sum(-1).astype(smooth.dtype)

    with listening(listener):
        return function(), found


@jax.jit
def _take_apart(q: Any, x: Array) -> tuple[Array, Rows]:
    """The smooth part of `q.log_prob(x)`, and its rows."""
    x, (loc, below, above) = with_rank((x, q.kink), max(x.ndim, q.kink.loc.ndim))
    x, residual = x.astype(jnp.result_type(x, loc)), x - loc
    parts = jnp.where(jnp.isfinite(residual), residual, 0), below, above, abs(x) + abs(loc)
    rows = Rows(*jnp.broadcast_arrays(*parts))
    # The smooth part is read a little to one side of the kink, where its gradient is defined.
    eps = float(jnp.finfo(residual.dtype).eps)
    margin = lax.stop_gradient(16 * eps * rows.size + eps**0.5 / (below + above))
    nudge = jnp.where(abs(residual) < margin, 2 * margin, 0)
    log_prob, cost = q.log_prob(x + nudge), rows.cost(rows.residual + nudge)
    smooth = log_prob + cost.reshape(*log_prob.shape, -1).sum(-1).astype(log_prob.dtype)
    return smooth, Rows(*(part.ravel() for part in rows))


@jax.jit
def _relaxed_terms(rows: Rows, relaxation: Relaxation) -> Array:
    share, anchor, stiffness, coupling = (x.astype(rows.residual.dtype) for x in relaxation)
    derivative, moved = rows.derivative(share), rows.residual - anchor
    fixed = lax.stop_gradient(derivative)
    linear = derivative * anchor + (fixed + coupling * (derivative - fixed)) * moved
    return linear + 0.5 * stiffness * moved * moved
