"""L1 terms. Optimisers handle them separately from the smooth part, to reach exact zeros."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float, cast_like
from jaxobj._core.derivatives import constant
from jaxobj.distributions import base


class Kink(NamedTuple):
    """The term Σ rate·|w − loc| that a function adds to the objective for one leaf."""

    rate: Array
    loc: Array | None  # None is known to be 0

    @property
    def center(self) -> Array | float:
        return 0.0 if self.loc is None else self.loc


Kinks = list[Kink | None]
"""An entry for each leaf of the parameters."""


def as_l1_term(declared: Any) -> Kink | None:
    """The symmetric part of a kink that a family or a prior declares. The rest of it is linear."""
    if declared is None:
        return None
    if not isinstance(declared, base.Kink):
        raise TypeError(
            f"A kink must be a jaxobj.extend.Kink(loc, below, above), but is {declared!r}. "
            "For rate·|x − loc| use Kink(loc, rate, rate)."
        )
    declared = base.Kink(*map(as_float, declared, declared._fields))
    return Kink(declared.rate, declared.loc)


def off_kink(x: Array, kink: Kink) -> Array:
    """`x`, with each coordinate that is at its kink moved up by a few ulps."""
    x = as_float(x, "a parameter")
    info, fixed = jnp.finfo(x.dtype), constant(x)
    step = jnp.maximum(2 * float(info.eps) * jnp.abs(fixed), float(info.tiny) ** 0.5)
    return x + jnp.where(offset(x, kink) == 0, step, 0)


def scale_kinks(kinks: Kinks, factor: Array) -> Kinks:
    """The kinks of a multiple of a function."""
    return [x and x._replace(rate=x.rate * factor.astype(x.rate.dtype)) for x in kinks]


def offset(x: Array, kink: Kink) -> Array:
    """How far each coordinate is from its kink."""
    return x if kink.loc is None else x - cast_like(x, kink.loc)


def least_subgradient(gradient: Array, x: Array, kink: Kink | None) -> Array:
    """The subgradient of least norm, given the smooth part's gradient. It is 0 at a minimum."""
    if kink is None:
        return gradient
    rate, side = cast_like(gradient, kink.rate), jnp.sign(offset(x, kink)).astype(gradient.dtype)
    return gradient + jnp.where(side == 0, -jnp.clip(gradient, -rate, rate), rate * side)


def heading(subgradient: Array, x: Array, kink: Kink) -> Array:
    """The side of its kink that each coordinate is on, or would move to if at it: −1, 0 or 1."""
    side = jnp.sign(offset(x, kink))
    return jnp.where(side == 0, -jnp.sign(subgradient).astype(x.dtype), side)


def stop_at_kink(update: Array, subgradient: Array, x: Array, kink: Kink | None) -> Array:
    """Shortens the update of any coordinate that would end on the wrong side of its kink."""
    if kink is None:
        return update
    away = offset(x, kink).astype(update.dtype)
    allowed = heading(subgradient, x, kink).astype(update.dtype) * (away + update) > 0
    return jnp.where(allowed | (cast_like(x, kink.rate) == 0) | jnp.isnan(update), update, -away)


def cost(x: Array, kink: Kink | None) -> Array | float:
    """Σ rate·|x − loc|."""
    if kink is None:
        return 0.0
    away = offset(x, kink)
    return (cast_like(x, kink.rate) * away * jnp.sign(away)).sum()
