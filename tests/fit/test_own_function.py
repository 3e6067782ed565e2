"""A plain call works in float64, yet its answer is that of the user's own function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import datasets

import jaxobj
from jaxobj import fit, posterior


def test_a_limit_in_the_model_censors_the_float32_data_that_equal_it():
    def by_hand(m):
        return -3 * stats.norm.logcdf(0.1 - m) - stats.norm.logpdf([0.5, 1, 2], m).sum()

    loglik = jaxobj.log_likelihood(lambda m: jaxobj.Censored(jaxobj.Normal(m, 1.0), lower=0.1))
    objective, y = jaxobj.mle_objective(loglik), jnp.array([0.1, 0.1, 0.1, 0.5, 1, 2])
    found = fit.minimize(objective, 0.0, y)
    np.testing.assert_allclose(found.params, optimize.minimize_scalar(by_hand).x, rtol=1e-5)
    assert posterior.laplace_approximation(objective, found, y).mean == found.params
    with pytest.raises(ValueError, match="not a minimum"):
        posterior.laplace_approximation(objective, y.mean(), y)


def test_a_threshold_on_captured_data_falls_as_it_does_for_the_caller():
    d, t = jnp.array([0.1, 0.2]), jnp.array([0.0, 1.0])
    found = fit.minimize(lambda w: jnp.square(w * (d > 0.1) - t).sum(), 0.0)
    np.testing.assert_allclose(found.params, 1, rtol=1e-6)


def test_data_that_float32_would_round_are_used_as_given():
    seconds = 1.7e9 + np.arange(200.0)
    y = 0.5 * np.arange(200.0) + np.random.default_rng(0).normal(size=200)
    found = fit.minimize(lambda w, t, y: jaxobj.mse(w * (t - t[0]), y), 0.0, seconds, y)
    np.testing.assert_allclose(
        found.params, np.linalg.lstsq(seconds[:, None] - 1.7e9, y)[0][0], 1e-6
    )


def drawn_model(w, dose, count, year):
    lagged = jnp.log1p(jnp.roll(count, 1))
    columns = dose > 0.1, dose <= 0.3, jnp.floor(10 * dose) % 2, lagged, year - 2015, dose * 0 + 1
    return jaxobj.Poisson(
        log_rate=sum(a * column for a, column in zip(w, columns, strict=True)) / 4
    )


@pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")
def test_drawn_fits_are_stationary_for_the_users_objective_or_refused():
    objective = jaxobj.mle_objective(jaxobj.log_likelihood(drawn_model))
    gradient, hessian = (jax.jit(f(objective)) for f in (jax.grad, jax.hessian))
    rng, converged = np.random.default_rng(0), 0
    for draw in range(12):
        levels = [[0.05, 0.1, 0.2, 0.3, 0.7], [0.05, 0.15, 0.25, 0.35, 0.75]][draw % 2]
        dose, year = rng.choice(levels, 150), rng.integers(2010, 2021, 150)
        count, kept = rng.poisson(2 + 4 * dose), rng.random(150) > 0.1
        count[~kept] = rng.choice([0, 200], (~kept).sum())
        data = (jnp.asarray(dose) if draw % 3 else dose), count, year, count
        found = fit.minimize(objective, np.zeros(6), *data, sample_weight=kept)
        if found.converged:
            parts = (f(found.params, *data, sample_weight=kept) for f in (hessian, gradient))
            assert np.abs(np.linalg.solve(*parts)).max() < 1e-3 * np.abs(found.params).max()
            converged += 1
    assert converged >= 10


@pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")
def test_two_normals_from_a_symmetric_start_end_at_a_saddle_or_the_minimum():
    def model(p):
        return jaxobj.Mixture(jaxobj.Normal(p[:2], log_scale=p[2:4]), logits=p[4:])

    objective, y = (
        jaxobj.mle_objective(jaxobj.log_likelihood(model)),
        datasets.load_iris().data[:, 2],
    )
    found = fit.minimize(objective, np.zeros(6), y)
    one_normal = -stats.norm.logpdf(y, y.mean(), y.std()).sum()
    want = {fit.Status.CONVERGED: 200.579, fit.Status.SADDLE: one_normal}[int(found.status)]
    np.testing.assert_allclose(found.value, want, rtol=1e-5)


def test_only_an_objective_with_kinks_is_said_to_have_them():
    x = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.warns(fit.ConvergenceWarning):
        smooth = fit.minimize(lambda w: jnp.cosh(x @ w - 1).sum(), np.zeros(3), max_steps=1)
    with pytest.warns(fit.ConvergenceWarning):
        kinked = fit.minimize(lambda w: jnp.abs(x @ w - 1).sum(), np.zeros(3), max_steps=300)
    assert "kink" not in smooth.message
    assert "kink" in kinked.message


@pytest.mark.parametrize("family", [jaxobj.Normal, jaxobj.Logistic])
@pytest.mark.slow
def test_a_learned_scale_that_leaps_at_first_is_brought_back(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 70))
    y = (3 if family is jaxobj.Normal else 100) * (x @ rng.normal(size=70) + rng.normal(size=3000))
    loglik = jaxobj.log_likelihood(lambda w, x: family(x @ w[1:], log_scale=w[0]))
    objective = jaxobj.mle_objective(loglik)
    found = fit.minimize(objective, np.zeros(71), x, y)
    assert found.converged
    assert np.abs(jax.grad(objective)(found.params, x, y)).max() < 0.1


def test_roundoff_that_the_model_amplifies_is_no_disagreement():
    def columns(t, xp):
        return xp.stack([xp.sin(2 * np.pi * t), xp.cos(2 * np.pi * t), t, t * t, t * 0 + 1], 1)

    rng = np.random.default_rng(0)
    t = rng.uniform(2000, 2020, 60)
    y = columns(t - 2010, np) @ [2, 1, 0.5, 0.1, 0] + rng.normal(size=60)
    found = fit.minimize(lambda w, t, y: jaxobj.mse(columns(t, jnp) @ w, y), np.zeros(5), t, y)
    want = np.linalg.lstsq(columns(t - 2010, np), y)[0]
    np.testing.assert_allclose(np.asarray(found.params)[[0, 1, 3]], want[[0, 1, 3]], rtol=1e-5)


def test_one_row_on_a_threshold_among_many_is_seen():
    rng = np.random.default_rng(0)
    dose = jnp.asarray(np.r_[0.1, np.full(5, 0.3), np.zeros(5000)])
    y = 3 + np.r_[0, np.full(5, 2), np.zeros(5000)] + rng.normal(size=5006)
    found = fit.minimize(
        lambda w, d, y: jaxobj.mse(w[0] + w[1] * (d > 0.1), y), np.zeros(2), dose, y
    )
    base = np.delete(y, range(1, 6)).mean()
    np.testing.assert_allclose(found.params, [base, y[1:6].mean() - base], rtol=1e-3)


def test_padding_that_only_the_solution_reads_is_refused():
    def loglik(w, x, y):
        return jaxobj.Normal(w + 1e-3 * jax.nn.relu(w - 2) * jnp.roll(x, 1), 1.0).log_prob(y)

    x, y, kept = np.r_[np.ones(9), 500], np.full(10, 5.0), np.arange(10) < 9
    with pytest.warns(fit.ConvergenceWarning, match="replaced as padding"):
        fit.minimize(jaxobj.mle_objective(loglik), 0.0, x, y, sample_weight=kept)
