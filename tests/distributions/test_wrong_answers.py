"""Inputs that once gave a plausible wrong number, or an error from deep inside."""

from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxobj
from jaxobj import Bernoulli, Binomial, Censored, Independent, Mixture, Normal, Poisson, StudentT

KEY = jax.random.key(0)


@pytest.mark.parametrize("logit", [1e7, -1e9])
def test_a_mixture_draws_by_its_weights_at_any_offset_of_the_logits(logit):
    draws = Mixture(Normal([-10.0, 10.0], 1.0), logits=[logit, logit]).sample(KEY, 20_000)
    assert (draws > 0).mean() == pytest.approx(0.5, abs=0.015)


def test_a_sample_of_zero_weight_is_never_drawn():
    weights = np.random.default_rng(0).random(200_000) * (np.arange(200_000) % 2)
    draws = jaxobj.Empirical(np.arange(200_000), sample_weight=weights).sample(KEY, 1_000_000)
    assert (np.asarray(draws) % 2 == 1).all()
    assert weights[draws].mean() == pytest.approx(2 / 3, abs=2e-3)


def test_a_sparse_dirichlet_scores_its_own_draws():
    q = jaxobj.Dirichlet([0.01] * 3)
    assert np.isfinite(q.log_prob(q.sample(KEY, 20_000))).all()


def test_a_binomial_never_exceeds_trials_that_float32_rounds_up():
    q = Binomial(2**24 + 3, logits=30.0)
    assert int(q.sample(KEY)) == int(q.mode) == int(q.quantile(0.5)) == 2**24 + 2


def test_a_label_that_rounding_has_pushed_out_of_range_counts_as_its_end():
    def both(labels):
        return jax.value_and_grad(lambda z: Bernoulli(logits=z).log_prob(labels).sum())(np.ones(2))

    np.testing.assert_equal(*(jax.device_get(both(y)) for y in ([1.0000005, -9e-6], [1.0, 0.0])))
    assert (Bernoulli(logits=1.0).log_prob([1.001, -0.001]) == -inf).all()


def test_a_mixture_refuses_components_that_are_censored_at_different_bounds():
    def log_prob(lower):
        q = Mixture(Censored(Normal(np.zeros(2), 1.0), lower=lower), logits=np.zeros(2))
        return q.log_prob([0.5, 0.0])

    with pytest.raises(ValueError, match="Censor the mixture"):
        log_prob(np.array([0.0, 1.0]))
    assert np.isnan(jax.jit(log_prob)(np.array([0.0, 1.0]))).all()
    np.testing.assert_allclose(log_prob(np.zeros(2)), [stats.norm.logpdf(0.5), np.log(0.5)], 1e-6)


def test_a_subnormal_observation_counts_as_zero_on_every_device():
    for q in (jaxobj.LogNormal(0.0, 1.0), jaxobj.Weibull(2.0, log_scale=0.0)):
        assert q.log_prob(1e-42) == q.log_cdf(1e-42) == -inf


def test_infinite_degrees_of_freedom_give_the_normal():
    def values(q):
        found = q.log_prob(9.0), q.log_cdf(-30.0), q.quantile(0.9), jaxobj.entropy(q)
        return jnp.stack([*found, q.mean, q.variance])

    twin = stats.norm(1, 2)
    want = [twin.logpdf(9), twin.logcdf(-30), twin.ppf(0.9), twin.entropy(), 1, 4]
    np.testing.assert_allclose(values(StudentT(inf, 1.0, 2.0)), want, rtol=1e-6)
    gradient = jax.grad(lambda p: StudentT(*p).log_prob(9.0))(np.array([inf, 1, 2]))
    np.testing.assert_allclose(gradient, [0, 2, 7.5], rtol=1e-6)


def test_a_pair_with_an_entropy_and_a_kl_has_a_cross_entropy():
    p, q = (Independent(Poisson(rate=rates)) for rates in ([2.0, 0.5], [3.0, 1.0]))
    k = np.arange(60)[:, None]
    want = -(stats.poisson.pmf(k, [2, 0.5]) * stats.poisson.logpmf(k, [3, 1])).sum()
    assert jaxobj.cross_entropy(p, q) == pytest.approx(want, rel=1e-6)


def test_a_prior_of_single_numbers_beside_a_code_of_vectors_is_told_to_use_independent():
    with pytest.raises(TypeError, match=r"Give q .* \(3,\) and wrap it in Independent"):
        jaxobj.kl_divergence(Independent(Normal(np.zeros((5, 3)), 1.0)), Normal(0.0, 1.0))


@pytest.mark.parametrize(("first", "second"), [(1e-20, 1.0), (1e25, 1e25)])
def test_a_product_of_gaussians_holds_scales_whose_precision_is_out_of_range(first, second):
    prior = jaxobj.gaussian_product(*(jaxobj.gaussian_prior(scale=x) for x in (first, second)))
    scale = (first**-2 + second**-2) ** -0.5
    value, gradient = jax.value_and_grad(prior)(jnp.float32(scale))
    np.testing.assert_allclose(
        [value, gradient], [stats.norm.logpdf(scale, 0, scale), -1 / scale], 1e-6
    )


def test_a_subclass_of_penalty_has_a_repr():
    class Huge(jaxobj.Penalty):
        def __init__(self):
            self.power = 4.0

        def __call__(self, params):
            return (params**self.power).sum()

    assert repr(Huge()) == "Huge(power=4.0)" and jax.jit(lambda f: f(jnp.ones(2)))(Huge()) == 2
