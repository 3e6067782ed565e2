"""Problems that each need one of the safeguards in the steps or in the verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from sklearn import linear_model

import jaxobj
from jaxobj import fit
from jaxobj.fit import Status

RNG = np.random.default_rng(0)
X, NOISE = np.c_[np.ones(60), RNG.normal(size=(60, 3))], RNG.normal(size=60)
LABELS, COUNTS = X @ [0.3, 1, -1, 0] + RNG.logistic(size=60) > 0, RNG.poisson(3, 60)
T = np.linspace(0.1, 3, 60)


def mle(model):
    return jaxobj.mle_objective(jaxobj.log_likelihood(model))


def squares(curve):
    return lambda w, t, y: jnp.square(curve(w, t) - y).sum()


LOGISTIC = mle(lambda w, x: jaxobj.Bernoulli(logits=x @ w))
POISSON = mle(lambda w, x: jaxobj.Poisson(log_rate=x @ w))


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("objective", "mean", "y", "start"),
    [(LOGISTIC, special.expit, LABELS, [9, 1, -2, 1]), (POISSON, np.exp, COUNTS, [-1, 0, 0, 0])],
    ids=["logistic", "Poisson"],
)
def test_a_glm_returns_from_where_its_curvature_underflows(objective, mean, y, start, traced):
    def solve(start):
        return fit.minimize(objective, start, X, y)

    want = optimize.root(lambda w: (mean(X @ w) - y) @ X, np.zeros(4)).x
    solve = jax.jit(solve) if traced else solve
    for size in (30.0, 80.0, 200.0, 1000.0):
        found = solve(size * np.array(start))
        assert found.converged
        np.testing.assert_allclose(found.params, want, atol=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("unit", [1e3, 1e4])
def test_a_huber_regression_on_raw_targets_is_stationary(unit):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(500), rng.normal(size=(500, 11))]
    y = unit * (x[:, 1] + rng.standard_t(3, 500))
    found = fit.minimize(mle(lambda w, x: jaxobj.Huber(x @ w, 1.0, delta=1.0)), np.zeros(12), x, y)
    assert found.converged
    np.testing.assert_allclose(np.clip(y - x @ np.asarray(found.params), -1, 1) @ x, 0, atol=1e-6)


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_huber_curve_with_a_small_scale_takes_few_steps(traced):
    def solve(start):
        objective = mle(lambda w, t: jaxobj.Huber(w[0] * t / (w[1] + t), 1e-3, delta=1.0))
        return fit.minimize(objective, start, T, y, max_steps=300)

    y = 10 * T / (0.7 + T) + 0.05 * NOISE
    options = {"loss": "huber", "f_scale": 1e-3, "xtol": 1e-15, "ftol": 1e-15, "max_nfev": 10**5}
    want = optimize.least_squares(lambda w: w[0] * T / (w[1] + T) - y, [10, 0.7], **options).x
    found = (jax.jit(solve) if traced else solve)(np.array([3.0, 2.0]))
    assert found.converged
    np.testing.assert_allclose(found.params, want, rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_a_step_across_the_edge_of_hubers_quadratic_zone_is_not_undone_for_ever():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = np.c_[np.ones(60), rng.normal(size=(60, 3))]
        y = x[:, 1] + rng.normal(size=60)
        objective = mle(lambda w, x: jaxobj.Huber(x @ w, 1e-3))
        found = fit.minimize(objective, np.zeros(4), x, y, max_steps=400)
        assert found.converged
        pull = np.clip((y - x @ np.asarray(found.params)) / 1e-3, -1.345, 1.345)
        np.testing.assert_allclose(pull @ x, 0, atol=1e-6)


def test_a_product_of_parameters_is_fitted_though_its_hessian_is_far_from_definite():
    objective, y = squares(lambda w, t: w[0] * w[1] * t + w[2]), 2 * T + NOISE
    for start in np.random.default_rng(0).normal(size=(6, 3)):
        found = fit.minimize(objective, start, T, y, max_steps=400)
        assert found.converged
        a, b, c = found.params
        np.testing.assert_allclose([a * b, c], np.polyfit(T, y, 1), rtol=1e-5)


FAILURES = {
    "a saturating curve fitted to a convex one": (
        Status.FLAT,
        (squares(lambda w, t: w[0] * t / (w[1] + t)), np.ones(2), T, T + 0.2 * T * T),
    ),
    "far along a hyperbola": (
        Status.FLAT,
        (lambda w: (w[0] * w[1] - 1) ** 2 + w[0] ** 2 + 1, np.array([1e-10, 1e10])),
    ),
    "a factorisation with one column started at 0": (
        Status.SADDLE,
        (
            lambda w, a: jnp.square(w[0] @ w[1].T - a).sum() + 0.1 * (w * w).sum(),
            X[4:8].reshape(2, 4, 2) * np.array([[[1, 0]]]),
            X[:4],
        ),
    ),
    "a constant": (Status.FLAT, (lambda w, t: 0 * w.sum() + t.sum(), np.ones(2), T)),
    "separable data": (Status.FLAT, (LOGISTIC, np.zeros(4), X, X[:, 1] > X[:, 2])),
    "a nearly duplicated column": (
        Status.ILL_CONDITIONED,
        (LOGISTIC, np.zeros(4), np.c_[X[:, :3], X[:, 1] + 1e-9 * NOISE], LABELS),
    ),
    "a learned scale after an exact fit": (
        Status.ILL_CONDITIONED,
        (mle(lambda w, x: jaxobj.Normal(x @ w[:4], log_scale=w[4])), np.zeros(5), X, X @ T[:4]),
    ),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named_without_running_out_of_steps(name):
    status, arguments = FAILURES[name]
    with pytest.warns(fit.ConvergenceWarning):
        assert fit.minimize(*arguments, max_steps=400).status == status


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("objective", [jnp.sum, lambda w: -w @ w, lambda w: w[0] ** 2 - w[1] ** 2])
def test_an_objective_that_falls_for_ever_is_told_so(objective):
    with pytest.warns(fit.ConvergenceWarning, match="unbounded below"):
        fit.minimize(objective, np.array([1.0, 2.0]))


def test_without_a_matrix_a_shift_of_the_intercepts_is_harmless_and_an_absent_class_is_not():
    rng = np.random.default_rng(0)
    x, start = rng.normal(size=(200, 260)), (np.zeros((260, 4)), np.zeros(4))
    y = (x[:, :4] + rng.gumbel(size=(200, 4))).argmax(1)
    loglik = jaxobj.log_likelihood(lambda p, x: jaxobj.Categorical(logits=x @ p[0] + p[1][None]))
    objective = jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=1.0, select=(True, False)))
    found = fit.minimize(objective, start, x, y)
    peer = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12).fit(x, y)
    assert found.converged
    np.testing.assert_allclose(found.params[0], peer.coef_.T, atol=1e-6)
    with pytest.warns(fit.ConvergenceWarning):
        assert fit.minimize(objective, start, x, y % 3).status == Status.FLAT
