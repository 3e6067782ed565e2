"""A minimiser for a function of log scales, each of whose values costs a whole fit.

Newton's method would need fourth derivatives of the model, and a line search could not hand one
fit's result on to the next. Far from the minimum the slopes span many decades, and a step that
trusts their sizes strands a scale on the plateau at 0. So the search first follows their signs
alone, until each has changed twice, and only then turns to BFGS. A scale that starts on that
plateau has no slope to follow, and is tried further and further to each side until it has one.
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

_WAKING = (0, 1, -1, 2, -2, 4, -4, 8, -8, 16, -16, 32, -32, 0)  # offsets from the start, and back
_FAINT = 0.01  # A slope of this share of the tolerance still has a sign worth following.
_LAST_STRIDE = 0.3  # Strides start at 1, so this is after two changes of sign.
_POWELL = 0.2  # The curvature falls to this share of itself at most in a step, and stays positive.


class _Search(NamedTuple):
    point: Point
    warm: PyTree  # the fit at that point
    strides: Array  # each coordinate's step by sign; it halves when the sign changes
    quadratic: Dense
    radius: Array  # the cap on a BFGS step, which keeps each refit near its start
    dormant: Array  # the coordinates that have not shown a slope yet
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
        return ((search.strides > _LAST_STRIDE) & steep(search.point, _FAINT)).any()

    def waking(search: _Search) -> Array:
        return search.dormant.any() & (search.steps < len(_WAKING))

    def unfinished(search: _Search) -> Array:
        undecided = roaming(search) | (steep(search.point).any() & (search.radius > eps**0.5))
        going = search.point.finite & (undecided | waking(search)) & (search.steps <= most)
        return (search.steps == 0) | going

    def attempt(search: _Search) -> _Search:
        point, quadratic, by_sign = search.point, search.quadratic, roaming(search)
        step = -quadratic.solve(
            point.gradient, eps * quadratic.diagonal, jnp.ones(start.shape, bool)
        )
        step *= jnp.minimum(1, search.radius / jnp.abs(step).max())
        signs = jnp.where(steep(point, _FAINT), jnp.sign(point.gradient), 0)
        step = jnp.where(by_sign, -search.strides * signs, step)
        wake, offset = waking(search), jnp.array(_WAKING, start.dtype)[search.steps]
        x = jnp.where(wake, jnp.where(search.dormant, start + offset, point.x), point.x + step)
        (value, fitted), gradient = jax.value_and_grad(function, has_aux=True)(x, search.warm)
        trial = Point(x, value, gradient)

        # Slopes judge the step. Values drown in rounding, and jump when a fit changes its mode.
        fell = (point.gradient + gradient) @ step < 0
        good = (search.steps == 0) | (trial.finite & (wake | by_sign | fell))
        change, length = gradient - point.gradient, jnp.abs(step).max()
        secants = jnp.abs(change / step)
        known = jnp.isfinite(secants) & (secants > 0)
        after_signs = search._replace(
            strides=jnp.where(good & (gradient * signs >= 0), search.strides, search.strides / 2),
            quadratic=Dense(jnp.diag(jnp.where(known, secants, quadratic.diagonal))),
        )
        after_bfgs = search._replace(
            strides=jnp.zeros_like(start),
            quadratic=_damped_update(quadratic, step, change),
            radius=jnp.where(good, jnp.clip(2 * length, search.radius, 1), length / 3),
        )
        point, warm = optax.tree.where(good, (trial, fitted), (point, search.warm))
        woken = search._replace(dormant=search.dormant & ~(trial.finite & steep(trial)))
        search = optax.tree.where(wake, woken, optax.tree.where(by_sign, after_signs, after_bfgs))
        return search._replace(point=point, warm=warm, steps=search.steps + 1)

    # The first step is to the start, so the function is compiled only inside the loop.
    blank = Point(start, jnp.zeros((), start.dtype), jnp.zeros_like(start))
    quadratic, radius = (
        Dense(jnp.eye(start.size, dtype=start.dtype)),
        jnp.full((), 0.5, start.dtype),
    )
    search = _Search(
        blank,
        warm,
        jnp.ones_like(start),
        quadratic,
        radius,
        jnp.ones(start.shape, bool),
        jnp.array(0),
    )
    search = lax.while_loop(unfinished, attempt, search)
    settled = search.point.finite & ~steep(search.point).any() & ~waking(search)
    return search.point, search.warm, settled


def _damped_update(quadratic: Dense, step: Array, change: Array) -> Dense:
    """BFGS with Powell's damping."""
    expected = quadratic.product(step)
    ratio = (change @ step) / (expected @ step)
    trust = jnp.where(ratio < _POWELL, (1 - _POWELL) / (1 - ratio), 1)
    return quadratic.updated(step, trust * change + (1 - trust) * expected)
