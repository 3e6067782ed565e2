"""Intervals, predictions, robust errors and tables: statsmodels' on raw columns, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxobj
from jaxobj import fit, posterior

sm = pytest.importorskip("statsmodels.api")

FIRMS = sm.datasets.grunfeld.load_pandas().data
X, Y = sm.add_constant(FIRMS[["year", "value", "capital"]]), FIRMS.invest
LINEAR = jaxobj.mle_objective(
    jaxobj.log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"], log_scale=p["log_scale"]))
)


def around(x=X, y=Y, sample_weight=None, **options):
    start = {"w": np.zeros(x.shape[1]), "log_scale": 0.0}
    found = fit.minimize(LINEAR, start, x, y, sample_weight=sample_weight)
    return posterior.laplace_approximation(
        LINEAR, found, x, y, sample_weight=sample_weight, **options
    )


def by_maximum_likelihood(x, y):
    scale = np.linalg.norm(x, axis=0)
    model = sm.OLS(y, x / scale)
    options = {"cov_type": "fixed scale", "cov_kwds": {"scale": model.fit().ssr / len(y)}}
    return model.fit(method="qr", use_t=False, **options), scale


def test_errors_intervals_and_criteria():
    found, (want, scale) = around(), by_maximum_likelihood(X, Y)
    assert found.std["w"].dtype == found.covariance.dtype == found.aic.dtype == np.float32
    np.testing.assert_allclose(found.std["w"], want.bse / scale, rtol=1e-5)
    ends = [end["w"] for end in found.interval(0.9)]
    np.testing.assert_allclose(ends, want.conf_int(0.1).T / scale, rtol=1e-4)
    # statsmodels does not count the scale among the parameters.
    criteria = want.llf, want.aic + 2, want.bic + np.log(len(Y))
    np.testing.assert_allclose((found.log_likelihood, found.aic, found.bic), criteria, rtol=1e-6)


@pytest.mark.parametrize("noise", [1.0, 0.01])
@pytest.mark.slow
def test_a_prediction_from_year_and_its_square(noise):
    rng = np.random.default_rng(0)
    year = rng.integers(2010, 2021, 500).astype(float)
    y, new = ((year - 2015) / 3) ** 2 + noise * rng.normal(size=500), np.array([2012.0, 2025.0])
    found = around(np.vander(year, 3), y)
    want, scale = by_maximum_likelihood(np.vander(year - 2015, 3), y)
    np.testing.assert_allclose(found.std["w"][0], want.bse[0] / scale[0], rtol=1e-4)
    value, std = found.propagate(lambda p: {"y": np.vander(new, 3) @ p["w"]})
    predicted = want.get_prediction(np.vander(new - 2015, 3) / scale)
    np.testing.assert_allclose(value["y"], predicted.predicted_mean, rtol=1e-4)
    np.testing.assert_allclose(std["y"], predicted.se_mean, rtol=1e-4)
    traced = jax.jit(lambda found: found.propagate(lambda p: np.vander(new, 3) @ p["w"])[1])(found)
    assert (np.isnan(traced) | np.isclose(traced, predicted.se_mean, rtol=0.05)).all()


@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "survey weights"])
def test_robust_and_clustered_errors(weighted):
    weights = np.random.default_rng(0).uniform(100, 900, len(Y)) if weighted else None
    model = sm.WLS(Y, X, weights=1.0 if weights is None else weights)
    robust = around(sample_weight=weights, robust=True)
    np.testing.assert_allclose(robust.std["w"], model.fit(cov_type="HC0").bse, rtol=1e-4)
    clusters = {"groups": FIRMS.firm.factorize()[0], "use_correction": False}
    want = model.fit(cov_type="cluster", cov_kwds=clusters).bse
    clustered = around(sample_weight=weights, groups=FIRMS.firm)
    np.testing.assert_allclose(clustered.std["w"], want, rtol=1e-4)


def test_clusters_may_be_traced_and_a_row_of_zero_weight_is_left_out():
    objective = jaxobj.mle_objective(lambda m, x, y: jaxobj.Normal(m * x, 1.0).log_prob(y))

    @jax.jit
    def std(groups):
        data, options = ([1, 1, 1, np.nan], [0, 1, 5, 0]), {"sample_weight": [1, 1, 1, 0]}
        return posterior.laplace_approximation(objective, 2.0, *data, groups=groups, **options).std

    np.testing.assert_allclose(std(jnp.array([70, 70, -3, 5])), 18**0.5 / 3, rtol=1e-6)


def test_the_summary_is_labelled_and_escaped():
    found = around()
    table = found.summary(names={"w": ["const", "year", "<b>value</b>", "capital"]})
    lines = repr(table).splitlines()
    assert lines[0].split() == ["estimate", "std", "error", "2.5%", "97.5%"]
    assert [line.split()[0] for line in lines[1:4]] == ["log_scale", "const", "year"]
    assert float(lines[3].split()[2]) == pytest.approx(1.2314, rel=1e-4)
    assert "AIC" in lines[-1]
    assert "&lt;b&gt;value" in table._repr_html_()
    assert "<b>" not in table._repr_html_()
    assert "w[3]" in found.summary()
    assert "capital" in found.summary(names={"w": X.columns})
    assert len(repr(found)) < 120
    with pytest.raises(ValueError, match="2 labels for the leaf 'w'"):
        found.summary(names={"w": ["a", "b"]})
    with pytest.raises(ValueError, match="level must be"):
        found.interval(95)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (FIRMS.firm[::-1], "index"),
        (np.arange(5), r"groups has shape \(5,\)"),
        (np.zeros(len(Y)), "at least two"),
        (FIRMS.year.where(FIRMS.year > 1935), "missing"),
    ],
)
def test_mistaken_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        around(groups=groups)


@pytest.mark.slow
def test_each_fault_has_its_own_message():
    with pytest.raises(ValueError, match=r"params\['w'\]\[1\], params\['w'\]\[3\] are redundant"):
        around(X.assign(capital=2 * X.year))
    with pytest.raises(ValueError, match=r"does not depend on params\['w'\]\[3\]"):
        around(X.assign(capital=0.0))
    median = jaxobj.mle_objective(lambda m, y: jaxobj.Laplace(m, 1.0).log_prob(y))
    with pytest.raises(ValueError, match="kinks"):
        posterior.laplace_approximation(median, 2.0, [1.0, 2.0, 7.0])
    with pytest.raises(ValueError, match=r"data\[0\] is not finite in row 1\."):
        posterior.laplace_approximation(median, 2.0, [1.0, np.nan, 7.0])


@pytest.mark.slow
def test_the_evidence_of_a_random_intercept_model_is_reml():
    firm, x = FIRMS.firm.factorize()[0], X.drop(columns="year")

    def make_objective(log):
        def model(p, x, firm):
            return jaxobj.Normal(x @ p["w"] + p["firm"][firm], log_scale=log["noise"])

        prior = jaxobj.gaussian_prior(scale=jnp.exp(log["firm"]), select="firm")
        return jaxobj.map_objective(jaxobj.log_likelihood(model), prior)

    starts = {"noise": 5.0, "firm": 5.0}, {"w": np.zeros(3), "firm": np.zeros(firm.max() + 1)}
    found = posterior.maximize_evidence(make_objective, *starts, x, firm, Y)
    want = sm.MixedLM(Y, x, firm).fit(reml=True, gtol=1e-8)
    variances = np.exp(2 * np.array([found.hyper["noise"], found.hyper["firm"]]))
    np.testing.assert_allclose(variances, [want.scale, want.cov_re.iloc[0, 0]], rtol=1e-3)
    np.testing.assert_allclose(found.params["w"], want.fe_params, rtol=1e-4)
    np.testing.assert_allclose(found.log_evidence, want.llf, rtol=1e-6)


def test_the_table_is_statsmodels():
    want, scale = by_maximum_likelihood(X, Y)
    table = pd.DataFrame(around().table(0.9, names={"w": X.columns})).set_index("name")
    assert [*table] == ["estimate", "std_error", "z", "p_value", "lower", "upper"]
    ends = want.conf_int(0.1).to_numpy().T / scale
    columns = want.params / scale, want.bse / scale, want.tvalues, want.pvalues, *ends
    np.testing.assert_allclose(table.loc[X.columns].T, columns, rtol=1e-3)


def test_a_group_of_zero_counts_has_no_error_bars():
    group = np.repeat(np.arange(3), 20)
    y = np.random.default_rng(0).poisson(3, 60) * (group < 2)
    objective = jaxobj.mle_objective(
        jaxobj.log_likelihood(lambda w, g: jaxobj.Poisson(log_rate=w[g]))
    )
    with pytest.warns(fit.ConvergenceWarning, match="plateau"):
        found = fit.minimize(objective, np.zeros(3), group, y)
    for last in (found.params[2], -12.0, -20.0, -30.0, -60.0):
        with pytest.raises(ValueError, match="a prior"):
            posterior.laplace_approximation(objective, found.params.at[2].set(last), group, y)


def test_one_cluster_with_weight_has_no_robust_errors():
    objective = jaxobj.mle_objective(lambda m, y: jaxobj.Normal(m, 1.0).log_prob(y))

    def std(groups, weights):
        options = {"groups": groups, "sample_weight": weights}
        return posterior.laplace_approximation(objective, 1.5, [1.0, 2, 0, 3], **options).std

    with pytest.raises(ValueError, match="at least two"):
        std([0, 0, 1, 1], [1, 1, 0, 0])
    assert np.isnan(jax.jit(std)(np.zeros(4, int), np.ones(4)))


def test_coxs_partial_likelihood_has_no_robust_errors():
    def loglik(w, x):  # The rows are in the order of their events.
        return w * x - jax.lax.cumlogsumexp(w * x, reverse=True)

    objective, x = jaxobj.mle_objective(loglik), np.random.default_rng(0).normal(size=40)
    with pytest.raises(ValueError, match="independent rows"):
        posterior.laplace_approximation(objective, fit.minimize(objective, 0.0, x), x, robust=True)


def test_a_propagated_threshold_falls_as_it_does_for_the_caller():
    objective = jaxobj.mle_objective(lambda m, y: jaxobj.Normal(m, 1.0).log_prob(y))
    found, dose = posterior.laplace_approximation(objective, 2.0, [2.0]), jnp.array([0.1, 0.2])
    np.testing.assert_allclose(found.propagate(lambda m: m * (dose > 0.1)), [[0, 2], [0, 1]])
