"""Raw data in a direct call: dates, large integers, pandas indexes, padding and weights."""

import datetime
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import Binomial, Empirical, Normal, Poisson, cross_entropy, entropy, mse, nll

DAYS = pd.date_range("2020-01-01", periods=3)
SECONDS = 1_700_000_000 + np.arange(60)


@pytest.mark.parametrize(
    "dates",
    [
        pd.DataFrame({"x": [1.0, 2.0, 3.0], "day": DAYS}),
        pd.DataFrame({"x": [1, 2, 3], "wait": DAYS - DAYS[0]}),
        pd.Series(DAYS.tz_localize("UTC")),
        [datetime.date(2020, 1, 1)],
        np.array([1.0, np.datetime64("2020")], object),
    ],
)
def test_dates_are_refused(dates):
    with pytest.raises(TypeError, match="dates as numbers"):
        jaxobj.weighted_mean(dates)


def test_the_squared_error_of_large_integers_is_exact():
    assert mse(SECONDS + 10, SECONDS) == pytest.approx(100)
    assert jax.jit(mse)(SECONDS + 10, SECONDS) == pytest.approx(100)
    assert mse(pd.Series(1000 * SECONDS + 10), list(1000 * SECONDS)) == pytest.approx(100)
    assert mse(SECONDS + 0.5, SECONDS) == pytest.approx(0.25)
    grads = jax.jit(jax.grad(mse))(jnp.full(60, 1.7e9), SECONDS)
    np.testing.assert_allclose(grads, -np.arange(60) / 30, rtol=1e-6)


def test_a_large_integer_observation_is_accurate():
    want = stats.norm.logpdf(np.arange(60), 0, 10)
    np.testing.assert_allclose(Normal(1.7e9, 10.0).log_prob(SECONDS), want, rtol=1e-6)
    vectors = jaxobj.MultivariateNormal([1.7e9], covariance=[[100.0]])
    np.testing.assert_allclose(vectors.log_prob(SECONDS[:, None]), want, rtol=1e-6)
    assert Empirical(SECONDS).log_prob(1.7e9) == pytest.approx(-np.log(60))


@pytest.mark.parametrize(
    ("call", "right"),
    [
        (lambda: entropy(Empirical(np.arange(1000) + 3 * 10**9)), np.log(1000)),
        (lambda: entropy(Empirical(np.arange(1000) + 3e9)), np.log(1000)),
        (
            lambda: Binomial(3 * 10**9 + 1, logits=19.5).log_prob(3 * 10**9),
            stats.binom.logpmf(1, 3 * 10**9 + 1, special.expit(-19.5)),
        ),
        (
            lambda: nll(Binomial(3e9, logits=19.5), [3 * 10**9 - 10], sample_weight=[1]),
            -stats.binom.logpmf(10, 3 * 10**9, special.expit(-19.5)),
        ),
        (lambda: nll(Normal(SECONDS, 1), SECONDS + 10), -stats.norm.logpdf(10)),
    ],
)
def test_integers_that_float32_would_round_are_refused_and_right_under_x64(call, right):
    with pytest.raises(ValueError, match="x64"):
        call()
    with jax.enable_x64(True):
        assert call() == pytest.approx(right, rel=1e-5)


def test_an_integer_location_is_nan_under_jit_only_where_its_rounding_shows():
    log_prob = jax.jit(lambda loc, scale: Normal(loc, scale).log_prob(loc))
    assert np.isnan(log_prob(SECONDS, 1.0)).tolist() == [False] + [True] * 59
    assert np.isfinite(log_prob(SECONDS, 1e8)).all()


@pytest.mark.parametrize(
    "call",
    [
        mse,
        lambda a, b: nll(Normal(a, 1), b),
        lambda a, b: entropy(Normal(a, scale=b)).sum(),
        lambda a, b: jaxobj.kl_divergence(Normal(a, 1), Normal(b, 1)).sum(),
        lambda a, b: nll(jaxobj.ZeroInflated(Poisson(rate=a), probs=0.5), b),
        lambda a, b: jaxobj.weighted_mean(a, sample_weight=b),
        lambda a, b: nll(Normal(0, 1), a, sample_weight=b),
        lambda a, b: Empirical(a, sample_weight=b).mean,
        lambda a, b: jaxobj.mle_objective(lambda _, x, y: Normal(x, 1).log_prob(y))(0.0, a, b),
    ],
)
def test_pandas_rows_in_another_order_are_refused(call):
    column = pd.Series([1.0, 2.0, 4.0])
    assert np.isfinite(call(column[::-1], column[::-1]))
    with pytest.raises(ValueError, match="different pandas indexes"):
        call(column, column[::-1])


def test_an_index_of_classes_is_not_one_of_rows_and_no_index_joins_the_pytree():
    labels = pd.Series([1, 0], index=[7, 3])
    assert nll(jaxobj.Categorical(probs=labels.value_counts()), labels) == pytest.approx(np.log(2))
    assert len(jax.tree.leaves(pickle.loads(pickle.dumps(Normal(labels, 1))))) == 2


class Shifted:
    """A log-normal above `shift`, with nothing but a `log_prob`."""

    def __init__(self, loc, shift):
        self.loc, self.shift = loc, shift

    def log_prob(self, x):
        loc, shift = (jnp.broadcast_to(a, x.shape) for a in (self.loc, self.shift))
        return jax.scipy.stats.norm.logpdf(jnp.log(x - shift), loc) - jnp.log(x - shift)


def from_numpyro(loc, shift):
    dist = pytest.importorskip("numpyro.distributions")
    move = dist.transforms.AffineTransform(shift, 1.0)
    return dist.TransformedDistribution(dist.LogNormal(loc, 1.0), move)


def from_distrax(loc, shift):
    distrax = pytest.importorskip("distrax")
    grow = distrax.Lambda(jnp.exp, jnp.log, lambda x: x, lambda y: -jnp.log(y), event_ndims_in=0)
    return distrax.Transformed(
        distrax.Normal(loc, 1.0), distrax.Chain([distrax.Shift(shift), grow])
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [Shifted, from_numpyro, from_distrax])
def test_padding_is_replaced_from_each_rows_own_support(make):
    def loss(loc):
        q = make(loc, jnp.array([0.0, 10.0, 1e4]))
        return nll(q, [1.0, 11.0, np.nan], sample_weight=[True, False, False])

    with jax.numpy_rank_promotion("allow"):
        for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
            np.testing.assert_array_equal(gradient(jnp.ones(3)), [1, 0, 0])


def test_an_empirical_target_of_zero_weight_has_no_nan_gradient():
    def loss(loc):
        target = Empirical([[-5.0, 0.0], [1.0, 11.0]], sample_weight=[0, 0])
        return cross_entropy(target, Shifted(loc, jnp.array([0.0, 10.0]))).sum()

    np.testing.assert_array_equal(jax.grad(loss)(jnp.ones(2)), [0, 0])


@pytest.mark.parametrize(
    "make",
    [
        lambda z: Poisson(rate=z),
        lambda z: Poisson(log_rate=z),
        lambda z: jaxobj.NegativeBinomial(mean=z, concentration=z),
        lambda z: Binomial([5, 3e38], probs=z),
        lambda z: jaxobj.ZeroInflated(Poisson(rate=z), probs=z),
        lambda z: jaxobj.Weibull(1 + z, z),
        lambda z: jaxobj.Censored(Normal(z, z), upper=3e38),
    ],
)
@pytest.mark.slow
def test_a_fill_value_of_zero_weight_leaves_the_gradient_alone(make):
    gradient = jax.grad(lambda z, y: nll(make(z), y, sample_weight=[1.0, 0.0]))
    np.testing.assert_allclose(
        gradient(0.01, [2, 3e38]), gradient(0.01, [2.0, 1.0]), 1e-6, 0, False
    )


def test_the_gradient_of_many_look_ups_in_an_empirical_is_accurate():
    y = np.random.default_rng(0).integers(3, size=10**6)
    weights = np.array([3.0, 2.0, 1.0])
    got = jax.grad(lambda w: nll(Empirical([0, 1, 2], sample_weight=w), y))(weights)
    np.testing.assert_allclose(got, 1 / 6 - np.bincount(y) / 1e6 / weights, atol=1e-5)


def test_one_weight_for_each_image_counts_each_of_its_pixels():
    values, weights = np.arange(12.0).reshape(2, 2, 3), np.array([1.0, 3.0])[:, None, None]
    assert jaxobj.weighted_mean(values, sample_weight=weights) == (2.5 + 3 * 8.5) / 4
    step = jaxobj.minibatch(jaxobj.mle_objective(lambda _, x: -x), 100)
    assert step(0.0, values, sample_weight=weights > 2) == 8.5
    with pytest.raises(ValueError, match=r"size 1, as w\[:, None\]"):
        jaxobj.weighted_mean(values, sample_weight=np.ones(3))


class Autoregressive:
    """Each observation is normal about a multiple of the one before."""

    def __init__(self, factor):
        self.factor = factor

    def log_prob(self, x):
        return jax.scipy.stats.norm.logpdf(x, self.factor * jnp.roll(x, 1))


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("factor", [0.0, 0.5])
def test_a_target_of_zero_weight_that_the_others_read_stays(factor, dtype):
    x = np.array([7, 1, 2], dtype)
    got = jax.grad(lambda a: nll(Autoregressive(a), x, sample_weight=[0, 1, 1]))(factor)
    assert got == pytest.approx((7 * (7 * factor - 1) + factor - 2) / 2)


def test_a_penalty_round_an_objective_returns_its_aux():
    inner = jaxobj.mle_objective(lambda w, y: (-w * y, "aux"), has_aux=True)
    objective = jaxobj.regularized_objective(inner, jaxobj.l2_penalty(), 1.0)
    assert objective(2.0, np.ones(3)) == (8, "aux")
