"""The two tails of a distribution as logarithms, and those of the standard normal."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.derivatives import divide, reciprocal, refined, with_slopes
from jaxobj._core.types import Shape
from jaxobj._special.elementary import exp, expm1
from jaxobj._special.exact import split
from jaxobj._special.series import interpolated, log1p_of_fraction

_ROOT_2PI = math.sqrt(2 * math.pi)
_PIVOT = 4.0  # (t − 4)/(t + 4) maps [0, ∞) to [−1, 1), where the Mills ratio is nearly polynomial.


class Tails(NamedTuple):
    """The logarithms of both tail probabilities. Each is accurate, also where it is close to 0.

    Attributes:
        below: log P(X ≤ x).
        above: log P(X > x), of the same shape.
    """

    below: Array
    above: Array

    @staticmethod
    def from_one(
        lower: Array | bool,
        log_mass: Array,
        mass: Array | None = None,
        *,
        at_most_half: bool = False,
    ) -> "Tails":
        """Both tails from one of them. The other is log(1 − exp(log_mass)).

        Args:
            lower: True where the given tail is P(X ≤ x), and False where it is P(X > x).
            log_mass: The logarithm of the given tail's probability.
            mass: The probability, if it is known more accurately than exp(log_mass).
            at_most_half: Promises that the probability is at most ½, which saves work.

        Returns:
            `Tails` with the broadcast shape of the arguments.
        """
        mass = exp(log_mass) if mass is None else refined(exp(log_mass), mass)
        if at_most_half:
            odds = mass / (1 - mass)
            other = with_slopes(-log1p_of_fraction(odds), (log_mass, -odds))
        else:
            rest = jnp.where(mass > 0.5, -expm1(log_mass), 1 - mass)
            odds = jnp.where(rest == 0, 0, divide(mass, jnp.where(rest == 0, 1, rest)))
            other = jnp.where(mass > 0.5, jnp.log(rest), jnp.log1p(-mass))
            other = with_slopes(other, (log_mass, -odds))
        return Tails(jnp.where(lower, log_mass, other), jnp.where(lower, other, log_mass))

    def at_ends(self, x: Array, before: Array, after: Array) -> "Tails":
        """Sets the exact values for points outside the support.

        The tails must have been computed with a safe value in place of such points.

        Args:
            x: The points.
            before: True where P(X ≤ x) is 0.
            after: True where P(X > x) is 0.

        Returns:
            `Tails` of the broadcast shape, which are NaN where `x` is NaN.
        """

        def end(tail: Array, first: float, last: float) -> Array:
            edge = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(before, first, last))
            kept = ~(before | after | jnp.isnan(x)) | jnp.isnan(tail)
            return jnp.where(kept, tail, edge.astype(tail.dtype))

        return Tails(end(self.below, -np.inf, 0.0), end(self.above, 0.0, -np.inf))


class Level(NamedTuple):
    """A quantile's level p, stored as min(p, 1 − p), so that a level close to 1 is not rounded."""

    lower: Array
    """True where `mass` is p, the probability below the quantile."""
    mass: Array
    """min(p, 1 − p), which may have underflowed."""
    log_mass: Array
    """The logarithm of `mass`."""

    @staticmethod
    def of(probability: Array) -> "Level":
        """Returns the `Level` for each entry of `probability`."""
        lower = probability <= 0.5
        mass = jnp.where(lower, probability, 1 - probability)
        return Level(lower, mass, jnp.log(mass))

    @staticmethod
    def random(key: Array, shape: Shape, dtype: np.dtype) -> "Level":
        """Returns uniform random levels of this shape, which are never 0 or 1."""
        half_step = float(jnp.finfo(dtype).epsneg)
        return Level.of(jax.random.uniform(key, shape, dtype) + half_step)

    def tails(self) -> Tails:
        """Returns log p and log(1 − p), as `Tails` with the shape of the level."""
        other = jnp.where(self.mass == 0.5, self.log_mass, 0)
        found = Tails.from_one(self.lower, self.log_mass, self.mass, at_most_half=True)
        return Tails(*(refined(tail, jnp.where(other == 0, tail, other)) for tail in found))


def normal_log_cdf(z: Array, lost: Array) -> Array:
    """log Φ(z + lost), where Φ is the standard normal's distribution function.

    Args:
        z: Floats, of any shape.
        lost: The rounding error of `z`, which e^(−z²/2) would magnify. Pass zeros if it is unknown.

    Returns:
        An array with the shape of `z`, accurate in both tails.
    """
    lower = z < 0
    t = jnp.where(lower, -z, z)
    high, low = split(jax.lax.stop_gradient(z))
    squared = 0.5 * high * high + (low + lost) * (high + 0.5 * low)
    half_square = refined(0.5 * z * z, jnp.where(t < 100, squared, 0.5 * z * z))
    scaled, inverse = _mills_factors(t)
    density = exp(-jnp.where(t < 100, half_square, 5e3)) / _ROOT_2PI
    beyond = density * scaled * inverse
    # One quotient serves as the derivative on either side.
    grad = divide(jnp.where(lower, t + _PIVOT, density), jnp.where(lower, scaled, 1 - beyond))
    value = jnp.where(
        lower,
        jnp.log(scaled * inverse / _ROOT_2PI) - half_square,
        -log1p_of_fraction(grad * scaled * inverse),
    )
    return with_slopes(value, (z, grad), where=value != -jnp.inf)


def mills_ratio(t: Array) -> Array:
    """The Mills ratio (1 − Φ(t))/φ(t): the standard normal's upper tail divided by its density.

    Args:
        t: Non-negative floats, of any shape.

    Returns:
        An array with the shape of `t`.
    """
    scaled, inverse = _mills_factors(t)
    return scaled * inverse


def normal_quantile(level: Level) -> Array:
    """The standard normal's quantile Φ⁻¹(p), also where p underflows.

    Args:
        level: The level p, such as `Level.of(p)`.

    Returns:
        An array with the shape of the level.
    """
    depth = _normal_depth(level.mass, level.log_mass)
    return depth * jnp.where(level.lower, -1, 1).astype(depth.dtype)


@jax.custom_jvp
def _normal_depth(mass: Array, log_mass: Array) -> Array:
    """The t at which 1 − Φ(t) is the mass."""
    # In a tail, use Halley's method on log(1 − Φ). From the asymptote it needs one or two steps.
    t = jnp.sqrt(-2 * log_mass - jnp.log(-4 * math.pi * log_mass))
    for _ in range(2 if t.dtype == jnp.float64 else 1):
        ratio = mills_ratio(t)
        excess = jnp.log(ratio / _ROOT_2PI) - 0.5 * t * t - log_mass
        t += ratio * excess / (1 + 0.5 * excess * (1 - t * ratio))
    return jnp.where(mass < 0.005, t, math.sqrt(2) * jax.lax.erf_inv(1 - 2 * mass))


@_normal_depth.defjvp
def _normal_depth_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    t = _normal_depth(*primals)
    return t, -mills_ratio(t) * tangents[1]


def _mills_factors(t: Array) -> tuple[Array, Array]:
    inverse = reciprocal(t + _PIVOT)
    return interpolated(_scaled_mills, -1, 1, (11, 24), 1 - 2 * _PIVOT * inverse), inverse


def _scaled_mills(u: float) -> float:
    """(t + 4)·(1 − Φ(t))/φ(t), at the t that `u` stands for."""
    t = _PIVOT * (1 + u) / (1 - u)
    if t < 2:
        return (t + _PIVOT) * _ROOT_2PI * math.exp(t * t / 2) * math.erfc(t / math.sqrt(2)) / 2
    fraction = t
    for depth in range(200, 0, -1):
        fraction = t + depth / fraction
    return (t + _PIVOT) / fraction
