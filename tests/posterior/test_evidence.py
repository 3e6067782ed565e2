"""Maximising the evidence, against scikit-learn and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from sklearn import datasets, linear_model

import jaxobj
from jaxobj import fit, posterior


def bayesian_ridge(hyper):
    loglik = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, log_scale=hyper["noise"]))
    return jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=jnp.exp(hyper["prior"])))


@pytest.mark.parametrize(
    ("wide", "curvature", "rtol"), [(True, "hessian", 1e-6), (False, "fisher", 2e-2)]
)
@pytest.mark.slow
def test_both_scales_and_the_evidence_are_bayesian_ridges(wide, curvature, rtol):
    x, y = datasets.load_diabetes(return_X_y=True)
    y = y - y.mean()
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0.0)
    want = linear_model.BayesianRidge(
        tol=1e-12, fit_intercept=False, compute_score=True, **flat
    ).fit(x, y)
    with jax.enable_x64(wide):
        start = {"noise": 0.0, "prior": 0.0}
        found = posterior.maximize_evidence(
            bayesian_ridge, start, np.zeros(10), x, y, curvature=curvature
        )
    assert found.converged
    scales = np.exp([found.hyper["noise"], found.hyper["prior"]])
    np.testing.assert_allclose(scales, np.array([want.alpha_, want.lambda_]) ** -0.5, rtol=rtol)
    np.testing.assert_allclose(found.log_evidence, want.scores_[-1], rtol=rtol * 1e-4)
    np.testing.assert_allclose(found.params, want.coef_, atol=rtol * np.abs(want.coef_).max())


def separate_means(log_scales):
    prior = jaxobj.gaussian_prior(scale=jnp.exp(log_scales))
    return jaxobj.map_objective(lambda means, y: jaxobj.Normal(means, 1.0).log_prob(y), prior)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_a_scale_for_each_feature_under_vmap():
    y = np.array([[3.0, 0.5, -10.0], [0.1, 2.0, 40.0]])
    found = jax.vmap(
        lambda y: posterior.maximize_evidence(separate_means, np.zeros(3), np.zeros(3), y)
    )(y)
    assert found.converged.all()
    np.testing.assert_allclose(
        np.exp(2 * found.hyper), np.maximum(y**2 - 1, 0), rtol=1e-6, atol=1e-6
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_the_gradient_includes_how_the_curvature_moves_with_the_fit():
    def by_hand(log_scale):  # 18 successes in 20 trials
        precision = np.exp(-2 * log_scale)
        z = optimize.brentq(lambda z: 20 * special.expit(z) - 18 + precision * z, -9, 9, xtol=1e-14)
        p = special.expit(z)
        joint = 18 * np.log(p) + 2 * np.log1p(-p) - precision * z**2 / 2
        return 0.5 * np.log1p(20 * p * (1 - p) / precision) - joint

    def make(log_scale):
        loglik = jaxobj.log_likelihood(lambda z: jaxobj.Bernoulli(logits=z))
        return jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=jnp.exp(log_scale)))

    want, y = optimize.minimize_scalar(by_hand, (0, 1), tol=1e-10), np.arange(20) < 18
    found = posterior.maximize_evidence(make, 0.0, 0.0, y, curvature="fisher")
    np.testing.assert_allclose([found.hyper, found.log_evidence], [want.x, -want.fun], rtol=1e-6)


@pytest.mark.slow
def test_a_scale_that_starts_far_too_small_to_matter_is_found():
    found = posterior.maximize_evidence(separate_means, -25.0, 0.0, [5.0])
    assert found.converged
    np.testing.assert_allclose(np.exp(2 * found.hyper), 24, rtol=1e-5)


def test_an_unfinished_search_warns():
    with pytest.warns(fit.ConvergenceWarning, match="max_steps"):
        found = posterior.maximize_evidence(separate_means, 0.0, 0.0, [400.0], max_steps=1)
    assert not found.converged


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda h: jaxobj.mle_objective(jnp.subtract), "no prior"),
        (lambda h: jaxobj.map_objective(jnp.subtract, lambda w: -h * w * w), "normalised"),
        (lambda h: jaxobj.map_objective(jnp.subtract, jaxobj.laplace_prior(rate=h)), "L1"),
        (lambda h: jaxobj.regularized_objective(jnp.subtract, jaxobj.l2_penalty(), h), "penalty"),
    ],
)
def test_an_objective_without_an_evidence_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        posterior.maximize_evidence(make, 1.0, 0.0, [1.0])
