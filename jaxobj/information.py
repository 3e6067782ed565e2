"""Self-information, entropy, cross-entropy and KL: one value for each element of a batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, promote
from jaxobj._core.checks import Range
from jaxobj._core.types import ArrayLike
from jaxobj.distributions.base import Distribution, check_observation
from jaxobj.distributions.registry import (
    CROSS_ENTROPY,
    ENTROPY,
    KL,
    Registry,
)

_BASE = Range("positive and not 1", lambda x: (x > 0) & (x != 1) & (x < np.inf))


def self_information(p: Any, x: ArrayLike, *, base: ArrayLike | None = None) -> Array:
    """I(x) = −log p(x), in nats; `base=2` gives bits.

    `p` is any object with a `log_prob`.

    Examples:
        >>> from jaxobj import Bernoulli
        >>> print(f"{self_information(Bernoulli(probs=0.25), 1, base=2):.1f}")
        2.0
    """
    require_distribution(p, "the distribution")
    if not isinstance(p, Distribution):
        x = as_array(x, "the observation")
        if hasattr(p, "batch_shape") and hasattr(p, "event_shape"):
            check_observation(p, x.shape)
    return _in_base(-promote(as_array(p.log_prob(x), "log_prob's result")), base)


def entropy(p: Distribution, *, base: ArrayLike | None = None) -> Array:
    """H(P) = E_P[−log P]. For a density it is the differential entropy.

    Examples:
        >>> from jaxobj import Categorical
        >>> print(f"{entropy(Categorical(probs=[0.5, 0.25, 0.25]), base=2):.1f}")
        1.5
    """
    require_distribution(p, "p")
    value = ENTROPY(p) if isinstance(p, Distribution) else None
    if value is None:
        raise TypeError(
            f"jaxobj has no closed form for the entropy of {_name(p)}. Estimate it from draws, "
            "with cross_entropy(Empirical(draws_from_p), p)."
        )
    return _in_base(value, base)


def cross_entropy(p: Distribution, q: Any, *, base: ArrayLike | None = None) -> Array:
    """H(P, Q) = E_P[−log Q]. The target comes first, as in the mathematics.

    With an `Empirical` target, `q` is any object with a `log_prob`.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{cross_entropy(Normal(0.0, 1.0), Normal(1.0, 2.0)):.4f}")
        1.8621
    """
    return _in_base(_between(CROSS_ENTROPY, p, q), base)


def kl_divergence(p: Distribution, q: Distribution, *, base: ArrayLike | None = None) -> Array:
    """KL(P‖Q) = E_P[log P − log Q]. It is never negative, and is 0 only when P = Q.

    An `Empirical` `p` needs whole-number samples and a discrete, unbatched `q`.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{kl_divergence(Normal(0.0, 1.001), Normal(0.0, 1.0)):.3e}")
        9.998e-07
    """
    return _in_base(_between(KL, p, q), base)


def require_distribution(candidate: Any, name: str) -> None:
    """Raises unless `candidate` has a `log_prob`."""
    if isinstance(candidate, type):
        raise TypeError(f"{name} is the class {candidate.__name__}. Call it with its parameters.")
    if not hasattr(candidate, "log_prob"):
        raise TypeError(
            f"{name} must have a log_prob, but is a bare {type(candidate).__name__}. Does it hold "
            "logits or probabilities? Say which, with Categorical(logits=...) or "
            "Categorical(probs=...). For class numbers as a target use OneHot(labels, num_classes)."
        )


def _between(quantity: Registry, p: Any, q: Any) -> Array:
    require_distribution(p, "p")
    require_distribution(q, "q")
    value = quantity(p, q) if isinstance(p, Distribution) else None
    if value is None:
        raise TypeError(
            f"jaxobj has no closed form for {quantity.name}({_name(p)}, {_name(q)}). The way out "
            "is cross_entropy(Empirical(draws_from_p), q), which works for every q; the KL is "
            "that less p's entropy, and has the same gradient in q."
        )
    return value


def _in_base(nats: Array, base: ArrayLike | None) -> Array:
    if base is None:
        return nats
    return nats / jnp.log(_BASE.or_nan(_BASE.parameter(base, "base").astype(nats.dtype)))


def _name(p: Any) -> str:
    package = "" if isinstance(p, Distribution) else type(p).__module__.partition(".")[0] + "."
    return package + type(p).__name__
