"""Likelihoods with kinks, against linear programs that SciPy's HiGHS solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxobj
from jaxobj import AsymmetricLaplace, Laplace, fit, posterior
from jaxobj.fit import Status

RNG = np.random.default_rng(0)
N = 151
X = np.c_[np.ones(N), RNG.normal(size=(N, 5))]
Y = X @ [1, 3, -2, 0.5, 0, 0] + RNG.standard_t(2, N)
WEIGHTS = RNG.integers(0, 4, N) * RNG.uniform(0.5, 2, N)


def quantile_loglik(level):
    return jaxobj.log_likelihood(lambda w, x: AsymmetricLaplace(x @ w, 1.0, level=level))


def pinball(r, level):
    return np.maximum(level * r, (level - 1) * r)


def by_highs(x, y, level, weights=1.0, rate=0.0, bounds=(None, None)):
    """The variables are w, the residuals' positive and negative parts, and those of w."""
    (n, p), ones = x.shape, np.ones(len(y)) * weights
    cost = np.r_[np.zeros(p), level * ones, (1 - level) * ones, np.full(2 * p, rate)]
    rows = np.c_[x, np.eye(n), -np.eye(n), np.zeros((n, 2 * p))]
    split = np.c_[np.eye(p), np.zeros((p, 2 * n)), -np.eye(p), np.eye(p)]
    limits = [bounds] * p + [(0, None)] * (2 * n + 2 * p)
    found = optimize.linprog(cost, None, None, np.r_[rows, split], np.r_[y, np.zeros(p)], limits)
    return found.x[:p]


def plainly(objective, *arguments, **options):
    return fit.minimize(objective, *arguments, **options)


def under_jit(objective, *arguments, **options):
    return jax.jit(lambda *arguments: fit.minimize(objective, *arguments, **options))(*arguments)


both_ways = pytest.mark.parametrize(
    "solve", [plainly, pytest.param(under_jit, marks=pytest.mark.slow)]
)


def assert_solves(found, want, solve=plainly):
    assert np.all(found.converged), found.message
    rtol = 1e-6 if solve is plainly else 1e-3
    np.testing.assert_allclose(found.params, want, rtol, rtol * 0.1)


@pytest.mark.parametrize(
    "objective",
    [
        jaxobj.mle_objective(jaxobj.log_likelihood(lambda w, x: Laplace(x @ w, 1.0))),
        jaxobj.mle_objective(lambda w, x, y: Laplace(x @ w, 30.0).log_prob(y)),
        lambda w, x, y: jaxobj.nll(Laplace(x @ w, 1.0), y),
    ],
    ids=["model", "loglik", "plain function"],
)
def test_the_median_regression_of_engels_data(objective):
    data = pytest.importorskip("statsmodels.api").datasets.engel.load_pandas().data
    x, y = np.c_[np.ones(len(data)), data.income], data.foodexp.to_numpy()
    assert_solves(fit.minimize(objective, np.zeros(2), x, y), by_highs(x, y, 0.5))


def test_several_levels_in_one_vmap():
    levels = np.array([0.05, 0.3, 0.5, 0.9])

    def solve(level):
        return fit.minimize(jaxobj.mle_objective(quantile_loglik(level)), np.zeros(6), X, Y)

    assert_solves(jax.vmap(solve)(levels), [by_highs(X, Y, level) for level in levels], jax.vmap)


@both_ways
def test_weights_with_padding_an_l1_prior_and_bounds(solve):
    objective = jaxobj.map_objective(quantile_loglik(0.3), jaxobj.laplace_prior(rate=15.0))
    y, options = np.where(WEIGHTS > 0, Y, np.nan), {"sample_weight": WEIGHTS, "bounds": (-1.5, 2.0)}
    found, want = (
        solve(objective, np.ones(6), X, y, **options),
        by_highs(X, Y, 0.3, WEIGHTS, 15.0, (-1.5, 2)),
    )
    assert_solves(found, want, solve)
    for edge in (0, -1.5, 2):
        assert (want == edge).any()
        np.testing.assert_array_equal(found.params == edge, want == edge)


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-9])
def test_a_loose_tolerance_is_met(tol):
    found = fit.minimize(jaxobj.mle_objective(quantile_loglik(0.5)), np.zeros(6), X, Y, tol=tol)
    assert found.converged
    np.testing.assert_allclose(found.params, by_highs(X, Y, 0.5), 1e-6, 10 * tol)


def test_equal_bounds_fix_a_parameter():
    lower, upper = np.r_[-np.inf, 2.5, np.full(4, -np.inf)], np.r_[np.inf, 2.5, np.full(4, np.inf)]
    objective, rest = jaxobj.mle_objective(quantile_loglik(0.3)), np.delete(X, 1, 1)
    found = fit.minimize(objective, np.zeros(6), X, Y, bounds=(lower, upper))
    assert_solves(found, np.insert(by_highs(rest, Y - 2.5 * X[:, 1], 0.3), 1, 2.5))


def test_a_year_and_its_square():
    year = RNG.integers(2010, 2021, N) - 2015.0
    y, (a, b, c) = year**2 + Y, by_highs(np.vander(year, 3), year**2 + Y, 0.8)
    found = fit.minimize(
        jaxobj.mle_objective(quantile_loglik(0.8)), np.zeros(3), np.vander(year + 2015, 3), y
    )
    assert_solves(found, [a, b - 4030 * a, c - 2015 * b + 2015**2 * a])


@both_ways
def test_a_learned_scale_is_the_mean_loss(solve):
    loglik = jaxobj.log_likelihood(
        lambda w, x: AsymmetricLaplace(x @ w[1:], log_scale=w[0], level=0.7)
    )
    y = 1e3 * Y
    w = by_highs(X, y, 0.7)
    found = solve(jaxobj.mle_objective(loglik), np.zeros(7), X, y)
    assert_solves(found, np.r_[np.log(pinball(y - X @ w, 0.7).mean()), w], solve)


@both_ways
def test_a_gaussian_prior_against_the_dual_problem(solve):
    # The dual is least squares in a box, with w = Xᵀ·λ / precision.
    def dual(multipliers):
        w = X.T @ multipliers / 20
        return 10 * w @ w - multipliers @ Y, X @ w - Y

    options = {"ftol": 0, "gtol": 1e-12, "maxcor": 50}
    box = [(-0.7, 0.3)] * N
    want = X.T @ optimize.minimize(dual, np.zeros(N), jac=True, bounds=box, options=options).x / 20
    objective = jaxobj.map_objective(quantile_loglik(0.3), jaxobj.gaussian_prior(precision=20.0))
    assert_solves(solve(objective, np.zeros(6), X, Y), want, under_jit)


@both_ways
def test_a_nonlinear_model_passes_through_as_many_points_as_it_has_parameters(solve):
    t = np.linspace(0, 8, 61)
    y = 2 + 10 * np.exp(-0.7 * t) + np.random.default_rng(1).laplace(0, 0.3, 61)
    loglik = jaxobj.log_likelihood(lambda w, t: Laplace(w[0] + w[1] * jnp.exp(-w[2] * t), 1.0))

    def profile(rate):  # At a fixed rate the model is linear.
        x = np.c_[np.ones(61), np.exp(-rate * t)]
        w = by_highs(x, y, 0.5)
        return np.abs(y - x @ w).sum(), w

    rate = optimize.minimize_scalar(
        lambda rate: profile(rate)[0], (0.5, 0.7, 1), method="golden", tol=1e-9
    ).x
    assert_solves(
        solve(jaxobj.mle_objective(loglik), np.ones(3), t, y), [*profile(rate)[1], rate], solve
    )


@both_ways
def test_ties_a_duplicated_column_and_an_interval_of_minimisers(solve):
    group = np.repeat(np.arange(3), 4)
    x, y = np.c_[np.eye(3)[group], np.ones(12)], [1, 1, 1, 9, 0, 2, 5, 7, 3, 3, 3, 3]
    found = solve(jaxobj.mle_objective(quantile_loglik(0.5)), np.zeros(4), x, np.array(y))
    first, second, third = found.params[:3] + found.params[3]
    assert found.converged
    assert 2 - 1e-5 <= second <= 5 + 1e-5
    np.testing.assert_allclose([first, third], [1, 3], rtol=1e-5)


def test_a_minimum_where_one_side_of_the_kink_is_level():
    objective = jaxobj.map_objective(
        lambda m, y: Laplace(m, 1.0).log_prob(y), jaxobj.gaussian_prior(scale=1.0)
    )
    assert_solves(fit.minimize(objective, 0.0, [0.0, 1.0, 2.0, 3.0, -1.0, 5.0, 0.5]), 1.0)


@pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")
@pytest.mark.slow
@pytest.mark.parametrize("solve", [plainly, under_jit])
def test_each_failure_has_its_status(solve):
    def status(model, start, *data, **options):
        objective = jaxobj.mle_objective(jaxobj.log_likelihood(model))
        return solve(objective, np.array(start, float), *data, **options).status

    def linear(w, x):
        return Laplace(x @ w, 1.0)

    assert status(linear, [0] * 6, X, np.where(Y > 9, np.nan, Y)) == Status.NOT_FINITE
    assert status(linear, [0] * 6, X, Y, max_steps=2) == Status.OUT_OF_STEPS
    assert status(lambda w, x: Laplace(w[0] * w[1] * x, 1.0), [0, 0], X[:, 1], Y) == Status.SADDLE
    assert status(lambda w: Laplace(jnp.exp(w[0]), 1.0), [0], -1 - X[:, 1] ** 2) == Status.FLAT
    exact = status(lambda w, x: Laplace(w[0] * x, log_scale=w[1]), [0, 0], X[:, 1], 2 * X[:, 1])
    assert exact != Status.CONVERGED  # The scale falls for ever.


@pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")
@pytest.mark.slow
def test_float32_has_no_false_success_on_columns_far_from_0():
    offsets = 10 ** np.linspace(0, 6, 24)
    xs = np.float32([X[:, :3] + [0, offset, 0] for offset in offsets])
    found = jax.vmap(
        lambda x: fit.minimize(jaxobj.mle_objective(quantile_loglik(0.4)), np.zeros(3), x, Y)
    )(xs)
    for x, offset, w, converged in zip(xs, offsets, found.params, found.converged, strict=True):
        want = by_highs(x - [0, offset, 0], Y, 0.4)
        assert converged or offset > 30
        assert not converged or np.allclose(w, want - [offset * want[1], 0, 0], rtol=3e-3)


def test_derivatives_and_error_bars_are_refused():
    objective = jaxobj.mle_objective(quantile_loglik(0.5))
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda y: fit.minimize(objective, np.zeros(6), X, y).params[0])(Y)
    with pytest.raises(ValueError, match="Bootstrap"):
        posterior.laplace_approximation(objective, by_highs(X, Y, 0.5), X, Y)


def test_a_kink_that_no_parameter_moves_is_smooth():
    objective = jaxobj.mle_objective(lambda log, y: Laplace(0.0, log_scale=log).log_prob(y))
    found = posterior.laplace_approximation(objective, fit.minimize(objective, 0.0, Y), Y)
    np.testing.assert_allclose([found.mean, found.std], [np.log(np.abs(Y).mean()), N**-0.5], 1e-5)


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_rows():
    def temporary(rows):
        data = (
            jax.ShapeDtypeStruct((rows, 50), np.float32),
            jax.ShapeDtypeStruct((rows,), np.float32),
        )
        solve = jax.jit(
            lambda x, y: fit.minimize(
                jaxobj.mle_objective(quantile_loglik(0.3)), np.zeros(50), x, y
            )
        )
        return solve.lower(*data).compile().memory_analysis().temp_size_in_bytes

    assert temporary(2_000_000) < 2 * 2_000_000 * 50 * 4
