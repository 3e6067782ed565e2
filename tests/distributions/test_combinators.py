"""The edges of distributions made of others, of tails, and of shares."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import Beta, Censored, Independent, Mixture, Normal, Poisson, Weibull, ZeroInflated

CLAIMS = jaxobj.Tweedie(mean=[1.0, 2.0], dispersion=1.0, power=1.5)


def test_the_gradient_and_curvature_at_a_weight_of_zero_are_the_true_ones():
    ratio = stats.norm.pdf(2, 3) / stats.norm.pdf(2, 0)

    def mixed(w):
        return Mixture(Normal([0.0, 3.0], 1.0), probs=jnp.stack([1 - w, w])).log_prob(2.0)

    def inflated(w):
        return ZeroInflated(Poisson(rate=np.log(ratio)), probs=w).log_prob(0)

    for function in (mixed, inflated):
        grad, curvature = jax.jit(jax.value_and_grad(jax.grad(function)))(0.0)
        np.testing.assert_allclose([grad, curvature], [ratio - 1, -((ratio - 1) ** 2)], 1e-5)


@pytest.mark.parametrize("weights", [{"probs": [1.0, 0.0]}, {"logits": [0.0, -inf]}])
def test_a_component_of_no_weight_has_no_part_however_well_it_fits(weights):
    def log_prob(loc):
        return Mixture(Normal(loc, 1.0), **weights).log_prob(100.0)

    value, gradient = jax.value_and_grad(log_prob)(jnp.array([0.0, 100.0]))
    assert value == pytest.approx(stats.norm.logpdf(100))
    np.testing.assert_allclose(gradient, [100, 0], rtol=1e-6)


def test_a_mixture_of_masked_classes_and_one_of_vectors():
    logits, mask = np.float32([[0, 1, 2], [2, 0, 5]]), np.array([[1, 1, 0], [1, 0, 0]], bool)
    q = Mixture(jaxobj.Categorical(logits=logits, where=mask), probs=[3, 1])
    want = np.array([0.75, 0.25]) @ special.softmax(np.where(mask, logits, -inf), -1)
    np.testing.assert_allclose(np.exp(q.log_prob([0, 1, 2, -100])), [*want, 0], rtol=1e-6)

    q = Mixture(Independent(Normal(logits, 1.0)), logits=np.zeros((4, 2)))
    want = special.logsumexp(stats.norm.logpdf(1, logits).sum(-1), b=0.5)
    np.testing.assert_allclose(q.log_prob(np.ones(3)), np.full(4, want), rtol=1e-6)
    assert q.sample(jax.random.key(0), 5).shape == (5, 4, 3)
    np.testing.assert_allclose(q.variance[0], 1 + logits.var(0))


def test_the_kl_adds_up_over_the_event_however_it_was_nested():
    p = Independent(Independent(Normal(np.ones((5, 4, 3)), 1.0)))
    np.testing.assert_array_equal(
        jaxobj.kl_divergence(p, Independent(Normal(np.zeros((4, 3)), 1.0), 2)), [6] * 5
    )


def test_a_mixture_keeps_its_rows_out_of_vmap():
    locs, scales = np.float32([[0, 1], [2, 3]]), np.float32([1, 2])
    q = jax.vmap(lambda m, s: Mixture(Normal(m, s), probs=[1, 1]))(locs, scales)
    want = np.log(stats.norm.pdf(0, locs, scales[:, None]).mean(-1))
    np.testing.assert_allclose(q.log_prob(0.0), want, rtol=1e-6)


def test_bounds_differ_by_row_and_may_be_infinite():
    lower, upper = np.array([-inf, 0, 0, -inf, 2, nan]), np.array([inf, 40, 40, 1, 1, 1])
    y = np.array([0.5, -3, inf, 0.5, 0.5, 0.5])

    def total(loc):
        log_prob = Censored(Normal(loc, 1.0), lower=lower, upper=upper).log_prob(y)
        return log_prob[:4].sum(), log_prob

    gradient, got = jax.grad(total, has_aux=True)(jnp.zeros(6))
    inside, tail = stats.norm.logpdf(0.5), stats.norm.logsf(40)
    np.testing.assert_allclose(got, [inside, np.log(0.5), tail, inside, nan, nan], rtol=1e-6)
    hazards = np.exp(stats.norm.logpdf([0, 40]) - stats.norm.logsf([0, 40]))
    np.testing.assert_allclose(gradient, [0.5, -hazards[0], hazards[1], 0.5, 0, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "twin"),
    [
        (lambda s: Normal(1.0, s), stats.norm(1, 2)),
        (lambda s: jaxobj.Laplace(1.0, s), stats.laplace(1, 2)),
        (lambda s: jaxobj.LogNormal(0.0, s), stats.lognorm(2)),
        (lambda s: Weibull(1.5, s), stats.weibull_min(1.5, scale=2)),
        (lambda s: Mixture(Normal(np.ones(2), s), logits=[0, 1]), stats.norm(1, 2)),
    ],
)
def test_tails_at_the_ends_of_the_line(make, twin):
    x = np.array([-inf, inf, nan, -1, 0, 1, 3])
    for method, want in (("log_cdf", twin.logcdf(x)), ("log_survival", twin.logsf(x))):
        got, grads = jax.jvp(lambda s, name=method: getattr(make(s), name)(x), (2.0,), (1.0,))
        np.testing.assert_allclose(got, want, rtol=1e-6)
        assert not grads[:3].any() and np.isfinite(grads).all()
        assert np.isnan(getattr(make(jnp.array(-1.0)), method)(x)).all()


def test_the_curvature_of_a_far_normal_tail_is_right():
    z = np.array([-1e3, -30, -3, 0, 3])
    hazard = 1 / (np.sqrt(np.pi / 2) * special.erfcx(-z / np.sqrt(2)))
    got = jax.vmap(jax.grad(jax.grad(Normal(0.0, 1.0).log_cdf)))(z)
    np.testing.assert_allclose(got, -hazard * (hazard + z), rtol=1e-4)


def test_densities_at_the_ends_of_their_supports():
    a = np.array([0.5, 1, 3])
    for got, want in (
        (Beta(a, 2).log_prob(0), stats.beta.logpdf(0, a, 2)),
        (Beta(2, a).log_prob(1), stats.beta.logpdf(1, 2, a)),
        (Weibull(a, 2).log_prob(0), [inf, -np.log(2), -inf]),
        (jaxobj.Dirichlet([1, 1, 2]).log_prob([[0, 0.5, 0.5], [1, 0, 0]]), [np.log(3), -inf]),
    ):
        np.testing.assert_allclose(got, want, rtol=1e-6)
    for family in (Beta, Weibull):
        assert not jax.grad(lambda a, f=family: f(a, 2).log_prob(0)[::2].sum())(a).any()
    np.testing.assert_array_equal(
        Beta([0.5, 1, 2, 1, 1], [0.5, 1, 1, 0.5, 3]).mode, [nan, nan, 1, 1, 0]
    )


def test_certain_counts_have_no_entropy():
    rate, grad = jax.value_and_grad(lambda r: jaxobj.entropy(Poisson(rate=r)))(0.0)
    assert rate == grad == 0
    assert not jaxobj.entropy(jaxobj.Binomial([0, 5, 5], probs=[0.5, 0, 1])).any()
    assert np.isnan(jaxobj.entropy(jaxobj.Binomial(2.5, probs=0.5)))


def test_a_rate_that_overflows_has_the_entropy_of_its_gaussian():
    found = jax.value_and_grad(lambda z: jaxobj.entropy(Poisson(log_rate=z)))(100.0)
    np.testing.assert_allclose(found, [stats.norm(scale=np.exp(50)).entropy(), 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Independent(Normal(0, 1)), ValueError, "batch has shape"),
        (lambda: Mixture([Normal(0, 1)] * 2, probs=[1, 1]), TypeError, "one jaxobj distribution"),
        (lambda: Mixture(Normal(np.zeros((2, 3)), 1), probs=[1, 1]), ValueError, "last axis"),
        (lambda: ZeroInflated(jaxobj.Dirichlet([1, 1]), probs=0.5), TypeError, "single numbers"),
        (lambda: Censored(CLAIMS, upper=3), TypeError, "this Tweedie has none"),
        (
            lambda: Censored(Mixture(CLAIMS, probs=[1, 1]), lower=1),
            TypeError,
            "of Tweedie has none",
        ),
        (lambda: CLAIMS.quantile(0.5), TypeError, "draws of sample"),
        (lambda: Normal(0, 1).quantile(95), ValueError, "between 0 and 1"),
        (lambda: Normal(0, 1).log_prob_between([0, 1], [[2], [3]]), ValueError, r"\(2, 2\)"),
        (lambda: jaxobj.Truncated(Normal(0, 1), lower=1, upper=1), ValueError, "below upper"),
        (lambda: jaxobj.TanhNormal(0, 1).mean, AttributeError, "quantile"),
        (lambda: Censored(Normal(0, 1), lower=1, upper=0), ValueError, "below upper"),
        (lambda: Censored(Normal(np.zeros(3), 1), upper=np.ones((3, 1))), ValueError, r"\(3, 3\)"),
        (lambda: jaxobj.Dirichlet(1.0), ValueError, "two or more"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
