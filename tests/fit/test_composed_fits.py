"""Whole fits of the composed families, on raw columns, against other libraries' answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

import jaxobj
from jaxobj import Censored, Normal, fit

RNG = np.random.default_rng(0)
N = 400
YEAR, INCOME = RNG.integers(2000, 2021, N), RNG.lognormal(10, 0.5, N)
X = np.c_[np.ones(N), YEAR, INCOME]
SIGNAL = 0.05 * (YEAR - 2010) + 2e-5 * (INCOME - 25_000)
# The references get centred and scaled columns, and this takes their coefficients back.
BACK = np.linalg.inv([[1, 2010, 25_000], [0, 10, 0], [0, 0, 10_000]])
pytestmark = pytest.mark.slow


def fitted(model, start, *data):
    found = fit.minimize(jaxobj.mle_objective(jaxobj.log_likelihood(model)), start, *data)
    assert found.converged, found
    return found.params


def test_a_gaussian_mixture_is_scikit_learns():
    y = np.where(RNG.random(N) < 0.3, RNG.normal(55, 6, N), RNG.normal(80, 5, N))
    start = {"loc": np.array([50.0, 90.0]), "log_scale": np.full(2, 2.0), "logit": 0.0}

    def model(p):
        components = Normal(p["loc"], log_scale=p["log_scale"])
        return jaxobj.Mixture(components, logits=jnp.stack([0.0, p["logit"]]))

    q = model(fitted(model, start, y))
    options = {"tol": 1e-12, "reg_covar": 0, "means_init": [[50], [90]], "max_iter": 1000}
    twin = GaussianMixture(2, random_state=0, **options).fit(y[:, None])
    np.testing.assert_allclose(q.probs, twin.weights_, rtol=1e-3)
    np.testing.assert_allclose(q.components.mean, twin.means_.ravel(), rtol=1e-4)
    np.testing.assert_allclose(q.components.variance, twin.covariances_.ravel(), rtol=1e-3)


def test_a_zero_inflated_poisson_regression_is_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    y = RNG.poisson(np.exp(1 + SIGNAL)) * (RNG.random(N) > 0.3)

    def model(p, x):
        return jaxobj.ZeroInflated(jaxobj.Poisson(log_rate=x @ p["w"]), logits=p["logit"])

    got = fitted(model, {"w": np.zeros(3), "logit": 0.0}, X, y)
    want = sm.ZeroInflatedPoisson(y, X @ BACK).fit(disp=0, gtol=1e-8, maxiter=500).params
    np.testing.assert_allclose(np.r_[got["logit"], got["w"]], np.r_[want[0], BACK @ want[1:]], 1e-3)


def test_a_beta_regression_is_statsmodels():
    betareg = pytest.importorskip("statsmodels.othermod.betareg")
    y = RNG.beta(20 * special.expit(SIGNAL), 20 * special.expit(-SIGNAL))

    def model(p, x):
        z, precision = x @ p["w"], jnp.exp(p["log_precision"])
        return jaxobj.Beta(precision * jax.nn.sigmoid(z), precision * jax.nn.sigmoid(-z))

    got = fitted(model, {"w": np.zeros(3), "log_precision": 0.0}, X, y)
    want = betareg.BetaModel(y, X @ BACK).fit(disp=0, gtol=1e-7).params
    np.testing.assert_allclose(got["w"], BACK @ want[:3], rtol=1e-3)
    assert got["log_precision"] == pytest.approx(want[3], rel=1e-3)


def test_a_tobit_regression_is_scipys():
    y = np.maximum(100 * (SIGNAL + RNG.normal(0, 0.5, N)), 0)

    def by_hand(w):
        twin = stats.norm(100 * X @ BACK @ w[:3], 100 * np.exp(w[3]))
        return -np.where(y > 0, twin.logpdf(y), twin.logcdf(0)).sum()

    def model(p, x):
        return Censored(Normal(x @ p["w"], log_scale=p["log_scale"]), lower=0)

    got = fitted(model, {"w": np.zeros(3), "log_scale": 0.0}, X, y)
    want = optimize.minimize(by_hand, np.zeros(4)).x
    np.testing.assert_allclose(got["w"], 100 * BACK @ want[:3], rtol=1e-3)
    assert np.exp(got["log_scale"]) == pytest.approx(100 * np.exp(want[3]), rel=1e-3)


def test_a_censored_weibull_is_scipys():
    life, study = 5000 * RNG.weibull(1.7, N), RNG.uniform(1000, 8000, N)
    hours, failed = np.minimum(life, study), life < study

    def model(p, upper):
        return Censored(jaxobj.Weibull(jnp.exp(p[0]), log_scale=p[1]), upper=upper)

    got = fitted(model, np.zeros(2), np.where(failed, np.inf, hours), hours)
    shape, _, scale = stats.weibull_min.fit(
        stats.CensoredData.right_censored(hours, ~failed), floc=0
    )
    np.testing.assert_allclose(np.exp(got), [shape, scale], rtol=1e-3)
