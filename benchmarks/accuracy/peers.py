"""The cases of the sweep as a user of another library would write them."""

from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpyro.distributions as numpyro
import optax
from jax import Array
from jax.scipy import stats

from benchmarks.accuracy.inputs import CLASSES

Functions = dict[str, Callable[..., Any]]


def _label(y: Array) -> Array:
    return y.astype(jnp.int32)


def _family(
    name: str, make: Callable[..., Any], *quantities: str, observe: Callable[..., Any] = lambda x: x
) -> Functions:
    """The named quantities of a distrax or NumPyro family, built by `make` from its parameters."""

    def pair(x: tuple[Array, ...]) -> tuple[Any, Any]:
        return make(*x[: len(x) // 2]), make(*x[len(x) // 2 :])

    def kl(p: Any, q: Any) -> Array:
        return p.kl_divergence(q) if hasattr(p, "kl_divergence") else numpyro.kl_divergence(p, q)

    every = {
        "log_prob": lambda *x: make(*x[:-1]).log_prob(observe(x[-1])),
        "log_cdf": lambda *x: make(*x[:-1]).log_cdf(x[-1]),
        "log_survival": lambda *x: make(*x[:-1]).log_survival_function(x[-1]),
        "entropy": lambda *x: make(*x).entropy(),
        "cross-entropy": lambda *x: pair(x)[0].cross_entropy(pair(x)[1]),
        "KL": lambda *x: kl(*pair(x)),
    }
    return {f"{name} {quantity}": every[quantity] for quantity in quantities}


def _entropy(table: Array) -> Array:
    return jax.scipy.special.entr(table / table.sum()).sum()


def _mutual_information(table: Array) -> Array:
    return _entropy(table.sum(0)) + _entropy(table.sum(1)) - _entropy(table)


_THREE = ("log_prob", "entropy", "KL")
_FOUR = (*_THREE, "cross-entropy")

_OPTAX: Functions = {
    "Categorical(logits) log_prob": lambda z, y: (
        -optax.softmax_cross_entropy_with_integer_labels(z, _label(y))
    ),
    "Categorical(logits) cross-entropy": lambda z, w: optax.safe_softmax_cross_entropy(
        w, jax.nn.softmax(z)
    ),
    "Categorical(logits) KL": lambda z, w: optax.losses.kl_divergence_with_log_targets(
        jax.nn.log_softmax(w), jax.nn.log_softmax(z)
    ),
    "Categorical(logits) smoothed labels": lambda z, y, e: optax.softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(_label(y), CLASSES), e)
    ),
    "Categorical(logits) soft labels": lambda p, z: optax.softmax_cross_entropy(z, p / p.sum()),
    "Bernoulli(logits) log_prob": lambda z, y: -optax.sigmoid_binary_cross_entropy(z, y),
    "Bernoulli(logits) cross-entropy": lambda z, w: optax.sigmoid_binary_cross_entropy(
        w, jax.nn.sigmoid(z)
    ),
}

_STATS: Functions = {
    "Bernoulli(probs) log_prob": lambda p, y: stats.bernoulli.logpmf(y, p),
    "Binomial(probs) log_prob": lambda n, p, k: stats.binom.logpmf(k, n, p),
    "Poisson(rate) log_prob": lambda rate, k: stats.poisson.logpmf(k, rate),
    "NegativeBinomial(mean) log_prob": lambda m, r, k: stats.nbinom.logpmf(k, r, r / (r + m)),
    "Normal(scale) log_prob": lambda m, s, x: stats.norm.logpdf(x, m, s),
    "Laplace(scale) log_prob": lambda m, s, x: stats.laplace.logpdf(x, m, s),
    "StudentT(scale) log_prob": lambda df, m, s, x: stats.t.logpdf(x, df, m, s),
    "Gamma log_prob": lambda a, rate, x: stats.gamma.logpdf(x, a, scale=1 / rate),
    "MultivariateNormal(covariance) log_prob": lambda m, c, x: stats.multivariate_normal.logpdf(
        x, m, c
    ),
    "Beta log_prob": lambda a, x: stats.beta.logpdf(x, a[0], a[1]),
    "Dirichlet log_prob": lambda a, x: stats.dirichlet.logpdf(x, a),
    "Normal(scale) log_cdf": lambda m, s, x: stats.norm.logcdf(x, m, s),
    "Normal(scale) log_survival": lambda m, s, x: stats.norm.logsf(x, m, s),
    "Gamma log_cdf": lambda a, rate, x: stats.gamma.logcdf(x, a, scale=1 / rate),
    "Gamma log_survival": lambda a, rate, x: stats.gamma.logsf(x, a, scale=1 / rate),
    "Poisson(rate) log_cdf": lambda rate, k: jnp.log(stats.poisson.cdf(k, rate)),
    "Logistic log_prob": lambda p, x: stats.logistic.logpdf(x, p[0], p[1]),
    "Truncated Normal log_prob": lambda p, x: stats.truncnorm.logpdf(
        x, (p[2] - p[0]) / p[1], (p[3] - p[0]) / p[1], p[0], p[1]
    ),
    "Censored log_prob": lambda m, s, x: stats.norm.logcdf(x, m, s),
    "mutual information": _mutual_information,
    "conditional entropy": lambda table: _entropy(table) - _entropy(table.sum(1)),
}

_DISTRAX: Functions = {
    **_family("Categorical(logits)", distrax.Categorical, *_FOUR, observe=_label),
    **_family("Categorical(probs)", lambda p: distrax.Categorical(probs=p), *_FOUR, observe=_label),
    **_family("Bernoulli(logits)", distrax.Bernoulli, *_FOUR),
    **_family("Bernoulli(probs)", lambda p: distrax.Bernoulli(probs=p), *_FOUR),
    **_family("Normal(scale)", distrax.Normal, *_FOUR),
    **_family("Laplace(scale)", distrax.Laplace, *_FOUR),
    **_family("Gamma", distrax.Gamma, *_FOUR),
    **_family("MultivariateNormal(scale_tril)", distrax.MultivariateNormalTri, *_THREE),
    **_family("MultivariateNormal(covariance)", distrax.MultivariateNormalFullCovariance, *_THREE),
    **_family("Beta", lambda a: distrax.Beta(a[0], a[1]), *_FOUR),
    **_family("Dirichlet", distrax.Dirichlet, *_FOUR),
    **_family("Normal(scale)", distrax.Normal, "log_cdf", "log_survival"),
    **_family("Laplace(scale)", distrax.Laplace, "log_cdf", "log_survival"),
    "Mixture(logits) of Normals log_prob": lambda z, m, s, x: distrax.MixtureSameFamily(
        distrax.Categorical(z), distrax.Normal(m, s)
    ).log_prob(x),
}


def _unchecked(family: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """Builds a NumPyro family without the support check, which refuses fractional counts."""
    return lambda *x: family(**dict(zip(names, x, strict=True)), validate_args=False)


_NUMPYRO: Functions = {
    **_family(
        "Categorical(logits)",
        _unchecked(numpyro.Categorical, "logits"),
        "log_prob",
        "entropy",
        observe=_label,
    ),
    **_family(
        "Categorical(probs)",
        lambda p: _unchecked(numpyro.Categorical, "probs")(p / p.sum()),
        *_THREE,
        observe=_label,
    ),
    **_family("Bernoulli(logits)", _unchecked(numpyro.Bernoulli, "logits"), "log_prob", "entropy"),
    **_family("Bernoulli(probs)", _unchecked(numpyro.Bernoulli, "probs"), "log_prob", "entropy"),
    **_family(
        "Binomial(logits)", _unchecked(numpyro.Binomial, "total_count", "logits"), "log_prob"
    ),
    **_family("Binomial(probs)", _unchecked(numpyro.Binomial, "total_count", "probs"), "log_prob"),
    **_family("Poisson(rate)", _unchecked(numpyro.Poisson, "rate"), "log_prob"),
    **_family(
        "NegativeBinomial(mean)",
        _unchecked(numpyro.NegativeBinomial2, "mean", "concentration"),
        "log_prob",
    ),
    **_family("Normal(scale)", numpyro.Normal, *_THREE),
    **_family("Laplace(scale)", numpyro.Laplace, "log_prob", "entropy"),
    **_family("StudentT(scale)", numpyro.StudentT, "log_prob", "entropy"),
    **_family("Gamma", numpyro.Gamma, *_THREE),
    **_family(
        "MultivariateNormal(scale_tril)",
        _unchecked(numpyro.MultivariateNormal, "loc", "scale_tril"),
        *_THREE,
    ),
    **_family(
        "MultivariateNormal(covariance)",
        _unchecked(numpyro.MultivariateNormal, "loc", "covariance_matrix"),
        "log_prob",
        "entropy",
    ),
    **_family("Beta", lambda a: numpyro.Beta(a[0], a[1], validate_args=False), *_THREE),
    **_family("Dirichlet", _unchecked(numpyro.Dirichlet, "concentration"), *_THREE),
    **_family("LogNormal(scale)", numpyro.LogNormal, "log_prob", "entropy"),
    **_family(
        "Weibull(scale)",
        _unchecked(numpyro.Weibull, "concentration", "scale"),
        "log_prob",
        "entropy",
    ),
    "ZeroInflated(probs) log_prob": lambda p, r, k: numpyro.ZeroInflatedPoisson(
        p, r, validate_args=False
    ).log_prob(k),
    "Mixture(logits) of Normals log_prob": lambda z, m, s, x: numpyro.MixtureSameFamily(
        numpyro.Categorical(logits=z, validate_args=False), numpyro.Normal(m, s)
    ).log_prob(x),
}

PEERS = {"optax": _OPTAX, "jax.scipy.stats": _STATS, "distrax": _DISTRAX, "NumPyro": _NUMPYRO}
"""For each library, its spelling of the cases that it offers, by the case's name."""
