"""Where a flat problem is not smooth: the kinks of its L1 terms, and its bounds."""

from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import Array, xp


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

    def one_sided_derivatives(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The derivatives on moving each coordinate up, and down. At a bound one is infinite."""
        up = gradient + xp.where(x >= self.center, self.rate, -self.rate)
        down = xp.where(x <= self.center, self.rate, -self.rate) - gradient
        return xp.where(x < self.upper, up, np.inf), xp.where(x > self.lower, down, np.inf)

    def slack(self, x: Array, gradient: Array) -> Array:
        """The least derivative on leaving a kink or a bound. It is negative if leaving gains."""
        return xp.minimum(*self.one_sided_derivatives(x, gradient))

    def subgradient(self, x: Array, gradient: Array) -> Array:
        """The subgradient of least norm, which is 0 at a minimum."""
        up, down = self.one_sided_derivatives(x, gradient)
        return xp.where(up < 0, up, xp.where(down < 0, -down, 0))

    def side(self, x: Array, gradient: Array) -> Array:
        """The side of its kink that each coordinate is on, or would sooner leave it for: ±1."""
        up, down = self.one_sided_derivatives(x, gradient)
        above = xp.where(x == self.center, up <= down, x > self.center)
        return xp.where(above, 1, -1).astype(x.dtype)

    def interval(self, side: Array) -> tuple[Array, Array]:
        """The ends of the smooth interval on that side of each kink."""
        kinked = self.rate != 0
        low = xp.where(kinked & (side > 0), xp.maximum(self.center, self.lower), self.lower)
        high = xp.where(kinked & (side < 0), xp.minimum(self.center, self.upper), self.upper)
        return low, high

    def anchor(self, x: Array) -> Array:
        """What each pinned coordinate is pinned to."""
        return xp.select([x <= self.lower, x >= self.upper], [self.lower, self.upper], self.center)

    def cost(self, x: Array) -> Array:
        """The L1 terms."""
        return (self.rate * abs(x - self.center)).sum()

    def change(self, old: Array, new: Array) -> Array:
        """The change in the L1 terms, summed from each coordinate's to avoid cancellation."""
        before, after = old - self.center, new - self.center
        each = xp.where(
            xp.sign(before) == xp.sign(after),
            xp.sign(before) * (new - old),
            abs(after) - abs(before),
        )
        return (self.rate * each).sum()
