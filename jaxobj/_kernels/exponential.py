"""The exponential of logits minus their maximum, which is most of the work of every row kernel."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.derivatives import constant
from jaxobj._special.elementary import exp, larger
from jaxobj._special.exact import rounded_here
from jaxobj._special.series import interpolated


@jax.custom_jvp
@jax.jit
def exp_of_nonpositive(x: Array) -> Array:
    """eˣ for x ≤ 0. On a CPU it takes about half the time of XLA's `exp`."""
    return lax.platform_dependent(x, cpu=_from_parts, default=exp)


@exp_of_nonpositive.defjvp
def _exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = exp_of_nonpositive(*primals)
    return value, value * tangents[0]


def exp_parts(x: Array) -> tuple[Array, Array]:
    """`(power, t)`, where eˣ = power·(1 + t)/(1 − t), for x ≤ 0.

    With x = n·log 2 + r, `power` is exactly 2ⁿ, or 0 if that underflows, and t is tanh(r/2).
    """
    info = jnp.finfo(x.dtype)
    x = larger(x, (info.minexp - 1) * math.log(2))
    # Adding this rounds n to an integer, and leaves the exponent of 2ⁿ in the lowest bits.
    offset = info.dtype.type(3 * 2 ** (info.nmant - 1) + info.maxexp - 1)
    shifted = rounded_here(constant(x) * (1 / math.log(2)) + offset)
    n, bits = rounded_here(shifted - offset), shifted.view(f"int{info.bits}")
    # log 2 is split into a short part, whose multiples are exact, and the rest.
    r = rounded_here(x - n * (355 / 512)) - n * -2.1219444005469058e-4
    t = r * interpolated(_half_tanh_quotient, 0, 0.35**2, (2, 6), r * r)
    return (bits << info.nmant).view(x.dtype), t


def _from_parts(x: Array) -> Array:
    # XLA stores a quotient that several passes read. It would repeat a polynomial in each.
    power, t = exp_parts(x)
    return (power + power * t) / (1 - t)


def _half_tanh_quotient(square: float) -> float:
    return math.tanh(math.sqrt(square) / 2) / math.sqrt(square)
