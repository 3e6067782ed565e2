"""A loss plus a penalty."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.checks import NON_NEGATIVE
from jaxobj._core.display import name_of
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj.objectives.functions import as_objective, as_scalar
from jaxobj.objectives.objective import Objective, Terms
from jaxobj.objectives.observations import Likelihood
from jaxobj.priors.kinks import Kink, Kinks, scale_kinks
from jaxobj.priors.penalties import Penalty
from jaxobj.priors.prior import Prior


def regularized_objective(
    loss: Callable[..., Any],
    penalty: Callable[[PyTree], Any],
    alpha: ArrayLike,
    *,
    has_aux: bool = False,
) -> "RegularizedObjective":
    """A loss with a penalty: loss(params, *data) + alpha·penalty(params).

    Args:
        loss: Returns a scalar. It receives `sample_weight=` only if you pass one to the objective.
        penalty: `l2_penalty()`, `l1_penalty()` or any scalar function of the parameters.
        alpha: The weight of the penalty, a scalar.
        has_aux: Whether `loss` returns `(scalar, aux)`. Not needed if `loss` is a jaxobj objective.

    Returns:
        An objective: `objective(params, *data, sample_weight=None)` is a scalar to minimise, or
        with `has_aux` the pair `(scalar, aux)`.

    Examples:
        >>> from jaxobj import l2_penalty, mse
        >>> ridge = regularized_objective(lambda w, x, y: mse(w * x, y), l2_penalty(), alpha=0.5)
        >>> print(ridge(2.0, jnp.array([1.0, 2.0]), jnp.array([2.0, 3.0])))
        1.5
    """
    if isinstance(penalty, Prior):
        raise TypeError(
            "A prior is not a penalty: a log-density has the opposite sign. Use l2_penalty or "
            "l1_penalty, or map_objective(loglik, prior)."
        )
    return RegularizedObjective(loss, penalty, alpha, has_aux)


class RegularizedObjective(Objective):
    """A loss plus a weighted penalty."""

    def __init__(
        self, loss: Callable[..., Any], penalty: Callable[..., Any], alpha: ArrayLike, has_aux: bool
    ) -> None:
        self.loss = as_objective(loss, "loss", has_aux)
        self.penalty = as_pytree(penalty, "penalty")
        self.alpha = NON_NEGATIVE.parameter(alpha, "alpha")
        self.has_aux = has_aux or self.loss.has_aux
        if self.alpha.ndim:
            raise ValueError(f"alpha has shape {self.alpha.shape}. Pass one; use vmap for many.")

    def __repr__(self) -> str:
        parts = f"{self.loss!r}, {name_of(self.penalty)}, alpha={self.alpha!s}"
        return f"regularized_objective({parts})"

    @property
    def likelihood(self) -> Likelihood | None:
        return self.loss.likelihood

    @property
    def prior(self) -> Prior | None:
        return self.loss.prior

    @property
    def is_per_observation(self) -> bool:
        return self.loss.is_per_observation

    def regularizer(self, params: PyTree) -> Array:
        return self._penalized(jnp.asarray(self.loss.regularizer(params)), params, smooth=True)

    def split(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Terms, Any]:
        terms, aux = self.loss.split(params, data, sample_weight, kwargs, smooth=smooth)
        penalty = self._penalized(terms.penalty, params, smooth)
        return promote(terms._replace(penalty=penalty)), aux

    def kinks(self, params: PyTree) -> Kinks:
        inner = self.loss.kinks(params)
        if not isinstance(self.penalty, Penalty):
            return inner
        own = scale_kinks(self.penalty.kinks(params), NON_NEGATIVE.or_nan(self.alpha))
        return [_merge(a, b) if a and b else a or b for a, b in zip(inner, own, strict=True)]

    def _penalized(self, loss: Array, params: PyTree, smooth: bool) -> Array:
        penalty = self.penalty
        cost = (
            penalty.smooth_part(params)
            if smooth and isinstance(penalty, Penalty)
            else penalty(params)
        )
        loss, cost = promote((loss, as_scalar(cost, "penalty")))
        return loss + NON_NEGATIVE.or_nan(self.alpha.astype(loss.dtype)) * cost


def _merge(inner: Kink, own: Kink) -> Kink:
    if inner.loc is not None:
        raise ValueError("A leaf has L1 terms about two centres. Give it one, with select=.")
    return Kink(jnp.add(*promote((inner.rate, own.rate))), None)
