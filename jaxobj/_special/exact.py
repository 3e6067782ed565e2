"""Differences that stay accurate when nearly all of their digits cancel.

A count of 1e8 first differs from its mean in the fifth digit. If the mean is rounded to float32,
only three digits of the difference are correct, and the likelihood depends on that difference. So
here a number may be a `Pair` of floats (double-float arithmetic). Every product is exact, so a
fused multiply-add cannot change a result. These functions are not meant to be differentiated.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float, rounding
from jaxobj._core.derivatives import constant, refined
from jaxobj._core.types import ArrayLike
from jaxobj._special.series import exp_tail, interpolated


class Pair(NamedTuple):
    """The number high + low, where `low` is the rounding error of `high`."""

    high: Array
    low: Array

    def minus(self, other: "Pair") -> "Pair":
        """The difference of two pairs."""
        high, low = difference(self.high, other.high)
        return difference(high, other.low - self.low - low)

    def plus(self, other: "Pair") -> "Pair":
        """The sum of two pairs."""
        return self.minus(Pair(-other.high, -other.low))

    def times(self, other: "Pair") -> "Pair":
        """The product of two pairs."""
        first, second, third, _ = _partial_products(self.high, other.high)
        high = rounded_here(first + second + third)
        cross = self.high * other.low + self.low * other.high
        return difference(high, minus_product(high, self.high, other.high) - cross)

    def over(self, other: "Pair") -> "Pair":
        """The quotient of two pairs, to one and a half times the digits of a float."""
        inverse = 1 / other.high
        high = split(self.high * inverse).high
        rest = minus_product(self.high, high, other.high) + (self.low - high * other.low)
        return _ordered_sum(high, rounded_here(rest * inverse))

    def log(self) -> "Pair":
        """The logarithm of a positive, finite pair."""
        high, low = log_pair(self.high)
        return Pair(high, low + self.low / self.high)

    def stored(self) -> "Pair":
        """The same pair, computed once."""
        # On a CPU, XLA recomputes cheap operations at each use, but it stores a quotient.
        one = lax.optimization_barrier(jnp.ones((), self.high.dtype))
        return Pair(self.high / one, self.low / one)

    def where(self, mask: Array, other: "Pair") -> "Pair":
        """This pair where the mask is True, and else the other."""
        return Pair(jnp.where(mask, self.high, other.high), jnp.where(mask, self.low, other.low))


def as_pair(x: Array, dtype: np.dtype | None = None) -> Pair:
    """Casts to `dtype` without loss: float32 alone cannot hold every integer above 2²⁴."""
    dtype = dtype or x.dtype
    high = x.astype(dtype)
    if x.dtype.itemsize < 4 or not jnp.issubdtype(x.dtype, jnp.integer):
        return Pair(high, jnp.zeros_like(high))
    upper = x >> 16 << 16  # Each half of the bits fits in a float.
    return Pair(high, (upper.astype(dtype) - high) + (x - upper).astype(dtype))


def lost_to_rounding(given: ArrayLike, rounded: Array, name: str) -> Array | None:
    """The rounding error of a user's large integers, such as timestamps, converted to floats."""
    if isinstance(given, Array):
        return None if is_float(given) else as_pair(given, rounded.dtype).low
    lost = rounding(given, name)
    return None if lost is None else jnp.asarray(lost, rounded.dtype)


def difference(a: Array, b: Array) -> Pair:
    """a − b, exactly (Knuth's two-sum). `low` is 0 where the difference is not finite."""
    high = rounded_here(a - b)
    minus_b = rounded_here(high - a)
    low = (a - rounded_here(high - minus_b)) - rounded_here(b + minus_b)
    return Pair(high, jnp.where(jnp.isfinite(low), low, 0))


def minus_product(x: Array, a: Array, b: Array) -> Array:
    """x − a·b, without rounding the product (Dekker's splitting)."""
    for term in _partial_products(a, b):
        x = rounded_here(x - term)
    return x


def cross_difference(a: Array, b: Array, c: Array, d: Array) -> Array:
    """a·b − c·d, without rounding either product."""
    first, second, third, _ = _partial_products(a, b)
    near_both = first + second + third
    return minus_product(near_both, c, d) - minus_product(near_both, a, b)


def exp_pair(x: Array) -> Pair:
    """eˣ, with about two more digits than one float holds."""
    info = jnp.finfo(x.dtype)
    # Beyond this eˣ is 0 or infinite. Adding `huge` rounds to an integer, held in the lowest bits.
    x, huge = x.clip(-info.maxexp, info.maxexp), info.dtype.type(3 * 2 ** (info.nmant - 1))
    shifted = rounded_here(x * (1 / math.log(2)) + huge)
    octave = rounded_here(shifted - huge)
    # x − octave·log 2, with log 2 in two short parts whose multiples are exact, and a remainder.
    reduced = rounded_here(x - octave * (355 / 512))
    step = octave * (-3560 / 2**24)
    r = split(reduced - step).high
    rest = rounded_here(rounded_here(reduced - r) - step) - octave * -1.904654299957768e-09
    # eʳ = 1 + r + r²/2 + tail. The first three are exact and the tail is below 0.008.
    head = split(1 + r).high
    lost = r - rounded_here(head - 1)
    high, low = _ordered_sum(head, r * r / 2)
    low += lost + exp_tail(r, start=3)
    low += (high + low) * (rest * (1 + rest * (0.5 + rest * (1 / 6))))
    high, low = _ordered_sum(high, low)
    whole = lax.bitcast_convert_type(shifted, f"int{info.bits}") - huge.view(f"int{info.bits}")
    for half in (whole >> 1, whole - (whole >> 1)):  # One power of 2 might be out of range.
        power = lax.bitcast_convert_type((half + (info.maxexp - 1)) << info.nmant, x.dtype)
        high, low = rounded_here(high * power), rounded_here(low * power)
    return Pair(high, jnp.where(high < jnp.inf, low, 0))


def log_pair(x: Array) -> Pair:
    """log x for a finite x that is positive and not subnormal, with about two more digits."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    octave = (bits - np.array(math.sqrt(0.5), x.dtype).view(bits.dtype)) >> info.nmant
    f = lax.bitcast_convert_type(bits - (octave << info.nmant), x.dtype) - 1
    # log(1 + f) = f − f²/2 + tail. The first two are exact and the tail is below 0.02.
    upper, lower = split(f)
    head = rounded_here(f - 0.5 * upper * upper)
    rest = (rounded_here(f - head) - 0.5 * upper * upper) - lower * (upper + 0.5 * lower)
    rest += f * f * f * interpolated(_log_tail, math.sqrt(0.5) - 1, math.sqrt(2) - 1, (9, 20), f)
    octave = octave.astype(x.dtype)
    # octave·log 2, with log 2 as a short part whose multiples are exact, and a remainder.
    high, low = _ordered_sum(octave * (355 / 512), head)
    return _ordered_sum(high, (low + octave * -2.1219444005469058e-4) + rest)


def rounded_here(x: Array) -> Array:
    """Does nothing, but XLA will not regroup (x + a) + b or (x / a) / b across it.

    A barrier would end a fusion, and the GPU pipeline drops a `reduce_precision` that changes
    nothing. A clamp survives both.
    """
    return lax.clamp(np.array(-np.inf, x.dtype), x, np.array(np.inf, x.dtype))


def stored(x: Array) -> Array:
    """Does nothing, but XLA computes `x` once, and does not repeat its formula in each use."""
    return refined(x, lax.optimization_barrier(constant(x)))


def _ordered_sum(a: Array, b: Array) -> Pair:
    """a + b, exactly, where `a` is 0 or the larger (Dekker's fast two-sum)."""
    high = rounded_here(a + b)
    return Pair(high, b - rounded_here(high - a))


def _log_tail(f: float) -> float:
    return math.fsum((-f) ** k / (k + 3) for k in range(60))


def _partial_products(a: Array, b: Array) -> list[Array]:
    """Four exact products that add up to a·b, the largest first."""
    return [i * j for i in split(a) for j in split(b)]


def split(x: Array) -> Pair:
    """The upper and lower halves of the significand."""
    info = jnp.finfo(x.dtype)
    # Rounding the bits by hand takes two operations, where `reduce_precision` takes about ten.
    unit, bits = 1 << (info.nmant + 2) // 2, lax.bitcast_convert_type(x, f"int{info.bits}")
    high = lax.bitcast_convert_type((bits + unit // 2) & -unit, x.dtype)
    return Pair(high, x - high)
