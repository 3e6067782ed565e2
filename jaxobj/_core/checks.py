"""Input checks. A mistake raises an error while tracing, or gives NaN if it is an array value."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, as_float
from jaxobj._core.types import ArrayLike, Shape


class Range(NamedTuple):
    """The values that a parameter may take.

    Attributes:
        description: Completes the error message "scale must be ...".
        contains: An elementwise function that is True for a valid value.
    """

    description: str
    contains: Callable[[Any], Any]

    def parameter(self, x: ArrayLike, name: str, advice: str = "") -> Array:
        """Converts a parameter, and raises if it is a Python or NumPy scalar that is out of range.

        Args:
            x: The parameter, of any shape.
            name: What the error message calls it.
            advice: A sentence to add to the error message.

        Returns:
            A float array with the shape of `x`. Its entries are not checked: use `or_nan` for that.
        """
        array = as_float(x, name)
        if not isinstance(x, Array) and array.ndim == 0 and not self.contains(x):
            raise ValueError(f"{name} must be {self.description}, but is {x}. {advice}".strip())
        return array

    def or_nan(self, x: Array) -> Array:
        """Returns `x`, with NaN for each entry that is out of range and for its gradient."""
        return x * jnp.where(self.contains(x), 1, jnp.nan).astype(x.dtype)


POSITIVE = Range("positive and finite", lambda x: (x > 0) & (x < np.inf))
"""The `Range` 0 < x < ∞."""
NON_NEGATIVE = Range("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
"""The `Range` 0 ≤ x < ∞."""
UNIT_INTERVAL = Range("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
"""The `Range` 0 ≤ x ≤ 1."""


def exactly_one(owner: str, **options: Any) -> None:
    """Raises unless exactly one of the options is given."""
    given = sum(value is not None for value in options.values())
    if given != 1:
        names = " or ".join(f"{name}=" for name in options)
        raise TypeError(f"{owner} takes exactly one of {names}, but got {given}.")


def value_or_log(
    owner: str, name: str, value: ArrayLike | None, log: ArrayLike | None, allowed: Range = POSITIVE
) -> tuple[Array | None, Array | None]:
    """Converts a parameter that the user passes either as `name` or as `log_name`.

    Args:
        owner: The family's name, for error messages.
        name: The parameter's name, such as "scale".
        value: The parameter, or `None`.
        log: Its logarithm, or `None`. Exactly one of the two must be given.
        allowed: The valid range of `value`.

    Returns:
        The pair `(value, log)`. One is a float array with the shape given, and the other is `None`.
    """
    exactly_one(owner, **{name: value, f"log_{name}": log})
    if value is None:
        assert log is not None
        return None, as_float(log, f"log_{name}")
    return allowed.parameter(value, name, f"Pass an unconstrained number as log_{name}=."), None


def whole_number(x: Any, name: str, least: int) -> int:
    """Checks a size, which must be known while tracing."""
    if isinstance(x, bool) or not isinstance(x, int | np.integer):
        raise TypeError(f"{name} must be a Python int (static under jit), but is {x!r}.")
    if x < least:
        raise ValueError(f"{name} must be at least {least}, but is {x}.")
    return int(x)


def as_key(key: Any, name: str) -> Array:
    """Checks a random key."""
    if isinstance(key, int | np.integer):
        raise TypeError(f"{name} is a seed, not a key. Pass jax.random.key({key}).")
    return key


def require_one_index(named: Mapping[str, Any]) -> None:
    """pandas matches rows by label, and arrays by position. Raises if the two would differ."""
    first: dict[int, tuple[str, Any]] = {}
    for name, leaf in named.items():
        if hasattr(leaf, "iloc"):
            other, index = first.setdefault(len(leaf), (name, leaf.index))
            if not index.equals(leaf.index):
                raise ValueError(
                    f"{other} and {name} have different pandas indexes, so their rows may not "
                    "belong together. Align them, as with y.loc[x.index], or pass .to_numpy() to "
                    "pair the rows by position."
                )


def fits(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def common_shape(shapes: dict[str, Shape]) -> Shape:
    """The one of the named shapes to which all the others broadcast."""
    for candidate in shapes.values():
        if all(fits(shape, candidate) for shape in shapes.values()):
            return candidate
    found = " but ".join(f"{name} has shape {shape}" for name, shape in shapes.items() if shape)
    try:
        outer = np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"{found}, which do not broadcast. Check that they hold the same rows, on one axis."
        ) from None
    raise ValueError(
        f"{found}, which would broadcast to {outer}. Drop a stray axis of size 1 with x[..., 0], "
        "or add one with x[..., None]. For every pairing, use jnp.broadcast_to."
    )


def class_mask(where: ArrayLike | None, shape: Shape) -> Array | None:
    """Converts the mask of possible classes, which must broadcast to `shape`."""
    if where is None:
        return None
    mask = as_array(where, "where")
    if jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(
            "where must hold bools, True for a possible class, but holds floats. Pass mask > 0, "
            "or add an additive mask (0 and -inf) to the logits."
        )
    if not fits(mask.shape, shape):
        raise ValueError(
            f"where has shape {mask.shape}, which does not broadcast to {shape}. It marks classes, "
            "on the last axis; to leave out whole rows use sample_weight."
        )
    return mask.astype(bool)


def is_concrete(tree: Any) -> bool:
    """Whether the values are known now, outside every JAX transformation."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))  # pyright: ignore[reportAttributeAccessIssue]
