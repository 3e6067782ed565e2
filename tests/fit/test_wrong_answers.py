"""Inputs on which a solver is easily wrong, in default precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxobj
from jaxobj import fit
from jaxobj.fit import Status

RNG = np.random.default_rng(0)
YEAR = RNG.integers(2010, 2021, 500).astype(float)
Z = (YEAR - YEAR.mean()) / YEAR.std()
POWERS, TREND = np.vander(YEAR, 3), Z * Z + Z + RNG.normal(size=500)
LEAST_SQUARES = jaxobj.mle_objective(jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0)))
POISSON = jaxobj.mle_objective(jaxobj.log_likelihood(lambda w, x: jaxobj.Poisson(log_rate=x @ w)))


def failure(*arguments, match=None, **options):
    with pytest.warns(fit.ConvergenceWarning, match=match):
        return fit.minimize(*arguments, **options)


def under_jit(objective, *arguments):
    return jax.jit(lambda *arguments: fit.minimize(objective, *arguments))(*arguments)


def engel():
    data = pytest.importorskip("statsmodels.api").datasets.engel.load_pandas().data
    return np.c_[np.ones(len(data)), data.income], data.foodexp.to_numpy()


def test_a_captured_value_is_seen_as_it_is_now():
    strength = np.zeros(1)

    def loss(w):
        return (w - 3) ** 2 + (strength * w * w).sum()

    for strength[0], want in ((0, 3), (1, 1.5), (9, 0.3)):
        np.testing.assert_allclose(fit.minimize(loss, 0.0).params, want, rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["NumPy", "JAX"])
def test_year_and_its_square_get_polyfits_coefficients(convert):
    x, y = convert(POWERS), convert(TREND)
    passed = fit.minimize(LEAST_SQUARES, jnp.zeros(3), x, y)
    captured = fit.minimize(lambda w: jaxobj.mse(x @ w, y), jnp.zeros(3))
    for found in (passed, captured):
        assert found.params.dtype == found.value.dtype == np.float32
        np.testing.assert_allclose(found.params, np.polyfit(YEAR, TREND, 2), rtol=1e-4)
    assert not jax.config.jax_enable_x64


def jitted_inside(function):
    jitted = jax.jit(function)
    return lambda w: jitted(w)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jitted_inside], ids=["plain", "jit", "inside"]
)
@pytest.mark.slow
def test_the_callers_arrays_are_float32_to_jax_afterwards(wrap):
    x, y = np.vander(Z, 3), TREND.copy()
    loss = wrap(lambda w: jnp.square(x @ w - y).mean())
    np.testing.assert_allclose(fit.minimize(loss, np.zeros(3)).params, np.polyfit(Z, y, 2), 1e-4)
    assert jnp.asarray(x).dtype == (x @ jnp.ones(3)).dtype == np.float32


@pytest.mark.slow
def test_float32_says_that_it_cannot_tell_but_knows_a_duplicate():
    assert under_jit(LEAST_SQUARES, np.zeros(3), POWERS, TREND).status == Status.ILL_CONDITIONED
    assert under_jit(LEAST_SQUARES, np.zeros(3), np.c_[Z, Z * Z, 3 * Z], TREND).converged


@pytest.mark.slow
def test_random_draws_and_float32_code_are_left_as_the_caller_has_them():
    def noisy(w):
        return (w - jax.random.normal(jax.random.key(1))) ** 2

    def fixed(w):
        return jax.lax.fori_loop(0, 2, lambda _, total: total + (w - 2) ** 2, jnp.float32(0))

    want = jax.random.normal(jax.random.key(1))
    np.testing.assert_allclose(fit.minimize(noisy, 0.0).params, want, rtol=1e-5)
    np.testing.assert_allclose(fit.minimize(fixed, 0.0).params, 2, rtol=1e-5)


def test_the_units_of_the_objective_do_not_matter():
    def rosenbrock(w, unit):
        return unit * (100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2)

    for unit in (1e-70, 1e30):
        np.testing.assert_allclose(fit.minimize(rosenbrock, np.zeros(2), unit).params, 1, rtol=1e-6)


def test_parameters_without_influence_at_the_start_are_named():
    def loss(p, t, y):
        return jaxobj.mse(p["a"] + p["b"] * jnp.exp(-p["k"] * t), y)

    t, start = np.linspace(800, 1400, 50), dict.fromkeys("abk", 1.0)
    found = failure(loss, start, t, 1 + 50 * np.exp(-t / 400), match=r"params\['k'\]")
    assert found.status == Status.FLAT


@pytest.mark.slow
def test_a_kink_that_is_not_declared_is_called_one():
    def objective(w, x, y):
        return jnp.maximum(0.3 * (y - x @ w), 0.7 * (x @ w - y)).mean()

    failure(objective, np.zeros(2), *engel(), match="kinks")
    assert under_jit(objective, np.zeros(2), *engel()).status in (
        Status.STALLED,
        Status.OUT_OF_STEPS,
    )


@pytest.mark.slow
def test_underdispersed_counts_put_the_concentration_at_infinity():
    def model(p):
        return jaxobj.NegativeBinomial(log_mean=p["mean"], concentration=jnp.exp(p["size"]))

    objective, start = (
        jaxobj.mle_objective(jaxobj.log_likelihood(model)),
        {"mean": 0.0, "size": 0.0},
    )
    counts = np.random.default_rng(0).binomial(10, 0.5, 300)
    assert failure(objective, start, counts, match=r"params\['size'\]").status == Status.FLAT
    assert under_jit(objective, start, counts).status == Status.FLAT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")
@pytest.mark.parametrize("solve", [fit.minimize, under_jit], ids=["plain", "jit"])
class TestAboveAThousandParameters:
    GROUP = np.repeat(np.arange(1100), 12)
    START = {"slope": 0.0, "effects": np.zeros(1100)}

    def test_one_group_that_is_all_1_is_a_plateau(self, solve):
        def model(p, x, group):
            return jaxobj.Bernoulli(logits=p["slope"] * x + p["effects"][group] + p["intercept"])

        rng, objective = (
            np.random.default_rng(0),
            jaxobj.mle_objective(jaxobj.log_likelihood(model)),
        )
        x = rng.normal(size=self.GROUP.size)
        y = x + rng.logistic(size=x.size) > 0
        y[::12], y[1::12] = 0, 1
        start = self.START | {"intercept": 0.0}
        assert solve(objective, start, x, self.GROUP, y).converged
        y[self.GROUP == 7] = 1
        assert solve(objective, start, x, self.GROUP, y).status == Status.FLAT

    def test_a_covariate_far_from_0_is_right_or_refused(self, solve):
        def loss(p, x, group, y):
            return jaxobj.mse(p["slope"] * x + p["effects"][group], y)

        u, noise = np.random.default_rng(0).normal(size=(2, 1100, 12))
        y, within = 2 * u + noise, u - u.mean(1, keepdims=True)
        found = solve(loss, self.START, 1e4 + u.ravel(), self.GROUP, y.ravel())
        if solve is fit.minimize:
            assert found.converged
            np.testing.assert_allclose(
                found.params["slope"], (within * y).sum() / (within**2).sum()
            )
        else:
            assert found.status == Status.ILL_CONDITIONED


def test_the_gradient_through_an_ill_conditioned_fit_is_right_or_nan():
    u, noise = np.random.default_rng(0).normal(size=(2, 200))

    def slope(precision, x):
        objective = jaxobj.map_objective(
            LEAST_SQUARES.loglik, jaxobj.gaussian_prior(precision=precision)
        )
        return fit.minimize(objective, np.zeros(2), x, u + noise).params[1]

    gradient = jax.jit(jax.grad(slope))
    for offset in (10, 100, 300, 1000, 3000):
        x = np.float32(np.c_[np.ones(200), offset + u]).astype(float)
        inverse = np.linalg.inv(x.T @ x + 1e-6 * np.eye(2))
        found = gradient(1e-6, x)
        if offset <= 100 or not np.isnan(found):
            np.testing.assert_allclose(
                found, -(inverse @ inverse @ x.T @ (u + noise))[1], rtol=1e-2
            )


def test_a_row_of_zero_weight_may_hold_anything_and_another_is_named():
    x, y = np.c_[np.ones(500), Z], np.random.default_rng(0).poisson(np.exp(Z))
    kept = np.arange(500) != 17
    want = optimize.root(lambda w: (np.exp(x[kept] @ w) - y[kept]) @ x[kept], [0, 1]).x
    for x[17, 1] in (9999, 1e30, np.nan):
        found = fit.minimize(POISSON, np.zeros(2), x, y, sample_weight=kept)
        np.testing.assert_allclose(found.params, want, rtol=1e-5)
    everything = {"sample_weight": np.ones(500, bool)}
    found = failure(POISSON, np.zeros(2), x, y, **everything, match=r"data\[0\] .* row 17\.")
    assert "row 17" in found.message
    x[17, 1], y[3] = 0, -1
    failure(POISSON, np.zeros(2), x, y, **everything, match=r"log-likelihood .* row 3\.")


def test_a_solution_reads_well_and_starts_another_fit():
    first = fit.minimize(LEAST_SQUARES, jnp.zeros(3), POWERS, TREND)
    assert repr(first).startswith("Solution(status=CONVERGED, value=")
    assert repr(first).endswith("params=float32[3])")
    assert "[2 CONVERGED]" in repr(jax.tree.map(lambda x: jnp.stack([x, x]), first))
    again = fit.minimize(LEAST_SQUARES, first, POWERS, TREND)
    np.testing.assert_allclose(again.params, first.params, rtol=1e-4)


@pytest.mark.parametrize("column", [lambda x: x["age"], lambda x: x.age, lambda x: x[["age"]]])
def test_a_frame_indexed_by_name_says_what_to_do(column):
    with pytest.raises(TypeError, match=r"dict\(frame\)"):
        fit.minimize(lambda w, x: ((column(x) - w) ** 2).sum(), 0.0, pd.DataFrame({"age": [1.0]}))
