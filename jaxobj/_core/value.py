"""The base of the library's immutable pytrees."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax


class Value:
    """An immutable pytree whose children are the attributes that `__init__` sets.

    JAX rebuilds pytrees around leaves that are not numbers (`in_axes`, shapes, `None`), so
    rebuilding bypasses `__init__` and its checks. Values hash by identity, which lets the
    callable ones be handed to `jax.jit`.
    """

    static_fields: ClassVar[tuple[str, ...]] = ()
    """Attributes that are structure, not numbers. They must be hashable."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable. Build a new one.")
        vars(self)[name] = value

    def __repr__(self) -> str:
        shown = ((name, x) for name, x in vars(self).items() if x is not None and name[0] != "_")
        fields = (f"{name}={value!r}" for name, value in shown)
        return f"{type(self).__name__}({', '.join(fields)})"

    def _flatten(self) -> tuple[Any, Any]:
        fields = vars(self)
        names = tuple(sorted(fields.keys() - self.static_fields))
        children = [(jax.tree_util.GetAttrKey(name), fields[name]) for name in names]
        return children, (names, tuple(getattr(self, name) for name in self.static_fields))

    @classmethod
    def _unflatten(cls, structure: Any, children: Iterable[Any]) -> Self:
        names, static = structure
        value = object.__new__(cls)
        vars(value).update(zip(names + cls.static_fields, (*children, *static), strict=True))
        return value


def as_pytree(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Makes a plain function a pytree without leaves, so that a `Value` can hold it."""
    if not callable(function):
        raise TypeError(
            f"{name} must be a function, not {type(function).__name__}. "
            "Pass the function itself, without calling it."
        )
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function
