"""The root finder for quantiles that have no closed form."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.derivatives import constant
from jaxobj._special.elementary import exp, flushed
from jaxobj._special.tails import Level

if TYPE_CHECKING:
    from jaxobj.distributions.base import Distribution

_TIE = 16  # A count's tail probability within this many ulps of the level counts as equal to it.


def solve_quantile(q: "Distribution", level: Level) -> Array:
    """The least float at which the distribution function of an aligned `q` reaches the level.

    Its derivatives, of every order, come from the implicit function theorem.
    """
    x = _bisect(constant(q), level.lower, constant(level.log_mass))
    if q.discrete:
        return x
    moving = _at_fixed_level(q, level.lower, level.log_mass, x)
    for point in q.point_masses:
        moving = jnp.where(x == point, point, moving)
    return moving


def _bisect(q: "Distribution", lower: Array, target: Array) -> Array:
    """Bisects over the ordered list of all floats, finding one bit of the answer's index per step.

    So it needs no bracket and no starting point, and it is exact at a jump.
    """
    info = jnp.finfo(target.dtype)
    bits = 2 ** np.arange(info.bits, dtype=f"uint{info.bits}")[::-1]
    slack = _TIE * float(info.eps) * jnp.maximum(-target, 1) if q.discrete else 0

    def as_float(number: Array) -> Array:
        pattern = jnp.where(number >= bits[0], number ^ bits[0], ~number)
        return flushed(lax.bitcast_convert_type(pattern, target.dtype))

    def excess(x: Array) -> Array:
        below, above = q.log_tails(x)
        return jnp.where(lower, below - target, target - above) + slack

    def step(state: tuple[Array, Array], bit: Array) -> tuple[tuple[Array, Array], None]:
        short, invalid = state  # `short` indexes the largest float known to be below the quantile.
        x = as_float(short | bit)
        found = excess(x)
        reached = jnp.where(jnp.isnan(x), (short | bit) >= bits[0], found >= 0)
        return (
            jnp.where(reached, short, short | bit),
            invalid | (jnp.isnan(found) & ~jnp.isnan(x)),
        ), None

    like = excess(jnp.zeros_like(target))  # Only its shape and its sharding are used.
    start = jnp.zeros_like(like, bits.dtype), jnp.zeros_like(like, bool)
    short, invalid = lax.scan(step, start, jnp.asarray(bits))[0]
    x = as_float(short + 1)
    return jnp.where(invalid, jnp.nan, jnp.where(x == -info.max, -jnp.inf, x))


@jax.custom_jvp
def _at_fixed_level(q: "Distribution", lower: Array, log_mass: Array, x: Array) -> Array:
    """`x`, with the derivative that keeps its tail probability equal to exp(log_mass)."""
    return x


@_at_fixed_level.defjvp
def _at_fixed_level_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    (q, lower, *_), x = primals, _at_fixed_level(*primals)
    tail, change = jax.jvp(lambda q: jnp.where(lower, *q.log_tails(x)), (q,), tangents[:1])
    log_density = q.log_density(x)
    stuck = jnp.isinf(tail) | jnp.isinf(log_density)  # The quantile has rounded to an endpoint.
    width = jnp.where(stuck, 0, exp(jnp.where(stuck, 0, tail - log_density)))
    return x, jnp.where(lower, width, -width) * (tangents[2] - change)
