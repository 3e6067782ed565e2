"""Ways to give an accurate value an accurate derivative.

Automatic differentiation of a stable formula is seldom stable itself, and never as fast as the
closed form. These helpers attach derivatives by `custom_jvp`, so every mode and order works.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxobj._core.programs import zero_with_derivative_one

constant = lax.stop_gradient


def with_slopes(value: Array, *terms: tuple[Array, Any], where: Array | None = None) -> Array:
    """Gives a value a closed-form derivative: d(value) = Σ slope·d(argument).

    Higher derivatives come from differentiating the slopes, and never the value. XLA drops the
    slopes that no caller asks for.

    Args:
        value: The result, computed in any way.
        *terms: Pairs `(argument, slope)`, where `slope` is the partial derivative of the value in
            that argument. A pair that has one more axis than the value is summed over it.
        where: The derivative is 0 where this is false.

    Returns:
        `value`, unchanged.

    Examples:
        >>> def log1p(x):
        ...     return with_slopes(jnp.log1p(x), (x, 1 / (1 + x)))
        >>> print(jax.grad(log1p)(3.0))
        0.25
    """
    arguments, slopes = zip(*terms, strict=True)
    if where is not None:
        slopes = tuple(jnp.where(where, slope, 0) for slope in slopes)
    return _with_slopes(constant(value), arguments, slopes)


def refined(plain: Array, accurate: Array) -> Array:
    """Of two formulas for one quantity, the value of the second and derivatives of the first."""
    return with_slopes(accurate, (plain, jnp.ones_like(accurate)))


def refuse_derivative(x: Array, message: str) -> Array:
    """Marks a value that has no derivative.

    Args:
        x: An array of any shape.
        message: The text of the `TypeError` that a gradient through the result raises, unless
            `stop_gradient` discards that gradient.

    Returns:
        `x`, unchanged.
    """
    return jnp.asarray(_refusing(x, message))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _refusing(x: Array, message: str) -> Array:
    return x


def _refuse(message: str, _: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise TypeError(message)
    return (None,)


_refusing.defvjp(lambda x, _: (x.value, None), _refuse, symbolic_zeros=True)


def derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The derivative of an elementwise function."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


class Jacobian(NamedTuple):
    """A function's results at one point, and products with its Jacobian J there."""

    value: Any
    push: Callable[[Any], Any]  # J·v
    pull: Callable[[Any], Any]  # Jᵀ·u
    aux: Any


def jacobian(function: Callable[[Any], Any], x: Any, has_aux: bool = False) -> Jacobian:
    """Unlike `jax.linearize` this transposes reverse mode, so a `custom_vjp` may be inside."""
    with_aux = function if has_aux else lambda x: (function(x), None)
    value, pull, aux = jax.vjp(with_aux, x, has_aux=True)
    push = jax.linear_transpose(pull, value)
    return Jacobian(value, lambda v: push((v,))[0], lambda u: pull(u)[0], aux)


def times(weight: Array, value: Array) -> Array:
    """weight·value, where a zero weight removes even an infinite or NaN value."""
    absent = weight == 0
    usable = jnp.where(absent & ~jnp.isfinite(value), 0, value)
    return with_slopes(weight * usable, (weight, usable), (value, weight))


@jax.custom_jvp
def divide(a: Array, b: Array) -> Array:
    """a / b, with a derivative that is finite wherever the true one is.

    JAX's own derivative squares `b`, which overflows or underflows float32 beyond 1e±19.

    Args:
        a: The numerator.
        b: The denominator, which broadcasts against `a`.

    Returns:
        The quotient, in their broadcast shape.
    """
    return a / b


@functools.partial(divide.defjvp, symbolic_zeros=True)
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    a, b = primals
    quotient, inverse = divide(a, b), reciprocal(b)
    return quotient, _linear(quotient, (inverse, -quotient * inverse), tangents)


def reciprocal(x: Array) -> Array:
    """1 / x, with the derivative of `divide`.

    Args:
        x: An array of any shape.

    Returns:
        An array of that shape.
    """
    return divide(jnp.ones_like(x), x)


def divide_or_zero(a: Array, b: Array) -> Array:
    """a / b, and 0 with zero gradient where `b` is 0."""
    return jnp.where(b == 0, 0, divide(a, jnp.where(b == 0, 1, b)))


@jax.custom_jvp
def _with_slopes(value: Array, arguments: tuple[Array, ...], slopes: tuple[Array, ...]) -> Array:
    return value


@jax.custom_jvp
def _with_kept_slopes(
    value: Array, arguments: tuple[Array, ...], slopes: tuple[Array, ...]
) -> Array:
    """The same, but its body has the right derivative too, at no cost once it is compiled.

    Before 0.12, JAX replaces a `custom_jvp` by its body when it differentiates a `scan`. A second
    derivative through a user's loop would then silently lose these terms.
    """
    linear = _linear(value, constant(slopes), arguments)
    return value + zero_with_derivative_one(linear.astype(value.dtype))


def _with_slopes_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    value = (_with_kept_slopes if jax.__version_info__ < (0, 12) else _with_slopes)(*primals)
    return value, _linear(value, primals[2], tangents[1])


_with_slopes.defjvp(_with_slopes_jvp, symbolic_zeros=True)
_with_kept_slopes.defjvp(_with_slopes_jvp, symbolic_zeros=True)


def _linear(value: Array, slopes: tuple[Array, ...], tangents: tuple[Any, ...]) -> Any:
    # Skipping absent tangents keeps an unused, infinite derivative from making 0·inf.
    pairs = zip(slopes, tangents, strict=True)
    terms = [slope * t for slope, t in pairs if not isinstance(t, SymbolicZero)]
    if not terms:
        return zero_from_primal(value, symbolic_zeros=True)
    terms = [term.sum(-1) if term.ndim > value.ndim else term for term in terms]
    # The factor gives the tangent the value's shape and sharding.
    return functools.reduce(operator.add, terms) * jnp.ones_like(value)
