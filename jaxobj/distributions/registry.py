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

    _edits = 0  # A rule may call other rules, so any new rule invalidates all compiled ones.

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
        if not all(isinstance(q, Distribution) for q in others):  # It may not be a pytree.
            return rule(p, *others, **settings)
        return _apply(rule, Registry._edits, (p, *others), settings)


ENTROPY = Registry("entropy")
CROSS_ENTROPY = Registry("cross_entropy")
KL = Registry("kl_divergence")
JS = Registry("js_divergence")
"""Its rules also take the keyword `weight`, an array that broadcasts to the batch."""


def register_entropy(kind: type) -> Callable[[_Rule], _Rule]:
    """Registers a formula for the entropy, H(P) = E_P[−log P].

    Args:
        kind: The class of the distribution.

    Returns:
        A decorator for `rule(p)`. The rule is called, and must return, as for `register_kl`.
    """
    return ENTROPY.register(kind)


def register_cross_entropy(p: type, q: type) -> Callable[[_Rule], _Rule]:
    """Registers a formula for the cross-entropy, H(P, Q) = E_P[−log Q].

    Without one, the cross-entropy is the entropy plus the KL.

    Args:
        p: The class of the first distribution.
        q: The class of the second.

    Returns:
        A decorator for `rule(p, q)`. The rule is called, and must return, as for `register_kl`.
    """
    return CROSS_ENTROPY.register(p, q)


def register_kl(p: type, q: type) -> Callable[[_Rule], _Rule]:
    """Registers a formula for KL(P‖Q) = E_P[log P − log Q], for any two families.

    The rule applies to subclasses too. If several rules match, the most specific class of `p`
    decides, and then that of `q`. The solvers derive a family's Fisher matrix from the KL between
    two of its members.

    Args:
        p: The class of the first distribution.
        q: The class of the second.

    Returns:
        A decorator for `rule(p, q)`. The rule is called under `jit`, on two distributions that are
        checked and `aligned` with each other. It must return an array of their broadcast batch
        shape, or `None` if this pair has no closed form.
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
