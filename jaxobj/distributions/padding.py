"""Safe replacements for observations of zero weight, for distributions from outside jaxobj.

Their gradient may be NaN outside their support, and a zero weight does not remove a NaN.
"""

import contextlib
import inspect
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import is_float, with_rank
from jaxobj._core.checks import fits, is_concrete
from jaxobj._core.derivatives import constant
from jaxobj.distributions.base import Distribution

_GUESSES = np.outer(10.0 ** np.array([0, -1, 1, -2, 2, 3, 4, 6, 9]), [1, -1, 0.5, -0.5]).ravel()


def is_built_in(q: Any) -> bool:
    """Whether `q` consists only of jaxobj's families, whose gradients are safe at any input."""
    if not type(q).__module__.startswith("jaxobj."):
        return False
    return all(is_built_in(x) for x in vars(q).values() if isinstance(x, Distribution))


def replace_padding(q: Any, x: Array, kept: Array) -> Array:
    """`x`, with a point of each row's own support where `kept` is False.

    `kept` has the shape of `q.log_prob(x)`. Padding that the kept observations read, as under an
    autoregressive `q`, stays as it is.
    """
    events = len(q.event_shape) if hasattr(q, "event_shape") else max(x.ndim - kept.ndim, 0)
    event, axes = x.shape[x.ndim - events :], tuple(range(-events, 0))
    if not kept.size or x.dtype == bool or not fits(x.shape, kept.shape + event):
        return x
    x = jnp.broadcast_to(x, kept.shape + event)

    def choose(mask: Array, first: Array, second: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, axes), first, with_rank(second, x.ndim))

    def scores(points: Array) -> Array:
        with warnings.catch_warnings(action="ignore"):  # NumPyro warns of each point that fails.
            return constant(q.log_prob(points))

    def unread(points: Array) -> Array:
        return (~kept | jnp.isclose(scores(points), given, 1e-5, 1e-6, equal_nan=True)).all()

    def usable(points: Array) -> Array:
        return stays | jnp.isfinite(scores(points))

    # At the edge of a support, a finite log-probability may have a NaN gradient. So replace valid
    # float padding too. Setting it to NaN shows whether it is read, even with a coefficient of 0.
    given = scores(x)
    edges = unread(choose(kept, x, jnp.full_like(x, jnp.nan))) if is_float(x) else jnp.array(False)
    stays = kept | (jnp.isfinite(given) & ~edges)

    def search(points: Array) -> Array:
        """Rows have supports of their own, so try q's draws, the padding, and round numbers."""
        for guess in (*_draws(q), x):
            points = choose(usable(points), points, guess.astype(x.dtype))

        def attempt(points: Array, guess: Array) -> tuple[Array, None]:
            return choose(usable(points), points, guess), None

        guesses = _GUESSES if is_float(x) else np.array([0, 1])
        return constant(lax.scan(attempt, points, jnp.asarray(guesses, x.dtype))[0])

    real = x[jnp.unravel_index(jnp.argmax(kept), kept.shape)]
    points = constant(choose(stays, x, jnp.where(kept.any(), real, jnp.ones_like(real))))
    found = usable(points).all()
    if is_concrete(found):
        points = points if found else search(points)
    else:
        points = lax.cond(found, lambda points: points, search, points)
    return choose(stays | ~unread(points), x, constant(points))


def _draws(q: Any) -> list[Array]:
    """A draw from `q`, if it has a sampler that takes a JAX key."""
    names = inspect.signature(q.sample).parameters if hasattr(q, "sample") else {}
    for name in {"key", "seed"}.intersection(names):
        with contextlib.suppress(NotImplementedError):
            return [constant(q.sample(**{name: jax.random.key(0)}))]
    return []
