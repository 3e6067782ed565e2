"""Lets the solver see the distributions that a user's function scores its data with.

`Laplace(x @ w, 1.0).log_prob(y)` returns a plain array, which does not show its kinks. So while
the solver traces the function, `log_prob` reports to it. Nothing is set outside that trace.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from jax import Array

Listener = Callable[[Any, Any, Callable[[Any], Array]], Array]
"""Takes a distribution, observations and its `log_prob`, and returns the result to use."""

_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Hands the listener each call of `log_prob`, in this thread, of a family that has a kink."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def reported(q: Any, x: Any, log_prob: Callable[[Any], Array]) -> Array:
    """`log_prob(x)`, by way of the listener if there is one."""
    listener = _LISTENER.get()
    if listener is None:
        return log_prob(x)
    with listening(None):  # A composed family's parts are not reported again.
        return log_prob(x) if _kink.eval_shape(q) is None else listener(q, x, log_prob)


@jax.jit
def _kink(q: Any) -> Any:
    return q.kink
