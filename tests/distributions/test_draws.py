"""Draws, moments and the forms of parameters, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import Binomial, Gamma, Mixture, Normal, Poisson
from tests.families import families

KEY, COUNT = jax.random.key(0), 20_000
KOLMOGOROV = 1.95 / COUNT**0.5  # A true sampler exceeds this once in a thousand.


def is_not_of_classes(family):
    return family.kind is not jaxobj.Categorical


def distance(draws, cdf):
    points, counts = np.unique(np.asarray(draws, float), return_counts=True)
    return np.abs(np.cumsum(counts) / len(draws) - cdf(points)).max()


def moment(frozen, name):
    if hasattr(frozen, "cov_object"):
        return frozen.mean if name == "mean" else np.diag(frozen.cov)
    return getattr(frozen, name)()


@families(is_not_of_classes, costly=True)
def test_draws_follow_the_distribution_and_moments_match_scipy(family):
    *columns, _ = family.batch()
    q, twins = (
        family(*columns),
        [family.scipy(*row) for row in zip(*family.batch(float)[:-1], strict=True)],
    )
    draws = np.asarray(q.sample(KEY, (COUNT,)))
    assert draws.shape == (COUNT, 3, *q.event_shape) and draws.dtype == np.float32
    assert abs(np.corrcoef(draws.reshape(COUNT, 3, -1)[:, ::2, 0].T)[0, 1]) < 0.03
    for row, twin in enumerate(twins):
        if hasattr(twin, "alpha"):
            assert distance(draws[:, row, 0], stats.beta(*twin.alpha).cdf) < KOLMOGOROV
        elif q.event_shape:
            total = stats.norm(twin.mean.sum(), twin.cov.sum() ** 0.5)
            assert distance(draws[:, row].sum(-1), total.cdf) < KOLMOGOROV
        else:
            assert distance(draws[:, row], twin.cdf) < KOLMOGOROV
    for ours, theirs in (("mean", "mean"), ("variance", "var")):
        if hasattr(q, ours):
            want = np.array([moment(twin, theirs) for twin in twins])
            if family.kind is jaxobj.StudentT:  # SciPy gives a Cauchy an infinite mean.
                want = np.where(columns[0] <= 1, np.nan, want)
            np.testing.assert_allclose(getattr(q, ours), want, rtol=1e-5, strict=False)
    if hasattr(q, "mode") and not q.point_masses:
        assert (q.log_prob(q.mode) >= np.max(q.log_prob(draws), 0) - 1e-6).all()


@pytest.mark.parametrize(
    ("q", "twin"),
    [
        (Poisson(rate=[9e3, 1e8]), stats.poisson([9e3, 1e8])),
        (Binomial(2**26, probs=[2**-20, 0.75]), stats.binom(2**26, [2**-20, 0.75])),
        (Gamma([0.1, 1e8], 1.0), stats.gamma([0.1, 1e8])),
    ],
)
@pytest.mark.slow
def test_draws_stay_right_where_rejection_sampling_is_inaccurate(q, twin):
    ordered = np.sort(np.asarray(q.sample(KEY, COUNT), float), 0)
    middle = (twin.cdf(ordered) + twin.cdf(ordered - q.discrete)) / 2
    ranks = stats.rankdata(ordered, axis=0) / COUNT
    assert np.abs(ranks - middle).max() < KOLMOGOROV


@pytest.mark.parametrize(
    ("make", "mean"),
    [
        (lambda a, b: Gamma(a, b), lambda a, b: a / b),
        (lambda a, b: jaxobj.Beta(a, b), lambda a, b: a / (a + b)),
        (lambda a, b: jaxobj.Weibull(a, b), lambda a, b: b * special.gamma(1 + 1 / a)),
        (lambda a, b: jaxobj.LogNormal(a, b), lambda a, b: np.exp(a + b * b / 2)),
    ],
)
@pytest.mark.slow
def test_the_gradient_of_draws_is_that_of_the_mean(make, mean):
    at = np.array([1.5, 0.5])
    got = jax.jit(jax.grad(lambda x: make(*x).sample(KEY, COUNT).mean()))(at)
    want = [(mean(*(at + h)) - mean(*(at - h))) / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(got, want, atol=0.03 * np.abs(want).max())


def test_a_mixtures_draw_has_a_gradient_in_its_components_and_refuses_one_in_its_weights():
    def mean(locs, logits, keep=lambda x: x):
        return keep(Mixture(Normal(locs, 1.0), logits=logits).sample(KEY, COUNT)).mean()

    locs, logits = np.float32([-10, 10]), np.log([1, 3])
    np.testing.assert_allclose(jax.grad(mean)(locs, logits), [0.25, 0.75], rtol=0.05)
    for gradient in (jax.grad(mean, 1), jax.jit(jax.grad(mean, (0, 1)))):
        with pytest.raises(TypeError, match="Sum over the components"):
            gradient(locs, logits)
    assert not jax.grad(mean, 1)(locs, logits, jax.lax.stop_gradient).any()


def test_shared_components_are_drawn_anew_for_each_row():
    q = Mixture(Normal([-5.0, 5.0], 1.0), probs=[[1, 0], [1, 0], [0, 1]])
    draws = q.sample(KEY)
    assert np.sign(draws).tolist() == [-1, -1, 1] and draws[0] != draws[1]


@families(is_not_of_classes)
def test_an_invalid_parameter_gives_nan_draws_and_moments(family):
    for name, value in family.invalid.items():
        columns = family.batch()[:-1]
        columns[list(family.p).index(name)][0] = value
        q = family(*columns)
        found = [getattr(q, x) for x in ("mean", "variance", "mode") if hasattr(q, x)]
        for values in (q.sample(KEY, COUNT)[0], *found):
            assert np.isnan(values[0]).any(), name


def test_an_empirical_distribution_draws_and_averages_by_weight():
    q = jaxobj.Empirical([4.0, 1.0, np.nan, 1.0], sample_weight=[1, 2, 0, 1])
    assert (q.mean, q.variance, q.mode) == (1.75, 1.6875, 1)
    assert distance(q.sample(KEY, COUNT), lambda x: np.where(x < 4, 0.75, 1)) < KOLMOGOROV


def test_a_parameter_reads_the_same_in_every_form():
    factor = np.array([[2.0, 0.0], [0.5, 1.0]])
    pairs = [
        (Normal(0, log_scale=np.log(3)).scale, 3),
        (jaxobj.Weibull(2, 3).log_scale, np.log(3)),
        (jaxobj.Bernoulli(logits=-20).probs, special.expit(-20)),
        (Binomial(3, probs=0.25).logits, -np.log(3)),
        (Poisson(log_rate=1).rate, np.e),
        (jaxobj.NegativeBinomial(mean=2, concentration=1).log_mean, np.log(2)),
        (jaxobj.MultivariateNormal([0, 0], scale_tril=factor).covariance, factor @ factor.T),
        (jaxobj.MultivariateNormal([0, 0], covariance=factor @ factor.T).scale_tril, factor),
        (Mixture(Normal(jnp.zeros(2), 1), logits=[0, np.log(3)]).probs, [0.25, 0.75]),
    ]
    for got, want in pairs:
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_seed_is_not_taken_for_a_key():
    with pytest.raises(TypeError, match=r"jax.random.key\(0\)"):
        Normal(0, 1).sample(0)
