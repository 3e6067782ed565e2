"""Tails, intervals and quantiles, against SciPy. `test_accuracy.py` holds them to mpmath."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import Beta, Censored, Gamma, Normal, Poisson, StudentT, Truncated, ZeroInflated
from tests.families import FAMILIES, families, quick_jit

KEY = jax.random.key(0)


def is_distinct(family):
    """A `log_scale` row runs the same formulas as its `scale` row, if it has one."""
    return "log_scale" not in family.p or family.kind is jaxobj.Huber


def has_tails(family):
    return is_distinct(family) and family(*family.q).has_tails


def test_every_family_of_single_numbers_has_tails_but_tweedie():
    built = [family(*family.q) for family in FAMILIES.values() if family.scipy]
    assert {type(q) for q in built if not q.event_shape and not q.has_tails} == {jaxobj.Tweedie}


@families(has_tails)
@pytest.mark.slow
def test_tails_intervals_and_quantiles_match_scipy_up_to_the_edges(family):
    @quick_jit
    def results(values, x, levels):
        q = family(*values)
        return (
            q.log_cdf(x),
            q.log_survival(x),
            q.log_prob_between(x[:-1], x[1:]),
            q.quantile(levels),
        )

    values, twin = list(family.p.values()), family.scipy(*map(np.array, family.p.values()))
    x = np.float32([-inf, -0.5, 0, 0.25, 0.28125, 1, 1, 2.5, 7, inf, nan])
    levels = np.float32([0, 0.02, 0.41, 0.9, 1, nan, 2])
    below, above, between, points = map(np.asarray, results(values, x, levels))
    want = np.array([0, *(twin.cdf(float(point)) for point in x[1:-2]), 1, nan])
    for got, true in ((below, want), (above, 1 - want), (between, np.diff(want))):
        np.testing.assert_allclose(np.exp(got), true, rtol=2e-5, atol=2e-7)
    assert np.isnan(points[-2:]).all() and (np.diff(points[:-2]) >= 0).all()
    for level, point in zip(levels[1:4], points[1:4].astype(float), strict=True):
        assert twin.cdf(point - 1e-4) <= level <= twin.cdf(point + 1e-4)
    assert np.isinf(points[0]) or twin.cdf(float(points[0]) - 1e-3) == 0
    for name, value in family.invalid.items():
        broken = jax.tree.map(float, list({**family.p, name: value}.values()))
        assert all(np.isnan(found).all() for found in results(broken, x, levels)), name


@pytest.mark.parametrize(
    ("make", "twin", "at", "x"),
    [
        (Gamma, lambda a, r: stats.gamma(a, scale=1 / r), [0.5, 2.0], [0.1, 0.5, 3.0]),
        (Beta, stats.beta, [0.5, 3.0], [0.1, 0.4, 0.9]),
        (lambda df, m: StudentT(df, m, 1.0), stats.t, [4.0, 1.0], [1.0, 1.5, -8.0]),
    ],
    ids=["Gamma", "Beta", "StudentT"],
)
@pytest.mark.slow
def test_the_hessian_of_a_tail_and_the_gradient_of_a_quantile_are_right(make, twin, at, x, x64):
    at, x, steps = np.array(at), np.array(x), 1e-4 * np.eye(2)

    def difference(function):
        return lambda p: np.array([function(p + h) - function(p - h) for h in steps]) / 2e-4

    got = quick_jit(jax.hessian(lambda p: make(*p).log_cdf(x).sum()))(at)
    want = difference(difference(lambda p: twin(*p).logcdf(x).sum()))(at)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    levels = np.array([1e-3, 0.5, 0.9])
    got = quick_jit(jax.grad(lambda p: make(*p).quantile(levels).sum()))(at)
    np.testing.assert_allclose(got, difference(lambda p: twin(*p).ppf(levels).sum())(at), 1e-6)


def test_a_count_quantile_is_the_least_count_that_reaches_the_level():
    levels = np.float32([1e-30, 0.05, 0.5, 0.999])
    np.testing.assert_array_equal(
        Poisson(rate=1e6).quantile(levels), stats.poisson.ppf(levels.astype(float), 1e6)
    )
    ties = jaxobj.Categorical(probs=[1, 2, 0, 1]).quantile([0, 0.25, 0.26, 0.75, 0.76, 1])
    np.testing.assert_array_equal(ties, [0, 0, 1, 1, 3, 3])


def test_an_interval_has_a_finite_gradient_far_out_and_none_where_it_is_padding():
    lower, upper = np.float32([40, 0, -inf, nan, 2, 3]), np.float32([41, 1e-6, inf, 1, 2, 1])
    gradient = jax.grad(lambda m: Normal(m, 1.0).log_prob_between(lower, upper).sum())(np.zeros(6))
    np.testing.assert_allclose(gradient, [stats.truncnorm(40, 41).mean(), 5e-7, 0, 0, 0, 0], 1e-5)


@pytest.mark.parametrize(("lower", "upper"), [(30, inf), (-inf, -200), (-1e-6, 2e-6), (8, 8.01)])
def test_truncated_draws_are_right_far_in_a_tail_and_in_a_narrow_interval(lower, upper):
    draws = Truncated(Normal(0.0, 1.0), lower=lower, upper=upper).sample(KEY, 5000)
    assert ((draws >= np.float32(lower)) & (draws <= np.float32(upper))).all()
    assert stats.kstest(np.asarray(draws, float), stats.truncnorm(lower, upper).cdf).pvalue > 1e-3


def test_a_censored_count_scores_its_bound_too_and_a_hurdle_has_no_other_zeros():
    twin = stats.poisson(3)
    got = Censored(Poisson(rate=3.0), lower=1, upper=[5, 5, 4.5]).log_prob([0, 5, 5])
    np.testing.assert_allclose(got, [twin.logcdf(1), twin.logsf(4), twin.logsf(4)], rtol=1e-6)
    hurdle = ZeroInflated(Truncated(Poisson(rate=3.0), lower=1), probs=0.25)
    want = np.log([0.25, 0.75 * twin.pmf(2) / twin.sf(0)])
    np.testing.assert_allclose(hurdle.log_prob([0, 2]), want, rtol=1e-6)


def test_extra_zeros_add_to_a_probability_at_zero_but_not_to_a_density():
    tobit = Censored(Normal(0.0, 1.0), lower=[0.0, -1.0])
    np.testing.assert_allclose(
        np.exp(ZeroInflated(tobit, probs=0.5).log_prob(0.0)), [0.75, 0.5], 1e-6
    )


@pytest.mark.parametrize(
    ("make", "entropy"),
    [
        (lambda a: Beta(a, a), lambda a: stats.beta(a, a).entropy()),
        (lambda a: Gamma(a / 10, 2.0), lambda a: stats.gamma(a / 10, scale=0.5).entropy()),
        pytest.param(
            lambda a: jaxobj.Dirichlet(jnp.full(3, a / 10)),
            lambda a: stats.dirichlet([a / 10] * 3).entropy(),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda a: jaxobj.Mixture(Beta(jnp.full(2, a), a), probs=[1, 3]),
            lambda a: stats.beta(a, a).entropy(),
            marks=pytest.mark.slow,
        ),
        (lambda a: Normal(1e8, a), lambda a: stats.norm(0, a).entropy()),
    ],
    ids=["Beta", "Gamma", "Dirichlet", "Mixture", "Normal"],
)
def test_draws_that_are_rounded_away_still_estimate_the_entropy_and_its_gradient(make, entropy):
    got = quick_jit(
        jax.value_and_grad(lambda a: -make(a).sample_and_log_prob(KEY, 20_000)[1].mean())
    )(0.1)
    np.testing.assert_allclose(
        got, [entropy(0.1), (entropy(0.1001) - entropy(0.0999)) / 2e-4], 0.04
    )


@families(is_distinct)
@pytest.mark.slow
def test_a_draws_log_probability_is_that_of_the_same_draw_from_sample(family):
    @quick_jit
    def results(q):
        draws, log_prob = q.sample_and_log_prob(KEY, 50)
        return draws, log_prob, q.sample(KEY, 50), q.log_prob(draws)

    draws, log_prob, same, want = results(family(*family.batch()[:-1]))
    np.testing.assert_allclose(draws, same, rtol=1e-6)
    np.testing.assert_allclose(log_prob, want, rtol=1e-4, atol=1e-4, strict=True)


def test_a_saturated_tanh_normal_has_the_exact_log_probability_and_gradient():
    def mean(loc):
        draws, log_prob = jaxobj.TanhNormal(loc, 1.0).sample_and_log_prob(KEY, 100)
        return log_prob.mean(), draws

    (value, draws), gradient = jax.value_and_grad(mean, has_aux=True)(30.0)
    y = np.asarray(Normal(30.0, 1.0).sample(KEY, 100), float)
    want = (stats.norm.logpdf(y, 30) + 2 * np.log(np.cosh(y))).mean()
    np.testing.assert_allclose([value, gradient], [want, 2], rtol=1e-5)
    assert np.isfinite(jaxobj.TanhNormal(30.0, 1.0).log_prob(draws)).all()


@pytest.mark.parametrize("form", ["logits", "probs"])
def test_a_top_k_with_its_rest_compares_k_plus_one_outcomes(form):
    teacher, student = special.softmax(np.random.default_rng(0).normal(size=(2, 3, 9)), -1)
    indices = np.argsort(-teacher)[:, :4]

    def lumped(probs):
        top = np.take_along_axis(probs, indices, -1)
        return np.c_[top, 1 - top.sum(-1)]

    def predict(probs):
        return jaxobj.Categorical(**{form: probs if form == "probs" else np.log(probs) + 20})

    want = lumped(teacher)
    p = jaxobj.TopK(indices, 9, probs=want[:, :-1], rest=want[:, -1])
    divergence, entropy = (
        stats.entropy(want, lumped(student), axis=-1),
        stats.entropy(want, axis=-1),
    )
    np.testing.assert_allclose(jaxobj.kl_divergence(p, predict(student)), divergence, rtol=1e-5)
    np.testing.assert_allclose(
        jaxobj.cross_entropy(p, predict(student)), entropy + divergence, 1e-5
    )
    np.testing.assert_allclose(jaxobj.entropy(p), entropy, rtol=1e-5)
    np.testing.assert_allclose(jaxobj.kl_divergence(p, predict(teacher)), 0, atol=1e-10)
    with pytest.raises(TypeError, match="leave rest= out"):
        p.log_prob(0)


def test_a_tweedie_that_overflows_or_has_no_mean_keeps_a_finite_gradient():
    def log_prob(log_mean, power, y):
        return jaxobj.Tweedie(log_mean=log_mean, dispersion=1.0, power=power).log_prob(y)

    log_mean, y = np.float32([[-inf, -inf, 200, -200, -200], [0, 1, 1, 1, 0]])
    both = quick_jit(jax.vmap(jax.value_and_grad(log_prob, (0, 1)), (0, None, 0)))
    value, gradients = both(log_mean, 1.5, y)
    np.testing.assert_allclose(value, [0, -inf, -inf, -inf, 0], atol=1e-30)
    np.testing.assert_allclose(gradients, 0, atol=1e-30)


@pytest.mark.slow
def test_a_certain_count_has_the_one_sided_gradient_of_its_tail():
    assert jax.grad(lambda rate: Poisson(rate=rate).log_cdf(0))(0.0) == -1
    assert jax.grad(lambda p: jaxobj.Binomial(5, probs=p).log_survival(4))(1.0) == 5
    assert StudentT(0.5, 0.0, 1.0).quantile(1e-30) == -inf
    assert jaxobj.Logistic(0, 1).log_prob_between(1 - 2**31, 2**31 - 1) == 0
