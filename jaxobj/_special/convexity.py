"""Bregman divergences of log Γ: the part of a KL that depends on two concentrations.

Below, g(x) = log Γ(x) − x·log x + x, which is convex. The *gap* of a function f is
f(b) − f(a) − (b − a)·f′(a): how far f(b) lies above the tangent at a.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.derivatives import constant, divide, reciprocal, refined, with_slopes
from jaxobj._special.deviance import deviance, exp_excess, log_ratio, magnitude
from jaxobj._special.series import gauss_rule
from jaxobj._special.stirling import digamma_remainder, stirling_error


def shape_divergence(a: Array, b: Array, step: Array) -> Array:
    """The gap of g: the KL between gammas of equal mean, with concentrations `a` and `b`.

    `step` is b − a, as precisely as it is known.
    """
    leading = 0.5 * exp_excess(log_ratio(magnitude(b), magnitude(a), step), divide(b, a))
    return leading + _stirling_gap(a, b, step, 0)


def derivative_gap(a: Array, b: Array, step: Array) -> Array:
    """The gap of g′."""
    return _stirling_gap(a, b, step, 1) - 0.5 * (step / a) ** 2 / b


def derivative_change(a: Array, b: Array, step: Array) -> Array:
    """g′(b) − g′(a)."""
    plain = digamma_remainder(a) - digamma_remainder(b)
    a, b, step = constant((a, b, step))
    close = derivative_gap(a, b, step) + step * curvature(a)
    return refined(plain, jnp.where(jnp.abs(step) < 0.5 * a, close, plain))


def curvature(x: Array) -> Array:
    """g″(x), which is ψ′(x) − 1/x."""
    return stirling_error(x, 2) + 0.5 * reciprocal(x) ** 2


def log_gamma_gap(x: Array, step: Array) -> Array:
    """log Γ(x) + γ·(x − 1), the gap of log Γ from 1, given the `step` x − 1."""
    one = jnp.ones_like(x)
    u = log_ratio(magnitude(one), magnitude(x), -step)
    value = deviance(x, one, u) + shape_divergence(one, *constant((x, step)))
    return with_slopes(value, (x, derivative_change(one, x, step) - u))


def trailing_rule(count: int, like: Array) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], on an axis after those of `like`; twice as many in float64."""
    rule = np.array(gauss_rule(count * like.dtype.itemsize // 4), like.dtype)
    nodes, weights = rule.reshape(2, *(1,) * like.ndim, -1)
    return nodes, weights


def _stirling_gap(a: Array, b: Array, step: Array, order: int) -> Array:
    direct = stirling_error(b, order) - stirling_error(a, order)
    direct -= step * stirling_error(a, order + 1)
    # That cancels if a and b are within a factor of 2. There, integrate the second derivative.
    near = (b < 2 * a) & (a < 2 * b)
    (t, weights), step = trailing_rule(6, a), jnp.where(near, step, 0)
    second = stirling_error(a[..., None] + t * step[..., None], order + 2)
    return jnp.where(near, step * step * (weights * (1 - t) * second).sum(-1), direct)
