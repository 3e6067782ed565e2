"""Entropies and divergences: one value for each element of a batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_array, as_float, promote, with_rank, working_dtype
from jaxobj._core.checks import NON_NEGATIVE, UNIT_INTERVAL, Range, fits
from jaxobj._core.types import ArrayLike
from jaxobj._special import tables
from jaxobj._special.exact import lost_to_rounding
from jaxobj.distributions.base import Distribution, check_observation
from jaxobj.distributions.empirical import Empirical
from jaxobj.distributions.registry import CROSS_ENTROPY, ENTROPY, JS, KL, Registry

_BASE = Range("positive and not 1", lambda x: (x > 0) & (x != 1) & (x < np.inf))


def self_information(p: Any, x: ArrayLike, *, base: ArrayLike | None = None) -> Array:
    """The self-information, or surprisal, of an observation: I(x) = −log p(x).

    Args:
        p: Any object with a `log_prob`.
        x: Observations, as for `log_prob`.
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        One value for each observation, with the shape of `p.log_prob(x)`.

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
    """The entropy, H(P) = E_P[−log P]. For a density it is the differential entropy.

    Args:
        p: A batch of distributions.
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        An array of shape `p.batch_shape`.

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
            "with -p.sample_and_log_prob(key, 10_000)[1].mean(0)."
        )
    return _in_base(value, base)


def cross_entropy(p: Distribution, q: Any, *, base: ArrayLike | None = None) -> Array:
    """The cross-entropy, H(P, Q) = E_P[−log Q]. The target comes first, as in the mathematics.

    Args:
        p: The target.
        q: The model. If `p` is an `Empirical`, this may be any object with a `log_prob`.
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        One value for each element of the common batch of `p` and `q`.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{cross_entropy(Normal(0.0, 1.0), Normal(1.0, 2.0)):.4f}")
        1.8621
    """
    return _in_base(_between(CROSS_ENTROPY, p, q), base)


def kl_divergence(p: Distribution, q: Distribution, *, base: ArrayLike | None = None) -> Array:
    """The Kullback-Leibler divergence, KL(P‖Q) = E_P[log P − log Q].

    It is never negative, and is 0 only when P = Q.

    Args:
        p: The target. An `Empirical` needs whole-number samples and a discrete, unbatched `q`.
        q: The model, over the same events.
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        One value for each element of the common batch of `p` and `q`.

    Examples:
        >>> from jaxobj import Normal
        >>> print(f"{kl_divergence(Normal(0.0, 1.001), Normal(0.0, 1.0)):.3e}")
        9.998e-07
    """
    return _in_base(_between(KL, p, q), base)


def js_divergence(
    p: Distribution, q: Distribution, *, weight: ArrayLike = 0.5, base: ArrayLike | None = None
) -> Array:
    """The Jensen-Shannon divergence, w·KL(P‖M) + (1 − w)·KL(Q‖M) with M = w·P + (1 − w)·Q.

    It is finite even where the supports differ.

    Args:
        p: A distribution over classes, or a `Bernoulli`.
        q: Another of the same kind.
        weight: The weight w of `p`, which broadcasts to the batch.
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        One value for each element of the common batch of `p` and `q`.

    Examples:
        >>> from jaxobj import Bernoulli
        >>> print(js_divergence(Bernoulli(probs=0.0), Bernoulli(probs=1.0), base=2))
        1.0
    """
    require_distribution(p, "p")
    require_distribution(q, "q")
    share, value = UNIT_INTERVAL.parameter(weight, "weight"), None
    if isinstance(p, Distribution) and isinstance(q, Distribution):
        p.check_pair(q)
        batch = jnp.broadcast_shapes(p.batch_shape, q.batch_shape)
        if not fits(share.shape, batch):
            raise ValueError(
                f"weight has shape {share.shape}, which does not broadcast to the batch, {batch}. "
                "Pass one number, or one for each pair."
            )
        share = with_rank(share.astype(working_dtype((p, q))), len(batch))
        value = JS(p, q, weight=UNIT_INTERVAL.or_nan(share))
    if value is None:
        raise TypeError(
            f"jaxobj has no closed form for js_divergence({_name(p)}, {_name(q)}). Pass two "
            "distributions over classes or two Bernoullis, or estimate it from the draws of "
            "each one's sample_and_log_prob, with their Mixture's log_prob."
        )
    return _in_base(value, base)


def mutual_information(joint: ArrayLike, *, base: ArrayLike | None = None) -> Array:
    """The mutual information of a table's row and column, Σ p(i, j)·log[p(i, j) / (p(i)·p(j))].

    It is never negative, and is accurate for a nearly independent table.

    Args:
        joint: Counts or probabilities, of shape (..., rows, columns).
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        An array of shape (...). It is NaN for an empty table, or one with a negative entry.

    Examples:
        >>> print(f"{mutual_information([[10_001, 9_999], [9_999, 10_001]]):.4e}")
        5.0000e-09
    """
    return _in_base(tables.mutual_information(*_as_table(joint)), base)


def conditional_entropy(joint: ArrayLike, *, base: ArrayLike | None = None) -> Array:
    """The entropy of a table's column given its row, −Σ p(i, j)·log[p(i, j) / p(i)].

    Args:
        joint: Counts or probabilities, of shape (..., rows, columns).
        base: The base of the logarithms. By default the result is in nats; 2 gives bits.

    Returns:
        An array of shape (...). It is NaN for an empty table, or one with a negative entry.

    Examples:
        >>> print(conditional_entropy([[1, 1], [2, 0]], base=2))
        0.5
    """
    return _in_base(tables.conditional_entropy(_as_table(joint)[0]), base)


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
    _require_same_events(p, q)
    value = quantity(p, q) if isinstance(p, Distribution) else None
    if value is None:
        raise TypeError(
            f"jaxobj has no closed form for {quantity.name}({_name(p)}, {_name(q)}). Estimate it "
            "from draws: with x, log_p = p.sample_and_log_prob(key, 10_000), the cross-entropy is "
            "-q.log_prob(x).mean(0), and the KL is (log_p - q.log_prob(x)).mean(0)."
        )
    return value


def _require_same_events(p: Any, q: Any) -> None:
    """Raises if only one distribution is over vectors, like a VAE prior without `Independent`."""
    if not all(isinstance(x, Distribution) for x in (p, q)) or isinstance(p, Empirical):
        return
    if bool(p.event_shape) != bool(q.event_shape):
        name, event = "q" if p.event_shape else "p", p.event_shape or q.event_shape
        raise TypeError(
            f"p is over events of shape {p.event_shape} but q of {q.event_shape}. Give {name} "
            f"parameters of shape {event} and wrap it in Independent, as in "
            f"Independent(Normal(jnp.zeros({event}), 1.0), {len(event)})."
        )


def _as_table(joint: ArrayLike) -> tuple[Array, Array | None]:
    """The table as floats, and what that has rounded away."""
    table = promote(as_float(joint, "joint"))
    if table.ndim < 2 or 0 in table.shape[-2:]:
        raise ValueError(
            f"joint has shape {table.shape}, but must hold a table on its last two axes. Count "
            "pairs of labels into one first, as pandas.crosstab does."
        )
    return NON_NEGATIVE.or_nan(table), lost_to_rounding(joint, table, "joint")


def _in_base(nats: Array, base: ArrayLike | None) -> Array:
    if base is None:
        return nats
    return nats / jnp.log(_BASE.or_nan(_BASE.parameter(base, "base").astype(nats.dtype)))


def _name(p: Any) -> str:
    package = "" if isinstance(p, Distribution) else type(p).__module__.partition(".")[0] + "."
    return package + type(p).__name__
