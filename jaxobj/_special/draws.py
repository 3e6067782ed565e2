"""Draws from `jax.random`, kept to the ranges where its float32 samplers are right.

Their rejection tests subtract numbers as large as the mean. Past `_LARGE`, a normal draw with
its skew corrected is within 2e-6 of the distribution function, and takes their place.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.derivatives import constant, divide
from jaxobj._core.types import Shape
from jaxobj._special.deviance import Magnitude
from jaxobj._special.elementary import exp, larger

_LARGE = {"float32": 1e4, "float64": 1e8}


def gamma(key: Array, concentration: Array, shape: Shape) -> Magnitude:
    """Gamma draws of rate 1, and their logarithms, which survive where the draws underflow.

    Both are differentiable in the concentration.
    """
    (first, second, third), a = jax.random.split(key, 3), concentration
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
    (first, second), rate = jax.random.split(key), constant(rate)
    small = rate < _LARGE["float32"]  # jax.random.poisson computes in float32 whatever it is given.
    exact = jax.random.poisson(first, jnp.where(small, rate, 0), shape).astype(rate.dtype)
    return jnp.where(small, exact, _skewed_count(second, rate, rate, 1, shape))


def binomial(key: Array, trials: Array, chance: Array, shape: Shape) -> Array:
    """Binomial counts, as floats, for a chance of at most ½."""
    (first, second, third), (n, p) = jax.random.split(key, 3), constant((trials, chance))
    mean = n * p
    small = mean < _LARGE[mean.dtype.name]
    # A count is how many of n uniforms lie below p. Only the `few` lowest can, but for a chance of
    # 1e-20, and they are uniform below the next one, whose place is a beta draw.
    few = jnp.minimum(n, jnp.ceil(mean + 10 * jnp.sqrt(mean) + 30))
    below, above = gamma(first, jnp.stack([few + 1, jnp.maximum(n - few, 1)]), (2, *shape)).value
    scaled = jnp.minimum(p * jnp.where(few < n, 1 + above / below, 1), 1)
    few, scaled = jnp.where(small, few, 0), jnp.where(small, scaled, 0)
    exact = jax.random.binomial(second, few, scaled, shape, p.dtype)
    return jnp.where(small, exact, _skewed_count(third, mean, mean * (1 - p), 1 - 2 * p, shape))


def positive(x: Array) -> Array:
    """Lifts a draw that has underflowed to the least positive number, inside its support."""
    return larger(x, float(jnp.finfo(x.dtype).tiny))


def _skewed_count(
    key: Array, mean: Array, variance: Array, skew: Array | int, shape: Shape
) -> Array:
    """Cornish and Fisher's expansion, for a third cumulant of skew·variance."""
    z = jax.random.normal(key, shape, mean.dtype)
    return jnp.round(mean + (jnp.sqrt(variance) * z + skew * (z * z - 1) / 6))
