"""Every objective and family lowers for GPUs and TPUs, which needs neither to be present."""

import jax
import jax.numpy as jnp
import pytest

import jaxobj
from jaxobj import Categorical, LinearCategorical, OneHot, cross_entropy, entropy, kl_divergence

ROWS = 300

# Each is built from an array of shape (ROWS, 3), with the measures that it has in closed form.
FAMILIES = {
    "Bernoulli": (lambda z: jaxobj.Bernoulli(logits=z[:, 0]), "entropy kl"),
    "Binomial": (lambda z: jaxobj.Binomial(5, logits=z[:, 0]), "kl"),
    "Categorical": (lambda z: Categorical(logits=z), "entropy kl"),
    "Empirical": (lambda z: jaxobj.Empirical(jnp.arange(4), sample_weight=z[:4, 0]), "entropy"),
    "Gamma": (lambda z: jaxobj.Gamma(z[:, 0], z[:, 1]), "entropy kl"),
    "Laplace": (lambda z: jaxobj.Laplace(z[:, 0], z[:, 1]), "entropy kl"),
    "LinearCategorical": (lambda z: LinearCategorical(z, jnp.tile(z.T, (1, 30))), "entropy kl"),
    "MultivariateNormal": (lambda z: jaxobj.MultivariateNormal(z, covariance=z[:3]), "entropy kl"),
    "NegativeBinomial": (lambda z: jaxobj.NegativeBinomial(mean=z[:, 0], concentration=2), ""),
    "Normal": (lambda z: jaxobj.Normal(z[:, 0], z[:, 1]), "entropy kl"),
    "OneHot": (lambda z: OneHot(jnp.zeros(ROWS, int), 3, smoothing=z[:, 0]), "entropy"),
    "Poisson": (lambda z: jaxobj.Poisson(log_rate=z[:, 0]), "kl"),
    "StudentT": (lambda z: jaxobj.StudentT(*z.T), "entropy"),
}


def assert_lowers(function):
    z = jax.ShapeDtypeStruct((ROWS, 3), jnp.float32)
    lower = jax.export.export(jax.jit(jax.value_and_grad(function)), platforms=("cuda", "tpu"))
    exported = lower(z)
    assert exported.platforms == ("cuda", "tpu")
    assert [(x.shape, x.dtype) for x in exported.out_avals] == [((), z.dtype), (z.shape, z.dtype)]


def test_the_table_holds_every_family():
    public = {name: getattr(jaxobj, name) for name in jaxobj.__all__}
    families = {name for name, x in public.items() if hasattr(x, "log_prob")}
    assert families - {"Distribution"} == FAMILIES.keys()


@pytest.mark.parametrize(("make", "measures"), FAMILIES.values(), ids=FAMILIES)
def test_a_family_lowers(make, measures):
    def total(z):
        p, q = make(z), make(2 * z)
        values = [jaxobj.nll(q, jnp.ones((ROWS, *q.event_shape), int))]
        values += [entropy(p)] if "entropy" in measures else []
        values += [kl_divergence(p, q)] if "kl" in measures else []
        values += [cross_entropy(p, q)] if measures == "entropy kl" else []
        return sum(x.sum() for x in values)

    assert_lowers(total)


def test_the_objectives_and_priors_lower():
    loglik = jaxobj.log_likelihood(lambda z: Categorical(probs=z))
    priors = [
        jaxobj.gaussian_prior(scale=1.0),
        jaxobj.laplace_prior(rate=1.0),
        jaxobj.elastic_net_prior(rate=1.0, precision=1.0),
        jaxobj.prior_from(jaxobj.Normal(0.0, 1.0)),
    ]

    def loss(z, y):
        smoothed = cross_entropy(OneHot(y, 3, smoothing=0.1), Categorical(logits=z))
        return jaxobj.weighted_mean(smoothed, sample_weight=y) + jaxobj.mse(z[:, 0], y)

    objectives = [
        *(jaxobj.map_objective(loglik, prior) for prior in priors),
        jaxobj.minibatch(jaxobj.mle_objective(loglik), 1000),
        jaxobj.regularized_objective(loss, jaxobj.l1_penalty(), 0.1),
        jaxobj.regularized_objective(loss, jaxobj.l2_penalty(), 0.1),
    ]
    assert_lowers(lambda z: sum(objective(z, jnp.ones(ROWS, int)) for objective in objectives))
