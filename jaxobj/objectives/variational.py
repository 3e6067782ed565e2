"""The negative ELBO of a Gaussian posterior with independent entries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import cast_like, promote
from jaxobj._core.checks import as_key, fits, whole_number
from jaxobj._core.display import name_of
from jaxobj._core.trees import floating, merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._core.value import Value
from jaxobj.distributions.normal import Normal
from jaxobj.information import entropy, kl_divergence
from jaxobj.objectives.likelihood import LikelihoodObjective, map_objective
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.observations import Likelihood
from jaxobj.priors.kinks import Kinks
from jaxobj.priors.prior import Moments
from jaxobj.priors.terms import add_up


def variational_objective(
    loglik: Callable[..., Any],
    prior: Callable[[PyTree], Any],
    *,
    num_samples: int = 1,
    has_aux: bool = False,
) -> "VariationalObjective":
    """The negative ELBO, E_q[−Σ sample_weight·loglik] + KL(q‖prior), of a mean-field Gaussian q.

    Call it as `objective({"loc": params, "log_scale": like_params}, *data, key=key)`, where
    `like_params` is a tree with the structure of `params`. Like a MAP objective it is summed over
    the data, so `minibatch` and `fit.train` scale it in the same way. Its negative is a lower bound
    on log p(data). The KL is exact for a Gaussian prior, and is otherwise estimated from the draws.
    A leaf that the prior does not select has a flat prior.

    Args:
        loglik: As for `map_objective`. If it takes `key=`, for example for dropout, it gets a
            different key for each draw of the parameters.
        prior: The prior over the model's parameters.
        num_samples: The number of draws of the parameters that each call averages over.
        has_aux: Whether `loglik` returns `(log_probs, aux)`. The first draw's aux is returned.

    Returns:
        An objective whose `terms` are the expected negative log-likelihood and the KL.

    Examples:
        >>> from jaxobj import gaussian_prior
        >>> objective = variational_objective(
        ...     lambda mean, y: Normal(mean, 1.0).log_prob(y), gaussian_prior(scale=1.0)
        ... )
        >>> terms = objective.terms({"loc": 2.0, "log_scale": 0.0}, [1.0], key=jax.random.key(0))
        >>> print(terms.penalty)
        2.0
    """
    joint = map_objective(loglik, prior, has_aux=has_aux)
    expected = _ExpectedLogLikelihood(joint.likelihood, whole_number(num_samples, "num_samples", 1))
    return VariationalObjective(expected, joint.prior, has_aux)


class _ExpectedLogLikelihood(Value):
    """Each observation's log-probability, averaged over draws of the parameters."""

    static_fields = ("num_samples",)

    def __init__(self, likelihood: Likelihood, num_samples: int) -> None:
        self.likelihood = likelihood
        self.num_samples = num_samples

    def __call__(self, params: PyTree, *data: Any, key: Array | None = None, **kwargs: Any) -> Any:
        def log_probs_at(params: PyTree, key: Array) -> tuple[Array, Any]:
            try:
                return self.likelihood.log_probs(params, data, kwargs | {"key": key})
            except TypeError as error:  # A signature would not show what **kwargs is passed on to.
                if "argument 'key'" not in str(error):
                    raise
            return self.likelihood.log_probs(params, data, kwargs)

        log_probs, aux = self.over_draws(log_probs_at, params, key)
        mean = promote(log_probs).mean(0)
        return (mean, jax.tree.map(lambda x: x[0], aux)) if self.likelihood.has_aux else mean

    def over_draws(self, function: Callable[..., Any], params: PyTree, key: Any) -> Any:
        """`function(draw, key)` at each draw, stacked."""
        if key is None:
            raise TypeError(
                "A variational objective draws its parameters, so it needs key=. fit.train hands "
                "it a fresh one at each step, if it is given a key itself."
            )
        factors = _factors(params)

        def at_draw(key: Array) -> Any:
            *keys, own = jax.random.split(key, len(factors) + 1)
            draws = [q.sample(x) for q, x in zip(factors, keys, strict=True)]
            return function(merged(draws, params["loc"]), own)

        return jax.vmap(at_draw)(jax.random.split(as_key(key, "key"), self.num_samples))


class VariationalObjective(LikelihoodObjective):
    """A MAP objective averaged over a Gaussian, minus that Gaussian's entropy."""

    loglik: Any

    def __repr__(self) -> str:
        return f"variational_objective({name_of(self.loglik.likelihood.loglik)}, {self.prior!r})"

    def prior_terms(
        self, params: PyTree, kwargs: dict[str, Any], smooth: bool
    ) -> tuple[Array, Array]:
        assert self.prior is not None
        factors, moments = _factors(params), self.prior.moments(params["loc"])
        if moments is None:
            split, key = self.prior.split, kwargs.get("key")
            costs, constants = self.loglik.over_draws(lambda x, _: split(x), params, key)
            return add_up([costs.mean(), *(-entropy(q).sum() for q in factors)]), constants.mean()
        moments = [x for x, fitted in zip(moments, floating(params["loc"]), strict=True) if fitted]
        divergence = add_up(map(_divergence, factors, moments))
        return divergence, jnp.zeros_like(divergence)

    def kinks(self, params: PyTree) -> Kinks:
        return Objective.kinks(self, params)  # An average over a Gaussian has none.


def _factors(params: PyTree) -> list[Normal]:
    """The posterior of each fitted leaf."""
    if not isinstance(params, dict) or params.keys() != {"loc", "log_scale"}:
        raise TypeError(
            'A variational objective takes {"loc": params, "log_scale": like_params}. Start the '
            "second from jax.tree.map(lambda x: jnp.full_like(x, -5.0), params)."
        )
    locs, scales = (trainable(params[name]) for name in ("loc", "log_scale"))
    pairs = list(zip(jax.tree.leaves(locs), jax.tree.leaves(scales), strict=False))
    alike = jax.tree.structure(locs) == jax.tree.structure(scales)
    if not alike or not all(fits(scale.shape, loc.shape) for loc, scale in pairs):
        shapes = [jax.tree.map(jnp.shape, x) for x in (scales, locs)]
        raise ValueError(
            "log_scale has the shapes {} but loc has {}. Give each floating-point leaf of loc a "
            "floating-point log_scale of its shape.".format(*shapes)
        )
    return [Normal(loc, log_scale=scale) for loc, scale in pairs]


def _divergence(q: Normal, moments: Moments | None) -> Array:
    """The KL to a Gaussian. Where its precision is 0, the prior has density 1."""
    if moments is None:
        return -entropy(q).sum()
    like = promote(q.loc)
    loc, precision = (cast_like(like, jnp.asarray(0.0 if x is None else x)) for x in moments)
    prior = Normal(loc, log_scale=-0.5 * jnp.log(jnp.where(precision == 0, 1, precision)))
    return jnp.where(precision == 0, -entropy(q), kl_divergence(q, prior)).sum()
