"""Samplers from `jax.random`, used only in the ranges where they are accurate in float32.

Their rejection tests subtract numbers as large as the mean. So above `_LARGE` a normal sample with
a skewness correction is used instead. Its distribution function is within 2e-6 of the true one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.derivatives import constant, divide
from jaxobj._core.types import Shape
from jaxobj._special.deviance import Magnitude
from jaxobj._special.elementary import exp, larger

_LARGE = {"float32": 1e4, "float64": 1e8}


def gamma(key: Array, concentration: Array, shape: Shape) -> Magnitude:
    """Gamma draws of rate 1, and their logarithms, which stay finite where the draws underflow.

    Both are differentiable in the concentration.
    """
    (first, second, third), a = jax.random.split(_varying(key, concentration), 3), concentration
    small, sparse = a < _LARGE[a.dtype.name], a < 1
    # JAX's own derivative of a draw that underflows is too small. So below a concentration of 1,
    # take a draw of concentration + 1 times a uniform number to the power 1/concentration.
    logs = jax.random.loggamma(
        first, jnp.where(sparse, a + 1, jnp.where(small, a, 1)), shape, a.dtype
    )
    logs -= jnp.where(sparse, divide(jax.random.exponential(third, shape, a.dtype), a), 0)
    # Wilson and Hilferty: the cube root of a gamma draw is nearly normal.
    large = jnp.where(small, 1e4, a)
    step = (jax.random.normal(second, shape, a.dtype) - 1 / (3 * large**0.5)) / (3 * large**0.5)
    draws = large + large * step * (3 + step * (3 + step))
    return Magnitude(jnp.where(small, exp(logs), draws), jnp.where(small, logs, jnp.log(draws)))


def poisson(key: Array, rate: Array, shape: Shape) -> Array:
    """Poisson counts, as floats."""
    (first, second), rate = jax.random.split(_varying(key, rate)), constant(rate)
    small = rate < _LARGE["float32"]  # jax.random.poisson computes in float32 whatever it is given.
    usable = jnp.broadcast_to(jnp.where(small, rate, 0), shape)
    sample: Callable[..., Any] = jax.random.poisson
    if any((layout := jax.typeof(usable).sharding).spec):  # JAX 0.10's fails on an explicit mesh.
        sample = jax.sharding.auto_axes(sample, out_sharding=layout)
    exact = sample(first, usable).astype(rate.dtype)
    return jnp.where(small, exact, _skewed_count(second, rate, rate, 1, shape))


def binomial(
    key: Array, trials: Array, chance: Array, log_mass: Callable[[Array], Array], shape: Shape
) -> Array:
    """Binomial counts, as floats. `chance` is at most ½, and `log_mass` is the log-probability.

    This inverts the distribution function, outwards from the mode. `jax.random.binomial` is
    inaccurate for many trials, and fails on a mesh.
    """
    (first, second), (n, p) = jax.random.split(key), constant((trials, chance))
    mean, odds = n * p, p / (1 - p)
    small, mode = mean < _LARGE["float32"], jnp.floor((n + 1) * p)
    top = jnp.where(small, exp(constant(log_mass(mode))), 1)
    left = jax.random.uniform(first, shape, p.dtype) - top
    zero = jnp.zeros_like(left)

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, _, left, above, below = state
        return ((left >= 0) & (above + below > 1e-3 * jnp.finfo(p.dtype).eps)).any()

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        distance, count, left, above, below = state
        up, down = mode + distance, mode - distance
        above *= odds * larger(n + 1 - up, 0) / up
        below = jnp.where(down < 0, 0, below * (down + 1) / (odds * (n - down)))
        count = jnp.where(
            (left >= 0) & (left < above + below), jnp.where(left < above, up, down), count
        )
        return distance + 1, count, left - (above + below), above, below

    start = jnp.ones((), p.dtype), mode + zero, left, top + zero, top + zero
    exact = lax.while_loop(unfinished, step, start)[1]
    return jnp.where(small, exact, _skewed_count(second, mean, mean * (1 - p), 1 - 2 * p, shape))


def positive(x: Array) -> Array:
    """Replaces a draw that underflowed by the smallest normal float, which is in the support."""
    return larger(x, float(jnp.finfo(x.dtype).tiny))


def _varying(key: Array, parameter: Array) -> Array:
    """The same key. Under `shard_map`, a sampler needs it to vary where the parameter does."""
    bits = jax.random.key_data(key) | jnp.zeros_like(parameter, jnp.uint32, ())
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))


def _skewed_count(
    key: Array, mean: Array, variance: Array, skew: Array | int, shape: Shape
) -> Array:
    """Cornish and Fisher's expansion, for a third cumulant of skew·variance."""
    z = jax.random.normal(key, shape, mean.dtype)
    return jnp.round(mean + (jnp.sqrt(variance) * z + skew * (z * z - 1) / 6))
