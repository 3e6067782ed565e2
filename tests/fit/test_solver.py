"""The solver's answers against scikit-learn and closed forms, and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn import linear_model

import jaxobj
from jaxobj import fit
from jaxobj._solver.curvature import Curvature

pytestmark = pytest.mark.usefixtures("x64")

GAUSSIAN = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0))


def regression(rows, features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features)) + 0.5 * rng.normal(size=(rows, 1))
    return x, x[:, :5] @ [3, -2, 1, 0.5, 0] + rng.normal(size=rows)


def ridge(x, y, precision):
    return np.linalg.solve(x.T @ x + precision * np.eye(x.shape[1]), x.T @ y)


def elastic_net(x, y, rate, precision=0.0):
    alpha, ratio = (rate + precision) / len(y), rate / (rate + precision)
    peer = linear_model.ElasticNet(
        alpha, l1_ratio=ratio, fit_intercept=False, tol=1e-13, max_iter=10**6
    )
    return peer.fit(x, y).coef_


def assert_same_sparse(found, want):
    assert np.all(found.converged)
    np.testing.assert_array_equal(found.params == 0, want == 0)
    np.testing.assert_allclose(found.params, want, atol=1e-7)


@pytest.mark.parametrize(
    ("rows", "features"), [(100, 12), (40, 200), pytest.param(30, 100_000, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_elastic_net_and_lasso_have_scikit_learns_zeros(rows, features):
    x, y = regression(rows, features)
    rate = 0.1 * np.abs(y @ x).max()
    for precision in (0.0, 5.0):
        objective = jaxobj.map_objective(
            GAUSSIAN, jaxobj.elastic_net_prior(rate=rate, precision=precision)
        )
        found = fit.minimize(objective, np.zeros(features), x, y)
        assert_same_sparse(found, elastic_net(x, y, rate, precision))


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["Newton", "L-BFGS"])
@pytest.mark.slow
def test_an_l1_penalty_ends_in_exact_zeros_from_a_dense_start(optimizer):
    x, y = regression(100, 12)
    objective = jaxobj.regularized_objective(
        lambda w, x, y: jaxobj.mse(x @ w, y), jaxobj.l1_penalty(), 0.4
    )
    found = fit.minimize(objective, np.ones(12), x, y, optimizer=optimizer)
    assert_same_sparse(found, elastic_net(x, y, 20.0))


def test_a_laplace_prior_holds_weights_exactly_at_its_centre():
    (x, y), loc = regression(100, 12), np.linspace(-0.1, 0.1, 12)
    objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=30.0, loc=loc))
    found = fit.minimize(objective, np.zeros(12), x, y)
    assert_same_sparse(found._replace(params=found.params - loc), elastic_net(x, y - x @ loc, 30.0))


@pytest.mark.slow
def test_a_path_is_one_vmap_with_a_verdict_for_each():
    x, y = regression(100, 12)

    def solve(rate):
        return fit.minimize(
            jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=rate)), np.zeros(12), x, y
        )

    found = jax.vmap(solve)(jnp.array([1.0, 30.0, 1e4, -1.0]))
    want = np.array([elastic_net(x, y, rate) for rate in (1.0, 30.0, 1e4)])
    assert_same_sparse(jax.tree.map(lambda a: a[:3], found), want)
    assert found.status[3] == fit.Status.NOT_FINITE
    assert found.message[0] == "Converged."


@pytest.mark.parametrize("features", [8, 1100], ids=["dense", "matrix-free"])
@pytest.mark.slow
def test_the_gradient_through_a_ridge_fit_is_the_closed_forms(features):
    x, y = regression(30, features)
    probe = np.cos(np.arange(features))

    def score(precision, y):
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.gaussian_prior(precision=precision))
        return fit.minimize(objective, np.zeros(features), x, y).params @ probe

    value, (in_precision, in_y) = jax.jit(jax.value_and_grad(score, (0, 1)))(2.0, y)
    adjoint = np.linalg.solve(x.T @ x + 2 * np.eye(features), probe)
    np.testing.assert_allclose(value, ridge(x, y, 2.0) @ probe, rtol=1e-8)
    np.testing.assert_allclose(in_precision, -adjoint @ ridge(x, y, 2.0), rtol=1e-6)
    np.testing.assert_allclose(in_y, x @ adjoint, rtol=1e-6)


@pytest.mark.slow
def test_the_gradient_through_a_lasso_is_that_of_its_active_set():
    x, y = regression(100, 12)

    def solve(rate):
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=rate))
        return fit.minimize(objective, np.zeros(12), x, y).params

    w, want = elastic_net(x, y, 20.0), np.zeros(12)
    active = x[:, w != 0]
    want[w != 0] = -np.linalg.solve(active.T @ active, np.sign(w[w != 0]))
    np.testing.assert_allclose(jax.jit(jax.jacrev(solve))(20.0), want, atol=1e-12)


@pytest.mark.slow
def test_second_derivatives_reach_a_value_that_the_function_closes_over():
    def root(a):  # exp(w) = a
        return fit.minimize(lambda w: jnp.exp(w) - a * w, 0.0).params

    np.testing.assert_allclose(jax.jit(jax.hessian(root))(3.0), -1 / 9, rtol=1e-9)


def test_the_gradient_through_a_failed_fit_is_nan():
    def unfinished(a):
        return fit.minimize(lambda w, a: jnp.exp(w) - a * w, 0.0, a, max_steps=1).params

    assert np.isnan(jax.jit(jax.grad(unfinished))(3.0))


def test_other_leaves_pass_through():
    def loglik(params, x, y):
        return jaxobj.Normal(params["f"](x) @ params["w"], 1.0).log_prob(y)

    x, y = regression(30, 8)
    start = {"w": np.zeros(8), "f": jnp.negative, "n": 3}
    for scale, steps in ((1.0, None), (0.5, 500)):
        objective = jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=scale))
        found = fit.minimize(objective, start, x, y, max_steps=steps)
    assert (found.params["f"], found.params["n"]) == (jnp.negative, 3)
    np.testing.assert_allclose(found.params["w"], ridge(-x, y, 4.0), rtol=1e-10)
    np.testing.assert_allclose(found.value, objective(found.params, x, y), rtol=1e-12)


def test_a_counter_a_bound_and_an_index_may_stand_beside_a_pandas_start():
    def loglik(p, y):
        return jaxobj.Normal(p["w"][p["first"] :][p["index"]], 1.0).log_prob(y)

    start = {"w": pd.Series([1.0, 1.0]), "step": 0, "first": 0, "index": np.array([1, 0])}
    objective = jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=1.0))
    np.testing.assert_allclose(fit.minimize(objective, start, [2.0, 6.0]).params["w"], [3, 1])


def test_padding_under_a_zero_weight_is_left_out():
    x, y = regression(30, 8)
    kept = np.arange(30) % 3 > 0
    objective = jaxobj.mle_objective(GAUSSIAN)
    found = fit.minimize(objective, np.zeros(8), x, np.where(kept, y, np.nan), sample_weight=kept)
    np.testing.assert_allclose(found.params, ridge(x[kept], y[kept], 0.0), rtol=1e-10)


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_rows():
    def temporary(rows):
        data = jax.ShapeDtypeStruct((rows, 50), float), jax.ShapeDtypeStruct((rows,), float)
        solve = jax.jit(
            lambda x, y: fit.minimize(jaxobj.mle_objective(GAUSSIAN), np.zeros(50), x, y)
        )
        return solve.lower(*data).compile().memory_analysis().temp_size_in_bytes

    small, large = temporary(200_000), temporary(2_000_000)
    assert large <= 10 * small
    assert large < 2_000_000 * 50 * 8 / 2


def test_progress_shows_the_residual(capsys):
    fit.minimize(jnp.cosh, 1.0, progress=True)
    assert "residual=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((jnp.square, np.ones(2)), {}, "must return a scalar"),
        ((jnp.sum, np.ones(2, int)), {}, "no floating-point leaf"),
        ((lambda p: (p[0] + p[1]) ** 2, (1.0, 0)), {}, r"params\[1\] is an integer"),
        ((lambda w, x: w, 1.0, sparse.eye_array(2)), {}, r"toarray\(\)"),
        ((jnp.sum, np.ones(2)), {"tol": -1.0}, "tol must be positive"),
        ((jnp.sum, np.ones(2)), {"optimizer": optax.adam}, "must be an optax optimiser"),
        (
            (jnp.sum, np.ones(2)),
            {"optimizer": fit.with_prior(optax.sgd(1.0), jaxobj.gaussian_prior(scale=1.0), 10)},
            "twice",
        ),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit.minimize(*arguments, **options)


def test_many_sorted_rows_are_solved_though_the_first_matrix_sees_only_some():
    x, y = regression(30_000, 40)
    x[:, 0] *= np.arange(30_000) > 29_000
    found = fit.minimize(jaxobj.mle_objective(GAUSSIAN), np.zeros(40), x, y)
    assert found.converged
    np.testing.assert_allclose(found.params, ridge(x, y, 0.0), atol=1e-11)


@pytest.mark.slow
def test_a_wide_lasso_is_solved_on_a_working_set():
    x, y = regression(100, 1200)
    loglik = jaxobj.log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"] + p["b"], 1.0))
    objective = jaxobj.map_objective(loglik, jaxobj.laplace_prior(rate=20.0, select="w"))
    solve = jax.jit(lambda x, y: fit.minimize(objective, {"w": np.zeros(1200), "b": 0.0}, x, y))
    found = solve(x, y)
    want = elastic_net(x - x.mean(0), y - y.mean(), 20.0)
    assert_same_sparse(found._replace(params=found.params["w"]), want)
    assert found.steps < 60


@pytest.fixture
def matrices(monkeypatch):
    """Has an entry for each curvature matrix that is formed."""
    formed, matrix = [], Curvature.matrix
    monkeypatch.setattr(Curvature, "matrix", lambda *x: formed.append(True) or matrix(*x))
    return formed


@pytest.mark.slow
@pytest.mark.parametrize("shared", [0.0, 50.0], ids=["products", "then a matrix"])
def test_a_costly_matrix_is_formed_only_if_needed(shared, matrices):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 300))
    y = x[:, :10].sum(1) / 3 + rng.logistic(size=1500) > 0
    mixing = np.logspace(-2, 1, 300)[:, None] * rng.normal(size=(300, 300))
    x += shared * rng.normal(size=(1500, 300)) @ mixing
    loglik = jaxobj.log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ p["w"] + p["b"]))
    objective = jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=1.0, select="w"))
    found = fit.minimize(objective, {"w": np.zeros(300), "b": 0.0}, x, y)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert found.converged
    assert bool(matrices) == bool(shared)
    np.testing.assert_allclose(found.params["w"], peer.coef_[0], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "traced"), [(30, False), (30, True), (110, False)])
def test_a_softmax_on_correlated_columns_needs_no_matrix(features, traced, matrices):
    """The weights are classes × features, as Equinox has them."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, features)) + 5 * rng.normal(size=(1500, features)).cumsum(1) + 3
    y = (x[:, :10] / x[:, :10].std(0) + rng.gumbel(size=(1500, 10))).argmax(1)
    loglik = jaxobj.log_likelihood(
        lambda p, x: jaxobj.Categorical(logits=x @ p["w"].T + p["b"][None])
    )
    objective = jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=1.0, select="w"))

    def solve(x, y):
        return fit.minimize(objective, {"w": np.zeros((10, features)), "b": np.zeros(10)}, x, y)

    found = (jax.jit(solve) if traced else solve)(x, y)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert found.converged and found.steps <= 15
    assert traced or not matrices  # A traced fit holds the stage that it does not run.
    np.testing.assert_allclose(found.params["w"], peer.coef_, atol=1e-7)


@pytest.mark.parametrize("bounds", [None, (0.5, 2.0)])
def test_the_value_of_an_l1_fit_has_the_priors_constant(bounds):
    (x, y), loc = regression(100, 12), np.linspace(-0.1, 0.1, 12)
    objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=30.0, loc=loc))
    found = fit.minimize(objective, np.full(12, 1e3), x, y, bounds=bounds)
    w = np.asarray(found.params)
    want = stats.norm.logpdf(y, x @ w).sum() + stats.laplace.logpdf(w, loc, 1 / 30).sum()
    np.testing.assert_allclose(found.value, -want, rtol=1e-12)


@pytest.mark.slow
def test_the_value_of_an_l1_fit_has_the_derivatives_of_the_envelope_theorem():
    x, y = regression(100, 12)

    def value(rate, loc):
        objective = jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=rate, loc=loc))
        return fit.minimize(objective, np.zeros(12), x, y).value

    in_rate, in_loc = jax.jit(jax.grad(value, (0, 1)))(20.0, np.zeros(12))
    w = elastic_net(x, y, 20.0)
    np.testing.assert_allclose(in_rate, abs(w).sum() - 12 / 20, rtol=1e-8)
    np.testing.assert_allclose(in_loc, (x @ w - y) @ x, atol=1e-7)
