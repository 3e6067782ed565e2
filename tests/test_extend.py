"""A family, a KL and a prior written with public names alone, through the whole library."""

import ast
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

import jaxobj
from jaxobj import Normal, extend, fit, posterior

RNG = np.random.default_rng(0)
X = np.c_[np.ones(80), RNG.normal(size=80)]
Y = RNG.poisson(np.exp(X @ [[1.0, 0.0, 0.5], [0.5, -0.5, 0.0]]))


class Counts(jaxobj.Distribution):
    event_ndims = {"log_rates": 1}

    def __init__(self, log_rates):
        self.log_rates = jnp.asarray(log_rates)

    @property
    def event_shape(self):
        return self.log_rates.shape[-1:]

    def log_density(self, x):
        return (x * self.log_rates - jnp.exp(self.log_rates) - jax.lax.lgamma(x + 1.0)).sum(-1)

    def sample(self, key, shape=()):
        rates = jnp.broadcast_to(jnp.exp(self.log_rates), (*shape, *self.log_rates.shape))
        return jax.random.poisson(key, rates)


TRACED = []


@extend.register_kl(Counts, Counts)
def _(p, q):
    TRACED.append(p.batch_shape)
    step = q.log_rates - p.log_rates
    return (jnp.exp(p.log_rates) * (jnp.expm1(step) - step)).sum(-1)


class Logistic(jaxobj.Distribution):
    def __init__(self, loc):
        self.loc = extend.as_float(loc, "loc")

    def log_density(self, x):
        return self.log_cdf(x) + self.log_survival(x)

    def log_cdf(self, x):
        return jax.nn.log_sigmoid(x - self.loc)

    def log_survival(self, x):
        return jax.nn.log_sigmoid(self.loc - x)


class LogisticPrior(jaxobj.Prior):
    normalized = True

    def __call__(self, params):
        return Logistic(0.0).log_prob(params).sum()


def test_an_outside_family_and_prior_go_through_minimize_and_the_posterior():
    loglik = jaxobj.log_likelihood(lambda w, x: Counts(x @ w))
    objective = jaxobj.map_objective(loglik, LogisticPrior())

    def by_hand(w):
        log_joint = stats.poisson.logpmf(Y, np.exp(X @ w.reshape(2, 3))).sum()
        return -log_joint - stats.logistic.logpdf(w).sum()

    found = fit.minimize(objective, np.zeros((2, 3)), X, Y)
    best = optimize.minimize(by_hand, np.zeros(6), tol=1e-9)
    assert found.converged
    np.testing.assert_allclose(found.params.ravel(), best.x, atol=1e-4)

    # Each column is a Poisson regression of its own, whose Fisher matrix is its Hessian.
    w = best.x.reshape(2, 3)
    blocks = np.einsum("ni,nk,nj->kij", X, np.exp(X @ w), X)
    blocks += 2 * stats.logistic.pdf(w).T[:, :, None] * np.eye(2)
    evidence = -best.fun + 3 * np.log(2 * np.pi) - np.linalg.slogdet(blocks)[1].sum() / 2
    around = posterior.laplace_approximation(objective, found.params, X, Y, curvature="fisher")
    std = np.sqrt(np.diagonal(np.linalg.inv(blocks), 0, 1, 2)).T
    np.testing.assert_allclose(around.std, std, rtol=1e-4)
    assert around.log_evidence == pytest.approx(evidence, rel=1e-5)
    assert (80,) in TRACED


def test_a_kl_between_two_built_in_families_can_be_added():
    p, q = jaxobj.Laplace([0.0, 1.0], 0.5), jaxobj.Normal(0.5, log_scale=0.25)
    with pytest.raises(TypeError, match="no closed form"):
        jaxobj.kl_divergence(p, q)

    @extend.register_kl(jaxobj.Laplace, jaxobj.Normal)
    def _(p, q):
        cross = p.variance / (2 * q.variance) - q.log_prob(p.mean)
        return cross - jaxobj.entropy(p)

    def integrand(x):
        own = stats.laplace(1, 0.5)
        return own.pdf(x) * (own.logpdf(x) - stats.norm.logpdf(x, 0.5, np.exp(0.25)))

    try:
        got = jaxobj.kl_divergence(p, q)
        summed = jaxobj.kl_divergence(
            jaxobj.Independent(p), jaxobj.Independent(jaxobj.Normal([0.5] * 2, log_scale=0.25))
        )
    finally:
        extend.register_kl(jaxobj.Laplace, jaxobj.Normal)(lambda p, q: None)
    assert got[1] == pytest.approx(integrate.quad(integrand, -30, 30, points=[1])[0], rel=1e-5)
    assert summed == pytest.approx(got.sum())


def test_the_combinators_take_outside_families_and_keep_padding_working():
    rates = np.float32([[1, 2], [3, 0.5]])
    mixture = jaxobj.Mixture(Counts(np.log(rates)), probs=[[1, 3]] * 4)
    want = stats.poisson.pmf([2, 1], rates).prod(-1) @ [0.25, 0.75]
    np.testing.assert_allclose(mixture.log_prob([2, 1]), np.log([want] * 4), rtol=1e-6)
    draws = mixture.sample(jax.random.key(0), 2000)
    np.testing.assert_allclose(draws.mean((0, 1)), [0.25, 0.75] @ rates, rtol=0.05)

    def loss(loc, y, kept):
        q = jaxobj.Censored(Logistic(loc), lower=-1.0, upper=[2.0, np.inf, np.inf])
        return jaxobj.nll(q, y, sample_weight=kept)

    value, grad = jax.value_and_grad(loss)(0.5, [7.0, -np.inf, np.nan], [1, 1, 0])
    assert value == pytest.approx(-(stats.logistic.logsf(1.5) + stats.logistic.logcdf(-1.5)) / 2)
    assert grad == pytest.approx(0, abs=1e-7)

    def padded(log_rates):
        return jaxobj.nll(Counts(log_rates), [[2.0, 1.0], [np.nan, 0.0]], sample_weight=[1, 0])

    np.testing.assert_allclose(jax.grad(padded)(np.zeros(2)), [-1, 0])


@pytest.mark.parametrize("name", ["AsymmetricLaplace", "Huber", "Logistic", "Tweedie"])
def test_the_losses_are_written_with_public_names_alone(name):
    module = sys.modules[getattr(jaxobj, name).__module__]
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxobj"):
            assert {x.name for x in node.names} <= {*extend.__all__, *jaxobj.__all__}
        assert not (isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr))


def test_two_tails_of_an_outside_family_give_it_intervals_quantiles_and_truncation():
    q, twin = Logistic(1.0), stats.logistic(1)
    assert q.quantile(0.9) == pytest.approx(twin.ppf(0.9), rel=1e-6)
    assert q.log_prob_between(0, 1e-5) == pytest.approx(np.log(twin.cdf(1e-5) - twin.cdf(0)))
    kept = jaxobj.Truncated(q, lower=2.0)
    assert kept.log_prob(3.0) == pytest.approx(twin.logpdf(3) - twin.logsf(2), rel=1e-5)


class Tilted(jaxobj.Prior):
    def __call__(self, params):
        return -jnp.maximum(3 * params["w"], -params["w"]).sum() - 0.5 * params["b"] ** 2

    def kink(self, params):
        return {"w": extend.Kink(0.0, below=1.0, above=3.0), "b": None}


@pytest.mark.parametrize(
    "prior",
    [
        Tilted(),
        jaxobj.prior_from(jaxobj.AsymmetricLaplace(0.0, 0.25, level=0.75), select="w")
        + jaxobj.gaussian_prior(scale=1.0, select="b"),
    ],
    ids=["subclass", "prior_from"],
)
def test_a_two_sided_kink_shrinks_each_side_by_its_own_rate_to_exact_zeros(prior):
    targets = np.array([-2.0, -0.9, 2.9, 4.0])

    def loglik(params, y):
        return Normal(params["w"], 1.0).log_prob(y) + Normal(params["b"], 1.0).log_prob(1.0)

    start = {"w": np.zeros(4), "b": 0.0}
    found = fit.minimize(jaxobj.map_objective(loglik, prior), start, targets)
    assert found.converged and found.params["b"] == pytest.approx(0.8)
    np.testing.assert_allclose(found.params["w"], [-1, 0, 0, 1], rtol=1e-6)


@pytest.mark.parametrize("name", ["Logistic", "Huber"])
def test_a_fisher_form_is_the_mean_square_of_the_score(name):
    q = getattr(jaxobj, name)(0.5, 2.0)
    change = jax.tree.map(lambda leaf: 0.25 * leaf - 0.75, q)
    x = np.linspace(-60, 60, 20_001)
    log_prob, score = jax.jvp(lambda q: q.log_prob(x), (q,), (change,))
    want = integrate.simpson(np.exp(log_prob) * np.square(score), x=x) / 2
    assert q.fisher_form()(change) == pytest.approx(want, rel=1e-4)
