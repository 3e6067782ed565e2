"""A distribution, given that its value lies within bounds."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import working_dtype
from jaxobj._core.derivatives import constant, refined
from jaxobj._core.types import Shape
from jaxobj._special.elementary import exp, log_add_exp, softplus
from jaxobj._special.tails import Level, Tails
from jaxobj.distributions.base import Kink, flat_unless_finite, just_below, on_support
from jaxobj.distributions.bounded import Bounded


class Truncated(Bounded):
    """`q`, conditioned on lower ≤ X ≤ upper. Use it if other values are missing from the data.

    Within the bounds, log_prob(x) = q.log_prob(x) − log P(lower ≤ X ≤ upper).

    The bounds broadcast with q's batch, and may be infinite. A row with no probability between its
    bounds gives NaN. Draws are accurate however far into a tail the bounds are, and continuous
    draws are differentiable in the bounds too.

    Args:
        q: A scalar distribution that has a `log_cdf`.
        lower: The smallest value that is kept. `Truncated(Poisson(...), lower=1)` has no zeros.
        upper: The largest value that is kept.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{Truncated(Normal(0.0, 1.0), lower=50.0).quantile(0.5):.4f}")
        50.0139
    """

    @property
    def point_masses(self) -> tuple[Array | float, ...]:
        return self.q.point_masses

    @property
    def kink(self) -> Kink | None:
        return self.aligned().q.kink

    def log_density(self, x: Array) -> Array:
        (lower, upper), point = self._bounds(), self._as_float(x)
        own = self.q.log_density(x)
        if self.discrete and self.lower is not None:
            # The first count may have a probability near 1, where own − total would cancel.
            first, rest = self.q.log_density(lower), self._log_mass(lower, upper)
            total = log_add_exp(first, rest)
            usable = (point == lower) & (own > -jnp.inf)
            at_first = -softplus(jnp.where(usable, rest - first, 0))
            value = jnp.where(usable, at_first, own - total)
        else:
            total = self._log_mass(just_below(self.q, lower), upper)
            value = self.q.log_density_within(point, lower, upper, own - total)
        known = self._in_order(lower, upper) & (total != -jnp.inf)
        inside = known & (point >= lower) & (point <= upper)
        value = jnp.where(jnp.isinf(own) & known, constant(value), value)
        return on_support(jnp.where(jnp.isnan(point), 0, value), inside, jnp.isnan(point) | ~known)

    def log_tails(self, x: Array) -> Tails:
        (lower, upper), x = self._bounds(), self._as_float(x)
        point = self._clip(jnp.where(jnp.isnan(x), lower, x))
        start, point, end = jnp.broadcast_arrays(just_below(self.q, lower), point, upper)
        starts, ends = jnp.stack([start, point]), jnp.stack([point, end])
        below, above = jax.vmap(self.q.log_mass_between)(starts, ends)
        known = self._in_order(lower, upper) & ((below != -jnp.inf) | (above != -jnp.inf))
        odds = jnp.where(known, below - above, jnp.nan)
        tails = Tails(*(flat_unless_finite(-softplus(side * odds)) for side in (-1, 1)))
        return tails.at_ends(x, x < lower, x >= upper)

    def log_mass_between(self, lower: Array, upper: Array) -> Array:
        first, last = self._bounds()
        start = just_below(self.q, first)
        missing = jnp.isnan(lower) | jnp.isnan(upper)
        lower, upper = (jnp.where(missing, start, self._as_float(x)) for x in (lower, upper))
        lower, upper = (
            jnp.where(x <= start, start, jnp.where(x >= last, last, x)) for x in (lower, upper)
        )
        edges = jnp.stack(jnp.broadcast_arrays(start, lower, upper, last))
        before, within, after = jax.vmap(self.q.log_mass_between)(edges[:-1], edges[1:])
        others, some = log_add_exp(before, after), within != -jnp.inf
        value = -softplus(jnp.where(some, others - within, 0))
        known = self._in_order(first, last) & (some | (others > -jnp.inf)) & ~missing
        return on_support(value, some & known, ~known)

    def inverse_cdf(self, level: Level) -> Array:
        lower, upper = self._bounds()
        start, wanted = just_below(self.q, lower), level.tails()
        total = self._log_mass(start, upper)
        below = log_add_exp(self.q.log_tails(start).below, wanted.below + total)
        above = log_add_exp(self.q.log_tails(upper).above, wanted.above + total)
        log_mass = jnp.where(below < above, below, above)
        x = self._clip(self.q.inverse_cdf(Level(below < above, exp(log_mass), log_mass)))
        if not (self.discrete or self.point_masses or self.lower is None or self.upper is None):
            x = refined(x, constant(self)._polished(*constant((x, wanted.below, total))))
        return jnp.where(self._in_order(lower, upper) & (total != -jnp.inf), x, jnp.nan)

    def draw(self, key: Array, shape: Shape) -> Array:
        x = self.inverse_cdf(Level.random(key, shape, working_dtype(self)))
        if self.discrete or self.point_masses:
            return x
        # A draw that has rounded to an end of q's support would have no finite density.
        last = self._as_float(jnp.asarray(self.q.endpoints[1]))
        return refined(x, jnp.where(x == last, jnp.nextafter(constant(x), -jnp.inf), x))

    def _polished(self, x: Array, log_level: Array, total: Array) -> Array:
        """A Newton step that corrects `x` if the bounds are too close for q's tails to resolve."""
        lower, upper = self._bounds()
        excess = exp(self.q.log_mass_between(lower, x) - total) - exp(log_level)
        step = excess * exp(total - self.q.log_density(x))
        narrow = (
            total < jnp.minimum(self.q.log_tails(upper).below, self.q.log_tails(lower).above) - 2
        )
        return jnp.where(narrow & jnp.isfinite(step), self._clip(x - step), x)

    def _log_mass(self, start: Array, end: Array) -> Array:
        """log P(start < X ≤ end) under q. With one bound that is a tail, which costs less."""
        if self.upper is None:
            return self.q.log_tails(start).above
        if self.lower is None:
            return self.q.log_tails(end).below
        return self.q.log_mass_between(start, end)

    def _clip(self, x: Array) -> Array:
        lower, upper = self._bounds()
        return jnp.where(x < lower, lower, jnp.where(x > upper, upper, x))

    def _in_order(self, lower: Any, upper: Any) -> Any:
        return lower <= upper if self.discrete else lower < upper

    def _bounds(self) -> tuple[Array, Array]:
        lower, upper = super()._bounds()
        return (jnp.ceil(lower), jnp.floor(upper)) if self.discrete else (lower, upper)
