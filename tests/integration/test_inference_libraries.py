"""Distributions from distrax and NumPyro, and objectives handed to Optimistix and BlackJAX."""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxobj

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2)).astype(np.float32)
Y = (X @ [1, -2] + RNG.normal(size=30)).astype(np.float32)
COVARIANCE = np.linalg.inv(X.T @ X + 16 * np.eye(2))
MEAN = COVARIANCE @ X.T @ Y
REGRESSION = jaxobj.map_objective(
    jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0)), jaxobj.gaussian_prior(scale=0.25)
)


@pytest.fixture(params=["distrax", "numpyro.distributions"])
def library(request):
    with warnings.catch_warnings():
        # distrax imports TensorFlow Probability, which uses deprecated parts of JAX.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="tensorflow_prob")
        return importlib.import_module(request.param)


def test_their_distributions_serve_as_likelihood_and_prior(library):
    objective = jaxobj.map_objective(
        jaxobj.log_likelihood(lambda w, x: library.Normal(x @ w, 2.0)),
        jaxobj.prior_from(library.Laplace(0.0, 0.5)),
    )
    w = np.float32([0.5, -1])
    value, gradient = jax.jit(lambda f: jax.value_and_grad(f)(w, X, Y))(objective)
    want = stats.norm.logpdf(Y, X @ w, 2).sum() + stats.laplace.logpdf(w, 0, 0.5).sum()
    np.testing.assert_allclose(value, -want, rtol=1e-5)
    np.testing.assert_allclose(gradient, (X @ w - Y) @ X / 4 + 2 * np.sign(w), rtol=1e-5)


def test_their_distributions_are_scored_against_samples(library):
    got = jaxobj.cross_entropy(jaxobj.Empirical(Y), library.Normal(1.0, 2.0))
    np.testing.assert_allclose(got, -stats.norm.logpdf(Y, 1, 2).mean(), rtol=1e-5)


def test_nll_removes_padding_from_their_gradients(library):
    kept = np.arange(30) % 3 > 0

    def loss(loc, y):
        return jaxobj.nll(library.Normal(loc, 1.0), y, sample_weight=kept)

    gradient = jax.jit(jax.grad(loss))(X[:, 0], np.where(kept, Y, np.nan))
    np.testing.assert_allclose(gradient, kept * (X[:, 0] - Y) / 20, rtol=1e-5)


def test_a_stray_axis_on_their_distributions_is_refused(library):
    with pytest.raises(ValueError, match=r"broadcast to \(30, 30\)"):
        jaxobj.nll(library.Normal(X[:, :1], 1.0), Y)


def test_optimistix_finds_the_posterior_mean(x64):
    import optimistix

    solver, data = optimistix.BFGS(rtol=1e-10, atol=1e-10), (X.astype(float), Y.astype(float))
    solution = optimistix.minimise(lambda w, data: REGRESSION(w, *data), solver, jnp.zeros(2), data)
    np.testing.assert_allclose(solution.value, MEAN, rtol=1e-6)


def test_nuts_recovers_a_conjugate_posterior():
    import blackjax

    nuts = blackjax.nuts(lambda w: -REGRESSION(w, X, Y), 0.06, jnp.ones(2))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 10_000)
    draws = jax.jit(lambda: jax.lax.scan(step, nuts.init(jnp.zeros(2)), keys)[1])()[100:]
    white = np.linalg.solve(np.linalg.cholesky(COVARIANCE), (np.asarray(draws) - MEAN).T)
    # Four standard errors at an effective sample size of 3,000.
    np.testing.assert_allclose(white.mean(1), 0, atol=0.07)
    np.testing.assert_allclose(np.cov(white), np.eye(2), atol=0.1)
