"""A minimiser for a function of log scales, each of whose values costs a whole fit.

Newton's method would need fourth derivatives of the model, and a line search could not hand one
fit's result on to the next. Far from the minimum the slopes span many decades, and a step that
trusts their sizes strands a scale on the plateau at 0. So the search first follows their signs
alone, until each has changed twice, and only then turns to BFGS.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._core.types import PyTree
from jaxobj._curvature.problem import Point
from jaxobj._curvature.quadratic import Dense


class _Search(NamedTuple):
    point: Point
    warm: PyTree  # the fit at that point
    strides: Array  # each coordinate's step by sign; it halves when the sign changes
    quadratic: Dense
    radius: Array  # the cap on a BFGS step, which keeps each refit near its start
    steps: Array


def descend(
    function: Callable[[Array, PyTree], tuple[Array, PyTree]],
    start: Array,
    warm: PyTree,
    eps: float,
    most: int,
) -> tuple[Point, PyTree, Array]:
    """Minimises `function(x, warm) -> (value, warm)`. Also says whether the slopes vanished."""

    def steep(point: Point, share: float = 1.0) -> Array:
        return jnp.abs(point.gradient) > share * jnp.sqrt(eps * jnp.abs(point.value).clip(1))

    def roaming(search: _Search) -> Array:
        return ((search.strides > 0.3) & steep(search.point, 0.01)).any()

    def unfinished(search: _Search) -> Array:
        undecided = roaming(search) | (steep(search.point).any() & (search.radius > eps**0.5))
        return (search.steps == 0) | (search.point.finite & undecided & (search.steps <= most))

    def attempt(search: _Search) -> _Search:
        point, quadratic, by_sign = search.point, search.quadratic, roaming(search)
        step = -quadratic.solve(
            point.gradient, eps * quadratic.diagonal, jnp.ones(start.shape, bool)
        )
        step *= jnp.minimum(1, search.radius / jnp.abs(step).max())
        signs = jnp.where(steep(point, 0.01), jnp.sign(point.gradient), 0)
        step = jnp.where(by_sign, -search.strides * signs, step)
        x = point.x + step
        (value, fitted), gradient = jax.value_and_grad(function, has_aux=True)(x, search.warm)
        trial = Point(x, value, gradient)

        # Slopes judge the step. Values drown in rounding, and jump when a fit changes its mode.
        fell = (point.gradient + gradient) @ step < 0
        good = (search.steps == 0) | (trial.finite & (by_sign | fell))
        change, length = gradient - point.gradient, jnp.abs(step).max()
        secants = jnp.abs(change / step)
        known = jnp.isfinite(secants) & (secants > 0)
        after_signs = search._replace(
            strides=jnp.where(good & (gradient * signs >= 0), search.strides, search.strides / 2),
            quadratic=Dense(jnp.diag(jnp.where(known, secants, quadratic.diagonal))),
        )
        after_bfgs = search._replace(
            strides=jnp.where(search.steps == 0, search.strides, 0),
            quadratic=_damped_update(quadratic, step, change),
            radius=jnp.where(good, jnp.clip(2 * length, search.radius, 1), length / 3),
        )
        point, warm = optax.tree.where(good, (trial, fitted), (point, search.warm))
        search = optax.tree.where(by_sign, after_signs, after_bfgs)
        return search._replace(point=point, warm=warm, steps=search.steps + 1)

    # A gradient of 0 makes the first step 0, so the function is compiled only inside the loop.
    blank = Point(start, jnp.zeros((), start.dtype), jnp.zeros_like(start))
    quadratic, radius = (
        Dense(jnp.eye(start.size, dtype=start.dtype)),
        jnp.full((), 0.5, start.dtype),
    )
    search = _Search(blank, warm, jnp.ones_like(start), quadratic, radius, jnp.array(0))
    search = lax.while_loop(unfinished, attempt, search)
    return search.point, search.warm, search.point.finite & ~steep(search.point).any()


def _damped_update(quadratic: Dense, step: Array, change: Array) -> Dense:
    """Powell's update: the curvature falls by at most 5 in a step, and so stays positive."""
    expected = quadratic.product(step)
    ratio = (change @ step) / (expected @ step)
    trust = jnp.where(ratio < 0.2, 0.8 / (1 - ratio), 1)
    return quadratic.updated(step, trust * change + (1 - trust) * expected)
