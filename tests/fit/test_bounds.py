"""Bounds against SciPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize
from sklearn import linear_model

import jaxobj
from jaxobj import fit, posterior

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 12)) + RNG.normal(size=(60, 1))
Y = X @ RNG.normal(size=12) + RNG.normal(size=60)
LOGLIK = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0))
MLE = jaxobj.mle_objective(LOGLIK)


def box(lower, upper, x=X, y=Y):
    return optimize.lsq_linear(x, y, (lower, upper), method="bvls", tol=1e-14).x


def assert_same(found, want, *edges):
    assert np.all(found.converged)
    np.testing.assert_allclose(found.params, want, atol=2e-4)
    for edge in edges:
        np.testing.assert_array_equal(found.params == np.float32(edge), np.isclose(want, edge))


@pytest.mark.parametrize(
    "optimizer", [None, optax.lbfgs(), optax.sgd(1e-3)], ids=["Newton", "L-BFGS", "SGD"]
)
@pytest.mark.slow
def test_a_box_is_met_exactly_from_outside_it(optimizer):
    found = fit.minimize(MLE, np.full(12, 5.0), X, Y, bounds=(-0.3, 0.7), optimizer=optimizer)
    assert_same(found, box(-0.3, 0.7), -0.3, 0.7)


@pytest.mark.slow
def test_bounds_can_be_mapped_over_and_differentiated():
    def solve(lower):
        found = fit.minimize(MLE, np.zeros(12), X, Y, bounds=(lower, 3.0))
        return found.params.sum(), found

    lowers = np.array([0.0, -0.5, 0.2, 4.0])
    slopes, found = jax.jit(jax.vmap(jax.grad(solve, has_aux=True)))(lowers)
    for i, lower in enumerate(lowers[:3]):
        assert_same(jax.tree.map(lambda x, i=i: x[i], found), box(lower, 3), lower)
        want = (box(lower + 1e-6, 3) - box(lower, 3)).sum() / 1e-6
        np.testing.assert_allclose(slopes[i], want, rtol=1e-3, atol=1e-4)
    assert found.status[3] == fit.Status.NOT_FINITE


def test_a_positive_lasso_with_a_free_intercept():
    loglik = jaxobj.log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"] + p["b"], 1.0))
    objective = jaxobj.map_objective(loglik, jaxobj.laplace_prior(rate=12.0, select="w"))
    start = {"w": np.zeros(12), "b": 0.0}
    found = fit.minimize(objective, start, X, Y - 9, bounds=({"w": 0}, None))
    want = linear_model.Lasso(0.2, positive=True, tol=1e-12, max_iter=10**5).fit(X, Y - 9)
    assert_same(found._replace(params=found.params["w"]), want.coef_, 0)
    np.testing.assert_allclose(found.params["b"], want.intercept_, rtol=1e-5)


def test_a_bound_keeps_a_parameter_where_the_objective_is_defined():
    found = fit.minimize(lambda w: (jnp.log(w) + w).sum(), np.ones(2), bounds=([0.1, 0.5], None))
    assert_same(found, np.array([0.1, 0.5]), 0.1, 0.5)


@pytest.mark.slow
def test_non_negative_least_squares_without_a_matrix():
    x, y = RNG.normal(size=(1500, 1050)), RNG.normal(size=1500)
    found = fit.minimize(MLE, np.zeros(1050), x, y, bounds=(0, None))
    assert_same(found, optimize.nnls(x, y)[0], 0)


def test_error_bars_at_an_active_bound_are_refused():
    with pytest.raises(ValueError, match="active bound"):
        posterior.laplace_approximation(MLE, box(0, np.inf), X, Y)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (0.0, "must be a pair"),
        ((1.0, 0.0), "lower ≤ upper"),
        ((np.nan, None), "no NaN"),
        ((np.zeros(3), None), r"shape \(3,\)"),
        (({"v": 0.0}, None), "entry at 'v'"),
    ],
)
def test_mistaken_bounds_are_named(bounds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit.minimize(MLE, np.zeros(12), X, Y, bounds=bounds)
