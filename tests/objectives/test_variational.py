"""The ELBO against conjugate posteriors and their evidence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxobj
from jaxobj import Normal, fit, gaussian_prior, variational_objective

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal([1.0, -2.0, 0.5], size=(40, 3))
PRIOR = gaussian_prior(scale=0.5, loc=0.2)
PRECISION = 4 + len(Y)
MEAN = (4 * 0.2 + Y.sum(0)) / PRECISION
EVIDENCE = stats.multivariate_normal(np.full(40, 0.2), np.eye(40) + 0.25).logpdf(Y.T).sum()


def loglik(params, y):
    return Normal(jnp.append(params["a"], params["b"]), 1.0).log_prob(y).sum(-1)


def tree(vector):
    return {"a": vector[:2], "b": vector[2]}


EXACT = {"loc": tree(MEAN), "log_scale": tree(np.full(3, -0.5 * np.log(PRECISION)))}


@pytest.mark.parametrize("batch_size", [None, 8])
def test_training_finds_a_posterior_that_factorises(batch_size):
    start = {"loc": tree(np.zeros(3)) | {"count": 7}, "log_scale": tree(np.zeros(3)) | {"count": 0}}
    objective = variational_objective(loglik, PRIOR, num_samples=8)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 4000))
    found = fit.train(
        objective, start, Y, optimizer=optimizer, steps=4000, key=KEY, batch_size=batch_size
    )
    assert found.params["loc"].pop("count") == 7
    found.params["log_scale"].pop("count")
    for got, want in zip(*map(jax.tree.leaves, (found.params, EXACT)), strict=True):
        np.testing.assert_allclose(got, want, atol=0.03)
    np.testing.assert_allclose(-40 * found.values[-500:].mean(), EVIDENCE, rtol=3e-3)


@pytest.mark.parametrize(
    "prior", [PRIOR, jaxobj.prior_from(Normal(0.2, 0.5))], ids=["exact", "drawn"]
)
def test_at_the_posterior_the_elbo_is_the_evidence(prior):
    objective = variational_objective(loglik, prior, num_samples=20_000)
    np.testing.assert_allclose(-objective(EXACT, Y, key=KEY), EVIDENCE, atol=0.04)


def test_batches_add_up_and_a_leaf_with_no_prior_counts_at_density_one():
    prior = gaussian_prior(precision={"a": np.array([4.0, 0.0])}, select="a")
    objective = variational_objective(lambda *x: (loglik(*x), 1.0), prior, has_aux=True)
    whole, aux = objective(EXACT, Y, key=KEY)
    halves = [jaxobj.minibatch(objective, 40)(EXACT, y, key=KEY)[0] for y in np.split(Y, 2)]
    np.testing.assert_allclose(20 * sum(halves), whole, rtol=1e-6)
    q = stats.norm(MEAN[0], PRECISION**-0.5)
    want = -q.expect(stats.norm(0, 0.5).logpdf) - 3 * q.entropy()
    np.testing.assert_allclose(objective.terms(EXACT, Y, key=KEY).penalty, want, rtol=1e-6)
    assert aux == 1


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (EXACT, {}, "needs key="),
        (EXACT["loc"], {"key": KEY}, "Start the second"),
        (EXACT | {"log_scale": {"a": np.zeros(3), "b": 0.0}}, {"key": KEY}, "of its shape"),
    ],
)
def test_mistakes_are_named(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        variational_objective(loglik, PRIOR)(params, Y, **options)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_likelihood_with_dropout_gets_a_key_for_each_draw(wrapped):
    def model(w, x, *, key):
        return jaxobj.Normal(w * x * jax.random.bernoulli(key, 0.25), 1.0)

    loglik = jaxobj.log_likelihood(model)
    given = loglik if wrapped else lambda *arguments, **options: loglik(*arguments, **options)
    elbo = jaxobj.variational_objective(given, jaxobj.gaussian_prior(scale=1.0), num_samples=4000)
    terms = elbo.terms({"loc": 2.0, "log_scale": 0.0}, np.ones(1), [0.0], key=jax.random.key(0))
    assert terms.data == pytest.approx(0.25 * 5 / 2 + np.log(2 * np.pi) / 2, abs=0.1)
