"""Where a flat problem is not smooth: the kinks of its L1 terms, and its bounds."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Region(NamedTuple):
    """The term Σ rate·|x − center|, on the box from `lower` to `upper`.

    Kinks and bounds cut each coordinate's line into intervals, and one active set serves both: a
    coordinate is free inside an interval, and pinned at an end of one.
    """

    rate: Array
    center: Array
    lower: Array
    upper: Array

    def free(self, x: Array) -> Array:
        """The coordinates in which the problem is smooth at `x`."""
        return ((x != self.center) | (self.rate == 0)) & (x > self.lower) & (x < self.upper)

    def rises(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The slopes met on moving each coordinate up, and down. A bound is a wall."""
        up = gradient + jnp.where(x >= self.center, self.rate, -self.rate)
        down = jnp.where(x <= self.center, self.rate, -self.rate) - gradient
        return jnp.where(x < self.upper, up, jnp.inf), jnp.where(x > self.lower, down, jnp.inf)

    def subgradient(self, x: Array, gradient: Array) -> Array:
        """The subgradient of least norm, which is 0 at a minimum."""
        up, down = self.rises(x, gradient)
        return jnp.where(up < 0, up, jnp.where(down < 0, -down, 0))

    def side(self, x: Array, gradient: Array) -> Array:
        """The side of its kink that each coordinate is on, or would sooner leave it for: ±1."""
        up, down = self.rises(x, gradient)
        above = jnp.where(x == self.center, up <= down, x > self.center)
        return jnp.where(above, 1, -1).astype(x.dtype)

    def interval(self, side: Array) -> tuple[Array, Array]:
        """The ends of the smooth interval on that side of each kink."""
        kinked = self.rate != 0
        low = jnp.where(kinked & (side > 0), jnp.maximum(self.center, self.lower), self.lower)
        high = jnp.where(kinked & (side < 0), jnp.minimum(self.center, self.upper), self.upper)
        return low, high

    def anchor(self, x: Array) -> Array:
        """What each pinned coordinate is pinned to."""
        return jnp.select([x <= self.lower, x >= self.upper], [self.lower, self.upper], self.center)

    def cost(self, x: Array) -> Array:
        """The L1 terms."""
        return (self.rate * jnp.abs(x - self.center)).sum()

    def change(self, old: Array, new: Array) -> Array:
        """The change in the L1 terms, summed from each coordinate's so that it keeps its digits."""
        before, after = old - self.center, new - self.center
        each = jnp.where(
            jnp.sign(before) == jnp.sign(after),
            jnp.sign(before) * (new - old),
            jnp.abs(after) - jnp.abs(before),
        )
        return (self.rate * each).sum()
