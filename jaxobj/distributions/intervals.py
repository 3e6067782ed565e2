"""The probability of an interval, from a family's tails and its density.

The difference of two tails cancels on a narrow interval. There the density is integrated instead,
and that result is used only if it agrees with the difference to within the difference's error.
"""

import functools
import itertools
import math
from fractions import Fraction
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import is_float, working_dtype
from jaxobj._core.derivatives import constant, refined
from jaxobj._special.deviance import magnitude
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.exact import Pair, as_pair, rounded_here
from jaxobj._special.series import gauss_rule, polynomial
from jaxobj._special.tails import Tails

if TYPE_CHECKING:
    from jaxobj.distributions.base import Distribution

_NODES = {"float32": 8, "float64": 20}  # Enough for a density that changes by a factor of e².
_NARROW = 2  # An interval is narrow if the tail's logarithm changes by less than this across it.


def log_mass_between(q: "Distribution", lower: Array, upper: Array) -> Array:
    """log P(lower < X ≤ upper), for aligned inputs."""
    dtype = working_dtype((q, lower, upper))
    ends = [x if lower.dtype == upper.dtype else x.astype(dtype) for x in (lower, upper)]
    ends = jnp.stack(jnp.broadcast_arrays(*ends))
    lower, upper = ends = jnp.floor(ends) if q.discrete and is_float(ends) else ends
    (before, up_to), (onwards, after) = jax.vmap(q.log_tails)(ends)

    # Take the smaller of the two tails that contain the interval, and subtract the part outside it.
    whole, cut = (jnp.where(up_to < onwards, *x) for x in ((up_to, onwards), (before, after)))
    some = (lower < upper) & (whole > -jnp.inf)
    gap = jnp.where(some, whole - cut, jnp.inf)
    difference = whole + Tails.from_one(some, jnp.where(gap > 0, -gap, -1)).above

    start, end = as_pair(lower, dtype), as_pair(upper, dtype)
    width = refined(end.high - start.high, constant(end.minus(start).high))
    few = width <= _NODES[dtype.name] if q.discrete else False  # Those are summed exactly.
    narrow = some & jnp.isfinite(width) & ((gap < _NARROW) | few)
    start = start.where(narrow, as_pair(jnp.zeros_like(gap)))
    integral = _log_integral(q, start, jnp.where(narrow, width, 1))
    # The tails have an error of at most 80 ulps, and usually of a few.
    error = jnp.minimum(80, 16 / gap) / gap * float(jnp.finfo(dtype).eps) * jnp.maximum(-whole, 1)
    agrees = few | (gap <= 0) | (jnp.abs(integral - difference) <= error)
    value = jnp.where(narrow & agrees, integral, difference)

    outside = -expm1(onwards) - expm1(up_to)  # For a probability near 1, only this is accurate.
    most = some & (outside < 0.5)
    value = jnp.where(most, jnp.log1p(-jnp.where(most, outside, 0)), value)
    value = jnp.where(some & (value > -jnp.inf), value, -jnp.inf)
    return jnp.where(jnp.isnan(onwards + up_to), _nan_like(onwards + up_to, lower, upper), value)


def _nan_like(tails: Array, lower: Array, upper: Array) -> Array:
    """NaN, with the NaN gradient of an invalid parameter or the zero one of a missing end."""
    return jnp.where(jnp.isnan(lower) | jnp.isnan(upper), jnp.nan, tails)


def _log_integral(q: "Distribution", start: Pair, width: Array) -> Array:
    """The density's integral over (start, start + width], or its sum over the counts there."""
    offsets, weights = _count_rule(width) if q.discrete else _density_rule(q, start, width)

    def at(offset: Array) -> tuple[Array, Array]:
        # A node is rounded to a float. The derivative there corrects for that.
        x = rounded_here(start.high + offset)
        lost = constant(rounded_here(start.high - x) + offset + start.low)
        return q.log_density(x), jax.jvp(q.log_density, (constant(x),), (lost,))[1]

    values, corrections = jax.vmap(at)(offsets)
    top = constant(values).max(0, keepdims=True)
    top = jnp.where(jnp.isfinite(top), top, 0)
    usable = jnp.isfinite(values)
    exponents = jnp.where(usable, rounded_here(values - top) + corrections, -jnp.inf)
    return top[0] + magnitude((weights * exp(exponents)).sum(0)).log


def _density_rule(q: "Distribution", start: Pair, width: Array) -> tuple[Array, Array]:
    """Gauss-Legendre offsets and weights, on a first axis, with a panel for each smooth piece."""
    nodes, weights = (_column(x, width) for x in gauss_rule(_NODES[width.dtype.name]))
    inner = (rounded_here(point - start.high) - start.low for point in q.breakpoints)
    edges = [jnp.where(x <= 0, 0, jnp.where(x >= width, width, x)) for x in inner]
    edges = [x[None] for x in (jnp.zeros_like(width), *edges, width)]
    panels = [(a + (b - a) * nodes, (b - a) * weights) for a, b in itertools.pairwise(edges)]
    return jnp.concatenate([x for x, _ in panels]), jnp.concatenate([w for _, w in panels])


def _count_rule(width: Array) -> tuple[Array, Array]:
    """The counts themselves if they are few, and else a rule that is exact for polynomials."""
    size = _NODES[width.dtype.name]
    index, nodes = _column(np.arange(1, size + 1), width), _column(gauss_rule(size)[0], width)
    count = constant(width)[None]
    weights = polynomial([_column(x, width) for x in _sum_weights(size)], count**-2 + 0 * nodes)
    return (
        jnp.where(count <= size, jnp.minimum(index, count), 0.5 + count * nodes),
        jnp.where(count <= size, index <= count, count * weights),
    )


def _column(numbers: np.ndarray, like: Array) -> np.ndarray:
    return numbers.astype(like.dtype).reshape(-1, *(1,) * like.ndim)


@functools.cache
def _sum_weights(size: int) -> list[np.ndarray]:
    """Weights at the Gauss nodes for the mean over n midpoints, as a polynomial in 1/n².

    This is the Euler-Maclaurin formula, applied to the polynomial through the nodes.
    """
    nodes, weights = np.polynomial.legendre.leggauss(size)
    legendre = np.polynomial.legendre
    basis = (np.arange(size) + 0.5)[:, None] * legendre.legvander(nodes, size - 1).T * weights
    found, factors = [weights / 2], [Fraction(1)]  # The factors are the series of x/sinh(x).
    for k in range(1, size // 2):
        factors.append(
            -Fraction(sum(f / math.factorial(2 * (k - j) + 1) for j, f in enumerate(factors)))
        )
        ends = legendre.legval(np.array([-1.0, 1.0]), legendre.legder(basis, 2 * k - 1))
        found.append(float(factors[k]) * (ends[:, 1] - ends[:, 0]) / 2)
    return found
