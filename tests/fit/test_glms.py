"""GLMs on raw, unscaled columns, against statsmodels: coefficients and standard errors."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxobj
from jaxobj import fit, posterior

pytestmark = pytest.mark.usefixtures("x64")

VOTES, VISITS = sm.datasets.anes96.load_pandas().data, sm.datasets.randhie.load_pandas().data
VOTERS = sm.add_constant(VOTES[["popul", "TVnews", "selfLR", "age", "educ", "income"]])
PATIENTS = sm.add_constant(VISITS.drop(columns="mdvis"))
NOT_NEWS = VOTERS.drop(columns="TVnews")
LOG = sm.families.links.Log()

GLMS = {
    "logistic": (lambda z: jaxobj.Bernoulli(logits=z), sm.families.Binomial(), VOTERS, VOTES.vote),
    "binomial": (
        lambda z: jaxobj.Binomial(7, logits=z),
        sm.families.Binomial(),
        NOT_NEWS,
        VOTES.TVnews,
    ),
    "Poisson": (
        lambda z: jaxobj.Poisson(log_rate=z),
        sm.families.Poisson(),
        PATIENTS,
        VISITS.mdvis,
    ),
    "negative binomial": (
        lambda z: jaxobj.NegativeBinomial(log_mean=z, concentration=0.8),
        sm.families.NegativeBinomial(alpha=1.25),
        PATIENTS,
        VISITS.mdvis,
    ),
    "gamma": (
        lambda z: jaxobj.Gamma(1.0, jnp.exp(-z)),
        sm.families.Gamma(LOG),
        PATIENTS,
        VISITS.mdvis + 1,
    ),
}


@pytest.mark.parametrize("name", GLMS)
@pytest.mark.slow
def test_weighted_glm_matches_statsmodels(name):
    family, reference, x, y = GLMS[name]
    weights = np.random.default_rng(0).integers(1, 5, len(y))
    response = np.c_[y, 7 - y] if name == "binomial" else y
    model = sm.GLM(response, x, reference, freq_weights=weights)
    want = model.fit(tol=1e-12, tol_criterion="params", scale=1.0)

    objective = jaxobj.mle_objective(jaxobj.log_likelihood(lambda w, x: family(x @ w)))
    found = fit.minimize(objective, np.zeros(x.shape[1]), x, y, sample_weight=weights)
    assert found.converged
    np.testing.assert_allclose(found.params, want.params, rtol=1e-6)

    # statsmodels reports the Fisher matrix's errors. The negative binomial has only the Hessian's.
    observed = name == "negative binomial"
    errors = posterior.laplace_approximation(
        objective,
        found.params,
        x,
        y,
        sample_weight=weights,
        curvature="hessian" if observed else "fisher",
    )
    information = -model.hessian(want.params, scale=1.0, observed=observed)
    np.testing.assert_allclose(errors.covariance, np.linalg.inv(information), rtol=1e-6)


@pytest.mark.parametrize("redundant", [False, True], ids=["reference class", "every class free"])
@pytest.mark.slow
def test_multinomial_matches_statsmodels(redundant):
    def model(w, x):
        return jaxobj.Categorical(logits=x @ (w if redundant else jnp.pad(w, ((0, 0), (1, 0)))))

    want = sm.MNLogit(VOTES.PID, VOTERS).fit(disp=False, tol=1e-12).params
    objective = jaxobj.mle_objective(jaxobj.log_likelihood(model))
    found = fit.minimize(objective, np.zeros((7, 6 + redundant)), VOTERS, VOTES.PID)
    assert found.converged
    w = np.asarray(found.params)
    np.testing.assert_allclose(w[:, 1:] - w[:, :1] if redundant else w, want, rtol=1e-6)


@pytest.mark.slow
def test_the_dispersion_is_fitted_beside_the_coefficients():
    def model(params, x):
        return jaxobj.NegativeBinomial(log_mean=x @ params[0], concentration=jnp.exp(-params[1]))

    x, y = PATIENTS[:3000], VISITS.mdvis[:3000]
    peer = sm.NegativeBinomial(y, x)
    want = peer.fit(peer.fit(disp=False, maxiter=500).params, method="newton", disp=False).params
    objective = jaxobj.mle_objective(jaxobj.log_likelihood(model))
    w, log_alpha = fit.minimize(objective, (np.zeros(x.shape[1]), 0.0), x, y).params
    np.testing.assert_allclose(np.append(w, np.exp(log_alpha)), want, rtol=1e-6)
