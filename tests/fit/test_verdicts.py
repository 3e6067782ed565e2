"""`converged` is true at a minimum and nowhere else, in float32 and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special
from sklearn import datasets

import jaxobj
from jaxobj import fit
from jaxobj.fit import Status

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 3))
SEPARABLE = X @ [1, 2, -1] > 0
NOISY = X @ [1, 2, -1] + RNG.logistic(size=100) > 0
QUASI = np.c_[X[:, :2], NOISY & (RNG.random(100) < 0.2)]
LOGLIK = jaxobj.log_likelihood(lambda w, x: jaxobj.Bernoulli(logits=x @ w))
LOGISTIC = jaxobj.mle_objective(LOGLIK)


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["float32", "float64"]
)
def tolerance(request):
    with jax.enable_x64(request.param):
        yield 1e-9 if request.param else 1e-4


def logistic_root(x, y, precision=0.0):
    def gradient(w):
        return x.T @ (special.expit(x @ w) - y) + precision * w

    def hessian(w):
        p = special.expit(x @ w)
        return (x.T * p * (1 - p)) @ x + precision * np.eye(len(w))

    return optimize.root(gradient, np.zeros(x.shape[1]), jac=hessian, method="lm", tol=1e-14).x


def failure(objective, *arguments, match=None, **options):
    with pytest.warns(fit.ConvergenceWarning, match=match):
        found = fit.minimize(objective, *arguments, **options)
    assert not found.converged
    return found


@pytest.mark.parametrize(
    ("x", "y"),
    [(X, SEPARABLE), (QUASI, NOISY), (QUASI @ RNG.normal(size=(3, 3)), NOISY)],
    ids=["separable", "one column separates", "a mixture of columns separates"],
)
def test_separable_data_without_a_prior_is_not_converged(x, y, tolerance):
    assert failure(LOGISTIC, np.zeros(3), x, y, match="Add a prior").status == Status.FLAT


@pytest.mark.parametrize("third", [X[:, 0], 0.3 * X[:, 0] + 7 * X[:, 1], 0 * X[:, 0]])
def test_a_redundant_column_converges_to_one_of_the_minimisers(third, tolerance):
    x = np.c_[X[:, :2], third]
    found = fit.minimize(LOGISTIC, np.zeros(3), x, NOISY)
    assert found.converged
    want = X[:, :2] @ logistic_root(X[:, :2], NOISY)
    np.testing.assert_allclose(x @ np.asarray(found.params), want, atol=tolerance)


def test_a_nan_start_or_observation_is_reported(tolerance):
    assert failure(LOGISTIC, np.full(3, np.nan), X, NOISY).status == Status.NOT_FINITE
    for x, y in ((np.where(X > 2, np.nan, X), NOISY), (X, np.full_like(NOISY, -1, int))):
        found = failure(LOGISTIC, np.zeros(3), x, y)
        assert (found.status, found.residual) == (Status.NOT_FINITE, np.inf)


def test_running_out_of_steps_is_reported(tolerance):
    found = failure(LOGISTIC, np.zeros(3), X, NOISY, max_steps=2, match="max_steps")
    assert (found.status, found.steps) == (Status.OUT_OF_STEPS, 2)


def surface(w, c):
    """One compiled family of surfaces, chosen by their coefficients."""
    a, b = w
    return c @ jnp.stack([a, b, a * a, b * b, a * b, b**3, b**4, jnp.ones_like(a)])


@pytest.mark.parametrize(
    ("coefficients", "start"),
    [
        pytest.param([0, 0, 1, -1, 0, 0, 1, 1], [1, 0], id="a saddle reached"),
        pytest.param([0, 0, 0, 0, 1, 0, 0, 0], [0, 0], id="a saddle off the axes"),
        pytest.param([0, 0, -1, -1, 0, 0, 0, 0], [0, 0], id="a maximum"),
        pytest.param([0, 0, 1, 0, 0, 1, 0, 0], [1, 1], id="an inflection"),
    ],
)
def test_a_stationary_point_that_is_no_minimum_is_reported(coefficients, start, tolerance):
    found = failure(surface, np.array(start, float), np.array(coefficients, float))
    assert found.status == Status.SADDLE


@pytest.mark.parametrize(
    "coefficients",
    [[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, -1, -1, 0, 0, 0, 0], [1, 1, 1, 1, -2, 0, 0, 0]],
    ids=["a plane", "a dome", "a sloping valley"],
)
def test_an_unbounded_objective_is_not_converged(coefficients, tolerance):
    assert failure(surface, np.ones(2), np.array(coefficients, float)).value < -1e6


@pytest.mark.parametrize(
    ("coefficients", "start", "want"),
    [
        pytest.param([0, 0, 1, 1, 0, 0, 0, 0], [1, 1], [0, 0], id="a minimum of 0 at 0"),
        pytest.param([0, 0, 1, 0, 0, 0, 1, 0], [1, 1], [0, 0], id="no curvature at the minimum"),
        pytest.param([0, 0, 1, -2, 0, 0, 1, 0], [1, 1e-3], [0, 1], id="from beside a saddle"),
        pytest.param([-2, -4, 1, 1, 0, 0, 0, 1e6], [0, 0], [1, 2], id="a large constant"),
        pytest.param([-2, -4, 1, 1, 0, 0, 0, 0], [1, 2], [1, 2], id="from the minimum"),
    ],
)
def test_an_awkward_minimum_is_found(coefficients, start, want, tolerance):
    found = fit.minimize(surface, np.array(start, float), np.array(coefficients, float))
    assert found.converged
    np.testing.assert_allclose(found.params, want, atol=tolerance)


@pytest.mark.slow
def test_a_saddle_that_the_fisher_matrix_cannot_see_is_reported():
    loglik = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(w[0] * w[1] * x + w[2], 1.0))
    objective, x, y = jaxobj.mle_objective(loglik), X[:, 0], 2 * X[:, 0] + X[:, 1]
    assert failure(objective, np.zeros(3), x, y).status == Status.SADDLE
    a, b, c = fit.minimize(objective, np.ones(3), x, y).params
    np.testing.assert_allclose([a * b, c], np.polyfit(x, y, 1), atol=1e-4)


def test_a_float32_fit_on_raw_features_converges():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    found = fit.minimize(
        jaxobj.map_objective(LOGLIK, jaxobj.gaussian_prior(scale=1.0)), np.zeros(30), x, y
    )
    assert found.converged
    assert found.params.dtype == np.float32
    np.testing.assert_allclose(found.params, logistic_root(x, y, precision=1.0), atol=1e-3)


def test_a_step_that_overflows_the_curvature_is_taken_back():
    y = 1e4 + X[:, 0]
    loglik = jaxobj.log_likelihood(lambda w: jaxobj.Normal(w[0], log_scale=w[1]))
    found = fit.minimize(jaxobj.mle_objective(loglik), np.zeros(2), y)
    np.testing.assert_allclose(found.params, [y.mean(), np.log(y.std())], rtol=1e-6, atol=1e-3)


BACKTRACKING = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30))
OPTIMIZERS = {"L-BFGS": optax.lbfgs(), "SGD": optax.sgd(0.02), "backtracking": BACKTRACKING}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_an_optax_optimiser_converges_as_tightly(name, tolerance):
    found = fit.minimize(LOGISTIC, np.zeros(3), X, NOISY, optimizer=OPTIMIZERS[name])
    assert found.converged
    np.testing.assert_allclose(found.params, logistic_root(X, NOISY), rtol=tolerance)


@pytest.mark.slow
def test_an_optax_optimiser_gets_the_same_verdicts():
    failure(LOGISTIC, np.zeros(3), X, SEPARABLE, optimizer=OPTIMIZERS["L-BFGS"])
    assert (
        failure(LOGISTIC, np.zeros(3), X, NOISY, optimizer=optax.sgd(1e-12)).status
        == Status.STALLED
    )


@pytest.mark.usefixtures("x64")
def test_a_loose_tolerance_bounds_the_residual_and_saves_steps():
    loose, tight = (fit.minimize(LOGISTIC, np.zeros(3), X, NOISY, tol=tol) for tol in (1e-2, 1e-13))
    assert loose.converged
    assert tight.residual <= 1e-13 < loose.residual <= 1e-2
    assert loose.steps < tight.steps
