"""The five identities that tie the kinds of objective together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxobj
from jaxobj import Categorical, Normal, cross_entropy, entropy, fit, kl_divergence, mse, nll

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(20, 3)), RNG.normal(size=(20, 2)), RNG.normal(size=(3, 2))
LABELS = RNG.integers(3, size=20)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        (lambda a: Normal(a, 2 * a), lambda a: stats.norm(a, 2 * a)),
        (lambda a: jaxobj.Gamma(5 * a + 2, a), lambda a: stats.gamma(5 * a + 2, scale=1 / a)),
        (lambda a: jaxobj.Bernoulli(probs=a), stats.bernoulli),
        (
            lambda a: Categorical(probs=stats.binom.pmf(range(4), 3, a)),
            lambda a: stats.binom(3, a),
        ),
    ],
)
def test_cross_entropy_is_entropy_plus_kl(family, oracle):
    p, q = family(0.3), family(0.8)
    close(cross_entropy(p, q), entropy(p) + kl_divergence(p, q))
    log_q = getattr(oracle(0.8), "logpdf" if hasattr(oracle(0.8).dist, "pdf") else "logpmf")
    np.testing.assert_allclose(cross_entropy(p, q), -oracle(0.3).expect(log_q), rtol=1e-8)


@pytest.mark.parametrize("supervised", [False, True])
def test_mean_nll_cross_entropy_and_kl_share_a_gradient(supervised):
    p = jaxobj.OneHot(LABELS, 3) if supervised else jaxobj.Empirical(LABELS)
    logits = X if supervised else X[0]
    probs = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    hot = np.eye(3)[LABELS]
    grad = (probs - hot) / 20 if supervised else probs - hot.mean(0)
    for loss in (
        lambda q: nll(q, LABELS),
        lambda q: cross_entropy(p, q).mean(),
        lambda q: (kl_divergence(p, q) + entropy(p)).mean(),
    ):
        function = jax.value_and_grad(lambda z, loss=loss: loss(Categorical(logits=z)))
        value, gradient = jax.jit(function)(logits)
        close(value, -(hot * np.log(probs)).sum(1).mean())
        close(gradient, grad)


@pytest.mark.parametrize("factor", [0.7 * np.eye(2), np.array([[2.0, 0.0], [-1.0, 0.5]])])
def test_gaussian_nll_is_the_mse_of_whitened_residuals(factor):
    @jax.jit
    @jax.value_and_grad
    def gaussian(w):
        return nll(jaxobj.MultivariateNormal(X @ w, covariance=factor @ factor.T), Y)

    whiten = np.linalg.inv(factor).T
    constant = np.log(2 * np.pi * np.linalg.det(factor))
    close(gaussian(W)[0], mse(X @ W @ whiten, Y @ whiten) / 2 + constant)
    best = np.linalg.lstsq(X, Y)[0]
    close(gaussian(best)[1], 0)
    close(jax.jit(jax.grad(lambda w: mse(X @ w, Y)))(best), 0)


def test_a_gaussian_prior_is_the_l2_penalty_and_weight_decay():
    sigma, noise, n = 0.5, 1.5, len(X)
    prior = jaxobj.gaussian_prior(scale=sigma)
    close(prior(0 * W) - prior(W), jaxobj.l2_penalty()(W) / sigma**2)
    close(fit.to_l2_coefficient(prior, n), 1 / (n * sigma**2))
    ridge = np.linalg.solve(X.T @ X + (noise / sigma) ** 2 * np.eye(3), X.T @ Y)

    def loglik(w):
        return Normal(X @ w, noise).log_prob(Y).sum(1)

    for objective in (
        jaxobj.map_objective(loglik, prior),
        lambda w: -loglik(w).mean() + jaxobj.l2_penalty()(w) / (n * sigma**2),
        jaxobj.regularized_objective(
            lambda w: mse(X @ w, Y), jaxobj.l2_penalty(), 2 * noise**2 / (n * sigma**2)
        ),
    ):
        close(jax.jit(jax.grad(objective))(jnp.asarray(ridge)), 0)


def test_a_laplace_prior_is_the_l1_penalty():
    prior = jaxobj.laplace_prior(scale=1 / 3)
    close(prior(0 * W) - prior(W), 3 * jaxobj.l1_penalty()(W))
    close(prior(W), stats.laplace.logpdf(W, 0, 1 / 3).sum())
