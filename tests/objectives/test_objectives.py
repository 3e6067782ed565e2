"""The MLE, MAP, regularised and minibatch objectives."""

import cProfile

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxobj
from jaxobj import Normal, gaussian_prior, map_objective, minibatch, mle_objective
from jaxobj import regularized_objective as regularized

RNG = np.random.default_rng(0)
X, Y, W = (RNG.normal(size=shape).astype(np.float32) for shape in [(6, 3), 6, 3])
WEIGHTS = np.float32([1, 0, 2, 0.5, 0, 3])
PADDED = np.where(WEIGHTS > 0, Y, np.nan)
PRIOR = gaussian_prior(scale=0.5)
LOG_PROBS, LOG_PRIOR = stats.norm.logpdf(Y, X @ W), stats.norm.logpdf(W, 0, 0.5).sum()


def loglik(w, x, y, noise=1.0):
    return Normal(x @ w, noise).log_prob(y)


def loss(w, x, y, **options):
    return jaxobj.mse(x @ w, y, **options)


MAP = map_objective(loglik, PRIOR)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_map_objective_is_the_negative_weighted_log_joint(wrap):
    value, gradient = wrap(jax.value_and_grad(MAP))(W, X, PADDED, sample_weight=WEIGHTS)
    np.testing.assert_allclose(value, -WEIGHTS @ LOG_PROBS - LOG_PRIOR, rtol=1e-5)
    np.testing.assert_allclose(gradient, WEIGHTS * (X @ W - Y) @ X + 4 * W, rtol=1e-5)
    np.testing.assert_allclose(wrap(MAP)(W, X, Y), -LOG_PROBS.sum() - LOG_PRIOR, rtol=1e-5)


def test_the_hessian_is_the_posterior_precision():
    hessian = jax.jit(jax.hessian(MAP))(W, X, PADDED, sample_weight=WEIGHTS)
    np.testing.assert_allclose(hessian, X.T * WEIGHTS @ X + 4 * np.eye(3), rtol=1e-5)


def test_keywords_and_pandas_reach_the_model():
    model = jaxobj.log_likelihood(lambda w, x, noise: Normal(x @ w, noise))
    got = mle_objective(model)(W, X, pd.Series(Y), sample_weight=pd.Series(WEIGHTS), noise=2.0)
    np.testing.assert_allclose(got, -WEIGHTS @ stats.norm.logpdf(Y, X @ W, 2), rtol=1e-5)


def test_a_plain_function_is_a_prior():
    got = map_objective(loglik, lambda w: -w.sum())(W, X, Y)
    np.testing.assert_allclose(got, W.sum() - LOG_PROBS.sum(), rtol=1e-5)


def test_aux_comes_back_beside_the_value():
    objective = map_objective(lambda *x: (loglik(*x), "aux"), PRIOR, has_aux=True)
    assert objective(W, X, Y) == (MAP(W, X, Y), "aux")
    assert minibatch(objective, 9)(W, X, Y) == (minibatch(MAP, 9)(W, X, Y), "aux")
    assert regularized(lambda w: (1.0, "aux"), jnp.sum, 2, has_aux=True)(3.0) == (7, "aux")


def test_a_loss_is_handed_weights_only_when_they_are_given():
    squares, l1 = (X @ W - Y) ** 2, 0.3 * abs(W).sum()
    unweighted = regularized(lambda w, x, y: loss(w, x, y), jaxobj.l1_penalty(), 0.3)
    np.testing.assert_allclose(unweighted(W, X, Y), squares.mean() + l1, rtol=1e-5)
    got = regularized(loss, jaxobj.l1_penalty(), 0.3)(W, X, PADDED, sample_weight=WEIGHTS)
    np.testing.assert_allclose(got, np.average(squares, weights=WEIGHTS) + l1, rtol=1e-5)


MAKERS = {
    "map": (
        lambda a: map_objective(loglik, gaussian_prior(precision=a)),
        lambda a: W @ W / 2 - 1.5 / a,
    ),
    "regularised": (lambda a: regularized(loss, jaxobj.l2_penalty(), a), lambda a: W @ W / 2),
    "minibatch": (lambda a: minibatch(MAP, a), lambda a: LOG_PRIOR / a**2),
}


@pytest.mark.parametrize(("make", "grad"), MAKERS.values(), ids=MAKERS)
class TestEveryObjective:
    def test_it_can_be_mapped_over_and_differentiated(self, make, grad):
        settings = np.float32([0.5, 20.0])
        gradient = jax.grad(lambda objective: objective(W, X, Y))
        got = jax.jit(jax.vmap(jax.grad(lambda a: make(a)(W, X, Y))))(settings)
        np.testing.assert_allclose(got, grad(settings), rtol=1e-5)
        trees = jax.jit(jax.vmap(gradient))(jax.vmap(make)(settings))
        np.testing.assert_allclose(jax.tree.leaves(trees)[0], grad(settings), rtol=1e-5)

    def test_a_new_setting_does_not_recompile(self, make, grad):
        traces = []
        call = jax.jit(lambda objective: traces.append(1) or objective(W, X, Y))
        assert call(make(2)) != call(make(3.0))
        assert len(traces) == 1

    def test_float32_stays_float32_under_x64(self, make, grad, x64):
        options = {"sample_weight": WEIGHTS > 0}
        value, gradient = jax.eval_shape(jax.value_and_grad(make(2)), W, X, Y, **options)
        assert value.dtype == gradient.dtype == jnp.float32

    def test_an_invalid_array_setting_gives_nan(self, make, grad):
        value, gradient = jax.jit(jax.value_and_grad(make(jnp.array(-1.0))))(W, X, Y)
        assert np.isnan(value)
        assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("weights", "count"), [(None, None), (WEIGHTS > 0, None), (WEIGHTS > 0, 12), (WEIGHTS, 5.0)]
)
def test_a_minibatch_is_the_mean_nll_less_its_share_of_the_prior(weights, count):
    got = minibatch(MAP, 50)(W, X, Y, sample_weight=weights, count=count)
    weights = np.ones(6) if weights is None else weights
    want = weights @ (-LOG_PROBS - LOG_PRIOR / 50) / (count or weights.sum())
    np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize("count", [None, 0, 8])
def test_a_minibatch_of_nothing_but_padding_is_zero(count):
    function = jax.jit(jax.value_and_grad(minibatch(MAP, 50)))
    value, gradient = function(W, X, Y * np.nan, sample_weight=np.zeros(6, bool), count=count)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_the_work_of_tracing_is_linear_in_the_leaves():
    def calls(leaves):
        params = {f"layer_{i}": {"kernel": W, "bias": W} for i in range(leaves // 2)}
        prior = gaussian_prior(scale=0.5, loc=params, select="kernel")
        prior += jaxobj.laplace_prior(rate=1.0, select="bias")
        objective = minibatch(map_objective(lambda p: p["layer_0"]["bias"], prior), 50)
        with cProfile.Profile() as profile:
            jax.make_jaxpr(jax.grad(objective))(params)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # fills JAX's caches
    assert calls(200) < 10 * calls(20)


def run(function, **options):
    return mle_objective(function, **options)(W, X, Y)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: run(lambda *x: loglik(*x).sum()), ValueError, r"total\[None\]"),
        (lambda: run(lambda *x: loglik(*x).mean()), ValueError, "N times too strong"),
        (lambda: run(lambda w, x, y: Normal(x @ w, 1)), TypeError, "log_likelihood"),
        (lambda: run(lambda *x: (loglik(*x), 1)), TypeError, "has_aux=True"),
        (lambda: run(loglik, has_aux=True), TypeError, "must return a pair"),
        (lambda: run(jaxobj.log_likelihood(lambda w, x: x @ w)), TypeError, "log_prob"),
        (lambda: mle_objective(Y), TypeError, "must be a function"),
        (lambda: map_objective(MAP, PRIOR), TypeError, "applied twice"),
        (lambda: map_objective(loglik, None), TypeError, "mle_objective"),
        (lambda: map_objective(loglik, jaxobj.l2_penalty()), TypeError, "not a prior"),
        (lambda: map_objective(loglik, Normal(0, 1)), TypeError, "prior_from"),
        (lambda: map_objective(loglik, jnp.abs)(W, X, Y), ValueError, "one number"),
        (lambda: regularized(loss, PRIOR, 1), TypeError, "not a penalty"),
        (lambda: regularized(loss, jnp.sum, -1), ValueError, "non-negative"),
        (lambda: regularized(loglik, jnp.sum, 1)(W, X, Y), ValueError, "weighted_mean"),
        (lambda: minibatch(minibatch(MAP, 9), 9), TypeError, "mle_objective or map_objective"),
        (lambda: minibatch(MAP, 0), ValueError, "num_data must be positive"),
        (lambda: minibatch(MAP, Y), ValueError, "one number"),
        (lambda: minibatch(MAP, 9)(W, X[None], Y[None]), ValueError, "rows or entries"),
        (lambda: minibatch(MAP, 9)(W, X, Y, sample_weight=WEIGHTS), ValueError, "needs count="),
    ],
)
def test_a_mistaken_objective_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
