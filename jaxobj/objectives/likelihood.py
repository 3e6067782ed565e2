"""Maximum likelihood and maximum a posteriori objectives."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import promote
from jaxobj._core.display import name_of
from jaxobj._core.reduction import as_weights, weighted_sum
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import as_pytree
from jaxobj.objectives.objective import Objective, Terms
from jaxobj.objectives.observations import Likelihood
from jaxobj.priors.kinks import Kinks
from jaxobj.priors.prior import Prior, as_prior


def map_objective(
    loglik: Callable[..., Any], prior: Callable[[PyTree], Any], *, has_aux: bool = False
) -> "LikelihoodObjective":
    """The negative log posterior, −Σ sample_weight·loglik − prior(params).

    The objective treats the data that you pass as the whole data set. Its negative is then the log
    joint density, which is what an MCMC sampler needs. For minibatches, see `minibatch`.

    Args:
        loglik: `loglik(params, *data)` returns one log-probability for each observation, as an
            array with at least one axis.
        prior: `prior(params)` returns the scalar log p(params).
        has_aux: Whether `loglik` returns `(log_probs, aux)`.

    Returns:
        An objective: `objective(params, *data, sample_weight=None)` is a scalar to minimise, or
        with `has_aux` the pair `(scalar, aux)`.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior
        >>> objective = map_objective(
        ...     lambda mean, y: Normal(mean, 1.0).log_prob(y), gaussian_prior(scale=1.0)
        ... )
        >>> print(f"{objective(1.0, [1.0, 3.0]):.4f}")
        5.2568
    """
    if prior is None:
        raise TypeError("prior is None. For no prior use mle_objective(loglik).")
    return LikelihoodObjective(loglik, as_prior(prior), has_aux)


def mle_objective(loglik: Callable[..., Any], *, has_aux: bool = False) -> "LikelihoodObjective":
    """The negative log-likelihood, −Σ sample_weight·loglik: `map_objective` with a flat prior.

    Args:
        loglik: `loglik(params, *data)` returns one log-probability for each observation.
        has_aux: Whether `loglik` returns `(log_probs, aux)`.

    Returns:
        An objective: `objective(params, *data, sample_weight=None)` is a scalar to minimise, or
        with `has_aux` the pair `(scalar, aux)`.

    Examples:
        >>> from jaxobj import Bernoulli
        >>> objective = mle_objective(lambda z, y: Bernoulli(logits=z).log_prob(y))
        >>> print(f"{objective(0.0, [0, 1, 1]):.4f}")
        2.0794
    """
    return LikelihoodObjective(loglik, None, has_aux)


class LikelihoodObjective(Objective):
    """An MLE objective, or with a prior a MAP objective."""

    def __init__(self, loglik: Callable[..., Any], prior: Prior | None, has_aux: bool) -> None:
        if isinstance(loglik, Objective):
            raise TypeError(
                "loglik is already an objective, so its sign is reversed and a prior would be "
                "applied twice. Pass the log-likelihood itself, and add priors with first + second."
            )
        self.loglik = as_pytree(loglik, "loglik")
        self._prior = prior
        self.has_aux = has_aux

    def __repr__(self) -> str:
        if self.prior is None:
            return f"mle_objective({name_of(self.loglik)})"
        return f"map_objective({name_of(self.loglik)}, {self.prior!r})"

    @property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.loglik, self.has_aux)

    @property
    def prior(self) -> Prior | None:
        return self._prior

    @property
    def is_log_joint(self) -> bool:
        return True

    def regularizer(self, params: PyTree) -> Array | float:
        return 0.0 if self.prior is None else -self.prior.smooth_part(params)

    def split(
        self,
        params: PyTree,
        data: tuple[Any, ...],
        sample_weight: ArrayLike | None,
        kwargs: dict[str, Any],
        *,
        smooth: bool,
    ) -> tuple[Terms, Any]:
        log_probs, aux = self.log_probs(params, data, kwargs)
        nll = -weighted_sum(log_probs, as_weights(sample_weight, log_probs.shape))
        return Terms(*promote((nll, *self.prior_terms(params, kwargs, smooth)))), aux

    def prior_terms(
        self, params: PyTree, kwargs: dict[str, Any], smooth: bool
    ) -> tuple[Array, Array]:
        """Returns two scalars: the penalty and the constant."""
        zero = jnp.asarray(0.0)
        if self.prior is None:
            return zero, zero
        return (-self.prior.smooth_part(params), zero) if smooth else self.prior.split(params)

    def kinks(self, params: PyTree) -> Kinks:
        return super().kinks(params) if self.prior is None else self.prior.kinks(params)

    def log_probs(
        self, params: PyTree, data: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Array, Any]:
        return self.likelihood.log_probs(params, data, kwargs)
