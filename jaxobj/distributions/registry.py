"""The closed forms: an entropy for a class, and a cross-entropy or divergence for a pair."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxobj._core.arrays import working_dtype
from jaxobj.distributions.base import Distribution, laid_out

Rule = Callable[..., Array | None]
_Rule = TypeVar("_Rule", bound=Rule)


class Registry:
    """The formulas for one quantity, by the classes of its distributions."""

    _edits = 0  # A rule may call other rules, so any edit outdates all that was compiled.

    def __init__(self, name: str) -> None:
        self.name = name
        self._rules: dict[tuple[type, ...], Rule] = {}

    def register(self, *kinds: type) -> Callable[[_Rule], _Rule]:
        """A decorator that makes a function the rule for these classes and their subclasses."""
        if not all(isinstance(kind, type) for kind in kinds):
            raise TypeError(f"A {self.name} is registered for classes, but got {kinds}.")

        def decorate(rule: _Rule) -> _Rule:
            self._rules[kinds] = rule
            Registry._edits += 1
            return rule

        return decorate

    def __call__(self, p: Distribution, *others: Any, **settings: Array) -> Array | None:
        """The quantity, or `None` if it has no closed form."""
        lineages = itertools.product(*(type(x).__mro__ for x in (p, *others)))
        rule = next((self._rules[kinds] for kinds in lineages if kinds in self._rules), None)
        if rule is None:
            return None
        for q in others:
            p.check_pair(q)
        if not all(isinstance(q, Distribution) for q in others):  # It may be no pytree.
            return rule(p, *others, **settings)
        return _apply(rule, Registry._edits, (p, *others), settings)


ENTROPY = Registry("entropy")
CROSS_ENTROPY = Registry("cross_entropy")
KL = Registry("kl_divergence")
JS = Registry("js_divergence")
"""Its rules also take the keyword `weight`, an array that broadcasts to the batch."""


def register_entropy(kind: type) -> Callable[[_Rule], _Rule]:
    """Decorates `rule(p)`, the entropy of a family, as `register_kl` does a KL."""
    return ENTROPY.register(kind)


def register_cross_entropy(p: type, q: type) -> Callable[[_Rule], _Rule]:
    """Decorates `rule(p, q)`, the cross-entropy of two families, as `register_kl` does a KL."""
    return CROSS_ENTROPY.register(p, q)


def register_kl(p: type, q: type) -> Callable[[_Rule], _Rule]:
    """Decorates `rule(p, q)`, the KL between any two families, built in or not.

    The rule is compiled, and gets a checked pair, `aligned` with each other. It returns a value
    for each element of the batch, or `None` if this pair has no closed form. It serves subclasses
    too; the nearest class of `p` decides, and then that of `q`. A family's KL with itself gives
    solvers its Fisher matrix.
    """
    return KL.register(p, q)


@jax.jit(static_argnums=(0, 1))
def _apply(
    rule: Rule, edits: int, operands: tuple[Distribution, ...], settings: dict[str, Array]
) -> Array | None:
    dtype, rank = working_dtype(operands), max(len(x.batch_shape) for x in operands)
    operands = tuple(x.aligned(dtype, rank) for x in operands)
    return laid_out(lambda *x: rule(*x[:-1], **x[-1]), operands, settings)


@register_cross_entropy(Distribution, Distribution)
def _entropy_plus_kl(p: Distribution, q: Distribution) -> Array | None:
    """The cross-entropy of any pair that has no rule of its own."""
    divergence = KL(p, q)
    entropy = None if divergence is None else ENTROPY(p)
    return None if entropy is None or divergence is None else entropy + divergence
