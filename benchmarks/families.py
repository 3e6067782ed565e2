"""Each family's mean NLL on a million observations, beside the fastest of its peers."""

import sys
from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import optax
from jax.scipy import stats

import jaxobj
from benchmarks.timing import beside_fastest, heading, ms, row

SIZE = 2**20
UNCHECKED: dict[str, Any] = {"validate_args": False}

# Each function takes a linear predictor z and the data. jaxobj's is first.
FAMILIES: dict[str, tuple[Callable[..., np.ndarray], dict[str, Callable[..., Any]]]] = {
    "Bernoulli": (
        lambda rng: rng.integers(0, 2, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Bernoulli(logits=z).log_prob(y),
            "optax": lambda z, y: -optax.sigmoid_binary_cross_entropy(z, y),
            "distrax": lambda z, y: distrax.Bernoulli(logits=z).log_prob(y),
            "NumPyro": lambda z, y: numpyro.BernoulliLogits(z, **UNCHECKED).log_prob(y),
        },
    ),
    "Normal": (
        lambda rng: rng.normal(size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Normal(z, 0.7).log_prob(y),
            "jax.scipy": lambda z, y: stats.norm.logpdf(y, z, 0.7),
            "distrax": lambda z, y: distrax.Normal(z, 0.7).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Normal(z, 0.7, **UNCHECKED).log_prob(y),
        },
    ),
    "Laplace": (
        lambda rng: rng.laplace(size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Laplace(z, 0.7).log_prob(y),
            "jax.scipy": lambda z, y: stats.laplace.logpdf(y, z, 0.7),
            "distrax": lambda z, y: distrax.Laplace(z, 0.7).log_prob(y),
        },
    ),
    "StudentT": (
        lambda rng: rng.standard_t(4, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.StudentT(4.0, z, 0.7).log_prob(y),
            "jax.scipy": lambda z, y: stats.t.logpdf(y, 4.0, z, 0.7),
            "NumPyro": lambda z, y: numpyro.StudentT(4.0, z, 0.7, **UNCHECKED).log_prob(y),
        },
    ),
    "AsymmetricLaplace": (
        lambda rng: rng.laplace(size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.AsymmetricLaplace(z, 1.0, level=0.9).log_prob(y),
            "bare loss": lambda z, y: np.log(0.09) - jnp.maximum(0.9 * (y - z), -0.1 * (y - z)),
        },
    ),
    "Huber": (
        lambda rng: rng.standard_t(4, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Huber(z, 1.0, delta=1.0).log_prob(y),
            "optax": lambda z, y: -optax.huber_loss(z, y) - 1.0731,  # the log of its integral
        },
    ),
    "Logistic": (
        lambda rng: rng.logistic(size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Logistic(z, 0.5).log_prob(y),
            "optax": lambda z, y: -2 * optax.log_cosh(z, y) - np.log(2),
        },
    ),
    "Tweedie": (
        lambda rng: rng.gamma(rng.poisson(1.0, SIZE)),
        {
            "jaxobj": lambda z, y: jaxobj.Tweedie(log_mean=z, dispersion=2.0, power=1.5).log_prob(
                y
            ),
            "bare loss": lambda z, y: -(y * jnp.exp(-z / 2) + jnp.exp(z / 2)),
        },
    ),
    "Gamma": (
        lambda rng: rng.gamma(3.0, size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Gamma(3.0, jnp.exp(z)).log_prob(y),
            "distrax": lambda z, y: distrax.Gamma(3.0, jnp.exp(z)).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Gamma(3.0, jnp.exp(z), **UNCHECKED).log_prob(y),
        },
    ),
    "Poisson": (
        lambda rng: rng.poisson(3.0, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Poisson(log_rate=z).log_prob(y),
            "jax.scipy": lambda z, y: stats.poisson.logpmf(y, jnp.exp(z)),
            "NumPyro": lambda z, y: numpyro.Poisson(jnp.exp(z), **UNCHECKED).log_prob(y),
        },
    ),
    "Binomial": (
        lambda rng: rng.binomial(20, 0.3, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Binomial(20, logits=z).log_prob(y),
            "jax.scipy": lambda z, y: stats.binom.logpmf(y, 20, jax.nn.sigmoid(z)),
            "NumPyro": lambda z, y: numpyro.BinomialLogits(z, 20, **UNCHECKED).log_prob(y),
        },
    ),
    "NegativeBinomial": (
        lambda rng: rng.negative_binomial(4, 0.5, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.NegativeBinomial(log_mean=z, concentration=4.0).log_prob(
                y
            ),
            "jax.scipy": lambda z, y: stats.nbinom.logpmf(y, 4.0, 4 / (4 + jnp.exp(z))),
            "NumPyro": lambda z, y: numpyro.NegativeBinomialLogits(
                4.0, z - np.log(4), **UNCHECKED
            ).log_prob(y),
        },
    ),
    "MultivariateNormal": (
        lambda rng: rng.normal(size=(SIZE // 8, 8)),
        {
            "jaxobj": lambda z, y: jaxobj.MultivariateNormal(
                z, covariance=np.eye(8) + 0.5
            ).log_prob(y),
            "jax.scipy": lambda z, y: stats.multivariate_normal.logpdf(y, z, np.eye(8) + 0.5),
            "NumPyro": lambda z, y: numpyro.MultivariateNormal(
                z, jnp.eye(8) + 0.5, **UNCHECKED
            ).log_prob(y),
        },
    ),
    "Beta": (
        lambda rng: rng.beta(3.0, 5.0, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Beta(*_shares(z)).log_prob(y),
            "jax.scipy": lambda z, y: stats.beta.logpdf(y, *_shares(z)),
            "distrax": lambda z, y: distrax.Beta(*_shares(z)).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Beta(*_shares(z), **UNCHECKED).log_prob(y),
        },
    ),
    "Dirichlet": (
        lambda rng: rng.dirichlet(np.full(8, 3.0), SIZE // 8),
        {
            "jaxobj": lambda z, y: jaxobj.Dirichlet(jnp.exp(z)).log_prob(y),
            "distrax": lambda z, y: distrax.Dirichlet(jnp.exp(z)).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Dirichlet(jnp.exp(z), **UNCHECKED).log_prob(y),
        },
    ),
    "LogNormal": (
        lambda rng: rng.lognormal(size=SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.LogNormal(z, 0.7).log_prob(y),
            "NumPyro": lambda z, y: numpyro.LogNormal(z, 0.7, **UNCHECKED).log_prob(y),
        },
    ),
    "Weibull": (
        lambda rng: rng.weibull(1.5, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.Weibull(1.5, log_scale=z).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Weibull(jnp.exp(z), 1.5, **UNCHECKED).log_prob(y),
        },
    ),
    "Independent": (
        lambda rng: rng.normal(size=(SIZE // 8, 8)),
        {
            "jaxobj": lambda z, y: jaxobj.Independent(jaxobj.Normal(z, 0.7)).log_prob(y),
            "distrax": lambda z, y: distrax.Independent(distrax.Normal(z, 0.7), 1).log_prob(y),
            "NumPyro": lambda z, y: numpyro.Normal(z, 0.7, **UNCHECKED).to_event(1).log_prob(y),
        },
    ),
    "Mixture": (  # of eight Gaussians, so one column of the data serves
        lambda rng: rng.normal(size=(SIZE // 8, 8)),
        {
            "jaxobj": lambda z, y: jaxobj.Mixture(jaxobj.Normal(z, 0.7), logits=z).log_prob(
                y[:, 0]
            ),
            "distrax": lambda z, y: distrax.MixtureSameFamily(
                distrax.Categorical(z), distrax.Normal(z, 0.7)
            ).log_prob(y[:, 0]),
            "NumPyro": lambda z, y: numpyro.MixtureSameFamily(
                numpyro.CategoricalLogits(z, **UNCHECKED),
                numpyro.Normal(z, 0.7, **UNCHECKED),
                **UNCHECKED,
            ).log_prob(y[:, 0]),
        },
    ),
    "ZeroInflated": (
        lambda rng: rng.poisson(3.0, SIZE) * rng.integers(0, 2, SIZE),
        {
            "jaxobj": lambda z, y: jaxobj.ZeroInflated(
                jaxobj.Poisson(log_rate=z), logits=-z
            ).log_prob(y),
            "NumPyro": lambda z, y: numpyro.ZeroInflatedDistribution(
                numpyro.Poisson(jnp.exp(z), **UNCHECKED), gate_logits=-z, **UNCHECKED
            ).log_prob(y),
        },
    ),
    "Censored": (
        lambda rng: rng.normal(size=SIZE).clip(0),
        {
            "jaxobj": lambda z, y: jaxobj.Censored(jaxobj.Normal(z, 0.7), lower=0.0).log_prob(y),
            "jax.scipy": lambda z, y: jnp.where(
                y > 0, stats.norm.logpdf(y, z, 0.7), stats.norm.logcdf(0.0, z, 0.7)
            ),
        },
    ),
}


def _shares(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The concentrations of a beta regression of precision 8."""
    return 8 * jax.nn.sigmoid(z), 8 * jax.nn.sigmoid(-z)


def _gradient_after_value(function: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arguments: Any) -> Any:
        value, gradient = jax.value_and_grad(function)(*arguments)
        return jnp.isfinite(value), gradient

    return both


def main(names: list[str]) -> None:
    columns = "value and gradient: ms", "speed", "gradient alone: speed"
    heading("Families", "family", *columns, *(f"odd rows, {x}" for x in columns))
    rng = np.random.default_rng(0)
    for family in names:
        draw, log_probs = FAMILIES[family]
        y = jnp.asarray(draw(rng), jnp.float32)
        z, cells = jnp.asarray(rng.normal(size=y.shape), jnp.float32), []
        # The bare Tweedie loss drops a term, so only the gradients can be compared.
        both = _gradient_after_value if family == "Tweedie" else jax.value_and_grad
        for rows in (len(y), len(y) - 1):
            seconds, speed = beside_fastest(log_probs, both, z[:rows], y[:rows])
            cells += [
                ms(seconds),
                speed,
                beside_fastest(log_probs, jax.grad, z[:rows], y[:rows])[1],
            ]
        row(family, *cells)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAMILIES))
