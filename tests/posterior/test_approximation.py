"""Laplace's approximation against exact posteriors, and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxobj
from jaxobj import posterior

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=40)
LOGLIK = jaxobj.log_likelihood(
    lambda p, x: jaxobj.Normal(x[:, :2] @ p["a"] + x[:, 2] * p["b"], 0.7)
)
MLE = jaxobj.mle_objective(LOGLIK)


def objective(scale=2.0):
    return jaxobj.map_objective(LOGLIK, jaxobj.gaussian_prior(scale=scale))


def exact(scale=2.0):
    covariance = np.linalg.inv(X.T @ X / 0.49 + np.eye(3) / scale**2)
    mean = covariance @ X.T @ Y / 0.49
    return {"a": mean[:2], "b": mean[2]}, covariance


def exact_evidence(scale):
    return stats.multivariate_normal.logpdf(Y, cov=0.49 * np.eye(40) + scale**2 * X @ X.T)


@pytest.mark.parametrize("curvature", ["hessian", "fisher"])
def test_a_linear_gaussian_model_gets_its_exact_posterior_and_evidence(curvature):
    mean, covariance = exact()
    found = posterior.laplace_approximation(objective(), mean, X, Y, curvature=curvature)
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-10)
    np.testing.assert_allclose([*found.std["a"], found.std["b"]], np.diag(covariance) ** 0.5)
    np.testing.assert_allclose(found.log_evidence, exact_evidence(2.0), rtol=1e-12)


def test_samples_have_the_posteriors_mean_and_covariance():
    mean, covariance = exact()
    draws = posterior.laplace_approximation(objective(), mean, X, Y).sample(
        jax.random.key(0), 10**5
    )
    flat, size = np.c_[draws["a"], draws["b"]], covariance.max()
    np.testing.assert_allclose(flat.mean(0), [*mean["a"], mean["b"]], atol=0.02 * size**0.5)
    np.testing.assert_allclose(np.cov(flat.T), covariance, atol=0.02 * size)


def test_under_vmap_a_point_that_is_no_minimum_gives_nan():
    def approximate(scale):
        return posterior.laplace_approximation(objective(scale), exact()[0], X, Y)

    found = jax.jit(jax.vmap(approximate))(jnp.array([2.0, 0.1]))
    np.testing.assert_allclose(found.log_evidence, [exact_evidence(2.0), np.nan])
    assert np.isnan(found.std["a"][1]).all()
    assert np.isnan(found.covariance[1]).all()


@pytest.mark.parametrize("coupling", [0.0, 0.5], ids=["separate rows", "coupled rows"])
@pytest.mark.slow
def test_pieces_of_rows_give_the_whole_matrix(coupling):
    x = RNG.normal(size=(30_011, 40)) + np.linspace(0, 3, 30_011)[:, None]
    design = x - coupling * x.mean(0)

    def model(w, x):
        return jaxobj.Normal(x @ w - coupling * (x @ w).mean(), 1.0)

    nll = jaxobj.mle_objective(jaxobj.log_likelihood(model))
    found = posterior.laplace_approximation(nll, np.ones(40), x, design.sum(1), curvature="fisher")
    np.testing.assert_allclose(found.covariance, np.linalg.inv(design.T @ design), atol=1e-14)


def test_a_point_that_is_no_minimum_is_refused():
    with pytest.raises(ValueError, match="not a minimum"):
        posterior.laplace_approximation(objective(), exact(0.1)[0], X, Y)


def test_a_singular_curvature_is_refused():
    with pytest.raises(ValueError, match="singular"):
        posterior.laplace_approximation(MLE, {"a": np.zeros(2), "b": 0.0}, X[:, [0, 1, 0]], 0 * Y)


def test_a_maximum_is_refused_though_the_fisher_matrix_is_positive():
    loglik = jaxobj.log_likelihood(
        lambda t: jaxobj.Normal(jnp.stack([jnp.cos(t), jnp.sin(t)]), 1.0)
    )
    with pytest.raises(ValueError, match="indefinite"):
        posterior.laplace_approximation(
            jaxobj.mle_objective(loglik), 0.0, [-2.0, 0.0], curvature="fisher"
        )


def test_separable_data_is_refused_however_flat_the_objective_has_become():
    nll = jaxobj.mle_objective(lambda w, x, y: jaxobj.Bernoulli(logits=w * x).log_prob(y))
    for w in (30.0, 300.0):
        with pytest.raises(ValueError, match="not a minimum"):
            posterior.laplace_approximation(nll, w, [-1.0, 1.0], [0, 1])


@pytest.mark.parametrize(
    ("refused", "curvature", "message"),
    [
        (jaxobj.map_objective(LOGLIK, jaxobj.laplace_prior(scale=1.0)), "hessian", "L1"),
        (jaxobj.minibatch(MLE, 40), "hessian", "per-observation"),
        (jaxobj.regularized_objective(MLE, jaxobj.l2_penalty(), 1.0), "hessian", "penalty"),
        (lambda p, x, y: MLE(p, x, y), "hessian", "plain function"),
        (jaxobj.mle_objective(lambda *args: LOGLIK(*args)), "fisher", "log_likelihood"),
        (MLE, "gauss-newton", "hessian"),
    ],
)
def test_an_objective_without_a_gaussian_posterior_is_refused(refused, curvature, message):
    with pytest.raises((TypeError, ValueError), match=message):
        posterior.laplace_approximation(refused, exact()[0], X, Y, curvature=curvature)


def test_an_unnormalised_prior_has_error_bars_but_no_evidence():
    unnormalised = jaxobj.map_objective(LOGLIK, lambda p: -(p["a"] @ p["a"] + p["b"] ** 2) / 8)
    found = posterior.laplace_approximation(unnormalised, exact()[0], X, Y)
    np.testing.assert_allclose(found.covariance, exact()[1], rtol=1e-10)
    with pytest.raises(ValueError, match="normalised"):
        _ = found.log_evidence


def test_too_many_parameters_are_refused_at_once():
    with pytest.raises(ValueError, match="limit is 5,000"):
        posterior.laplace_approximation(MLE, np.zeros(10**6), X, Y)
