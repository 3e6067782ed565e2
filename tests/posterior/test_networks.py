"""The Fisher diagonal, the linearised posterior and the tuned prior, against dense float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import jaxobj
from jaxobj import fit, gaussian_prior, log_likelihood, map_objective, mle_objective, posterior

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(301, 4)), RNG.integers(0, 4, 301)
Y = X @ [1.0, -2.0, 0.5, 0.0] + 3 + RNG.normal(size=301)
LINE = log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"] + p["b"], 1.0))
RIDGE, START = (
    map_objective(LINE, gaussian_prior(scale=0.1, select="w")),
    {"w": np.zeros(4), "b": 0.0},
)


@pytest.fixture(scope="module")
def wide():
    """A linear Gaussian model with far more weights than rows, and its exact answers."""
    x = RNG.normal(size=(700, 10_500)) * np.arange(1, 10_501) ** -0.5
    y = x @ (0.8 * RNG.normal(size=10_500)) + 0.5 * RNG.normal(size=700)
    sizes, axes = np.linalg.eigh(x @ x.T)

    def surprise(log_scale):
        spread = np.exp(2 * log_scale) * sizes + 0.25
        return (np.log(spread) + (y @ axes) ** 2 / spread).sum()

    loglik = log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 0.5))
    return loglik, x, y, sizes, np.exp(optimize.minimize_scalar(surprise, (-1, 1)).x)


@pytest.mark.slow
def test_the_tuned_scale_maximises_the_exact_evidence(wide):
    loglik, x, y, _, best = wide
    objective = map_objective(loglik, gaussian_prior(scale=0.1))
    prior = posterior.tune_prior(objective, np.zeros(10_500), x, y, key=KEY)
    np.testing.assert_allclose(prior.scale, best, rtol=0.01)
    np.testing.assert_allclose(fit.to_l2_coefficient(prior, 700), prior.scale**-2 / 700, rtol=1e-6)


@pytest.mark.slow
def test_the_draws_have_the_exact_predictive_mean_and_spread(wide):
    loglik, x, y, sizes, _ = wide
    objective = map_objective(loglik, gaussian_prior(scale=1.0))
    found = posterior.linearized(objective, np.zeros(10_500), x, y, key=KEY)
    new = np.r_[x[:200], x[:200] * RNG.choice([-1, 1], (200, 10_500))]
    gain = np.linalg.solve(x @ x.T + 0.25 * np.eye(700), x @ new.T)
    variance = (new * new).sum(1) - (gain * (x @ new.T)).sum(0)
    value, std = found.propagate(lambda w: new @ w)
    assert found.samples.shape == (16, 10_500)
    assert (np.abs(value - y @ gain) < 0.05 * variance**0.5).all()
    for ratio in np.split(np.square(std) / variance, 2):  # Each is a mean of 16 squared Gaussians.
        assert abs(ratio.mean() - 1) < 0.1 and abs(ratio.std() - 8**-0.5) < 0.1
    np.testing.assert_allclose(found.effective_parameters, (sizes / (sizes + 0.25)).sum(), 0.05)


@pytest.mark.slow
def test_weights_padding_and_a_flat_intercept_give_the_exact_posterior_and_scale():
    x, y = np.where(WEIGHTS[:, None] > 0, X, np.nan), np.where(WEIGHTS > 0, Y, np.nan)
    design, options = np.c_[np.ones(301), X], {"sample_weight": WEIGHTS, "batch_size": 64}

    def exact(scale):
        curvature = design.T * WEIGHTS @ design + np.diag([0, 1, 1, 1, 1]) / scale**2
        mean = np.linalg.solve(curvature, design.T @ (WEIGHTS * Y))
        misfit = WEIGHTS @ (Y - design @ mean) ** 2 + mean[1:] @ mean[1:] / scale**2
        return mean, curvature, misfit + np.linalg.slogdet(curvature)[1] + 8 * np.log(scale)

    found = posterior.linearized(RIDGE, START, x, y, key=KEY, num_samples=2000, **options)
    mean, curvature, _ = exact(0.1)
    np.testing.assert_allclose(np.r_[found.mean["b"], found.mean["w"]], mean, atol=1e-3)
    white = (np.c_[found.samples["b"], found.samples["w"]] - mean) @ np.linalg.cholesky(curvature)
    np.testing.assert_allclose(white.T @ white / 2000, np.eye(5), atol=0.1)
    prior = posterior.tune_prior(RIDGE, START, x, y, key=KEY, **options)
    best = optimize.minimize_scalar(lambda t: exact(np.exp(t))[2], (-1, 1)).x
    np.testing.assert_allclose(prior.scale, np.exp(best), rtol=0.01)
    assert prior.mask(START) == {"w": True, "b": False}


@pytest.mark.slow
def test_a_networks_draws_minimise_perturbed_copies_of_its_tangent_model():
    """A draw's gradient is then its perturbation, whose covariance is the curvature at the mode."""

    def network(w, x):
        return jnp.tanh(x @ w[:12].reshape(4, 3)) @ w[12:].reshape(3, 3)

    w, x, labels = np.random.default_rng(1).normal(size=21), 3 * X[:40], np.digitize(Y[:40], [2, 4])
    z, jacobian = np.float64(network(w, x)), np.float64(jax.jacfwd(network)(jnp.asarray(w), x))

    def surprise(m):
        log_q = special.log_softmax(z + jacobian @ (m - w), -1)
        gradient = np.einsum("nk,nkp", np.exp(log_q) - np.eye(3)[labels], jacobian)
        return m @ m / 18 - log_q[np.arange(40), labels].sum(), m / 9 + gradient

    mode = optimize.minimize(surprise, w, jac=True, tol=1e-10).x
    p = special.softmax(z + jacobian @ (mode - w), -1)
    centred = jacobian - np.einsum("nk,nkp->np", p, jacobian)[:, None]
    curvature = np.einsum("nk,nkp,nkq", p, centred, centred) + np.eye(21) / 9

    loglik = log_likelihood(lambda w, x: jaxobj.Categorical(logits=network(w, x)))
    objective = map_objective(loglik, gaussian_prior(scale=3.0))
    found = posterior.linearized(objective, w, x, labels, key=KEY, num_samples=1000, batch_size=25)
    value, _ = found.propagate(lambda w: network(w, x))
    np.testing.assert_allclose(value, z + jacobian @ (mode - w), atol=0.01)
    gradients = np.stack([surprise(m)[1] for m in np.float64(found.samples)])
    white = np.linalg.solve(np.linalg.cholesky(curvature), gradients.T)
    np.testing.assert_allclose(white @ white.T / 1000, np.eye(21), atol=0.17)
    want = z + np.einsum("nkp,sp->snk", jacobian, np.float64(found.samples) - w)
    np.testing.assert_allclose(found.draws(lambda w: network(w, x)), want, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.1, 0.02, 0.003])
def test_an_intercept_with_no_prior_is_unsure_when_the_weights_can_mimic_it(noise):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 300)), rng.normal(size=100)
    loglik = log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"] + p["b"], noise))
    objective = map_objective(loglik, gaussian_prior(scale=1.0, select="w"))
    start = {"w": np.zeros(300), "b": 0.0}
    found = posterior.linearized(objective, start, x, y, key=KEY, num_samples=128)
    want = np.linalg.inv(x @ x.T + noise**2 * np.eye(100)).sum() ** -0.5
    np.testing.assert_allclose(found.propagate(lambda p: p["b"])[1], want, rtol=3 / 256**0.5)


@pytest.mark.slow
def test_an_intercept_that_float32_cannot_resolve_is_refused():
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(100, 300)) + 1) * np.logspace(-1, 3, 300), rng.normal(size=100)
    loglik = log_likelihood(lambda p, x: jaxobj.Normal(x @ p["w"] + p["b"], 0.03))
    objective = map_objective(loglik, gaussian_prior(scale=1.0, select="w"))
    with pytest.raises(ValueError, match="turn on x64"):
        posterior.linearized(objective, {"w": np.zeros(300), "b": 0.0}, x, y, key=KEY)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["learned scale", "gamma"])
def test_draws_of_continuous_targets_are_gaussian_even_with_few_rows(family):
    """A minimiser under the true likelihood would run off to where that is nearly level."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(45, 30))
    y = np.exp(x @ rng.normal(size=30) / 5) * rng.exponential(size=45)

    def model(w, x):
        if family == "gamma":
            return jaxobj.Gamma(1.0, jnp.exp(-x @ w[1:]))
        return jaxobj.Normal(x @ w[1:], log_scale=w[0])

    objective = map_objective(log_likelihood(model), gaussian_prior(scale=1.0))
    mode = np.float64(fit.minimize(objective, np.zeros(31), x, y).params)
    curvature = np.eye(31)
    curvature[0, 0] += 0 if family == "gamma" else 2 * 45
    curvature[1:, 1:] += x.T @ x * (1 if family == "gamma" else np.exp(-2 * mode[0]))
    found = posterior.linearized(objective, mode, x, y, key=KEY, num_samples=1000)
    white = (found.samples - mode[None]) @ np.linalg.cholesky(curvature)
    np.testing.assert_allclose(white.T @ white / 1000, np.eye(31), atol=0.17)


@pytest.mark.slow
def test_a_bias_that_only_two_rows_determine_has_nearly_its_exact_spread():
    """Its perturbed objective has no minimum if the noise exceeds one label's pull."""
    rng = np.random.default_rng(0)
    x = np.r_[[[0, 0, 1]] * 2, np.c_[rng.normal(size=(198, 2)), np.zeros(198)]]
    y = np.r_[0, 1, x[2:, 0] + rng.logistic(size=198) > 0]
    loglik = log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ jnp.r_[p["w"], p["b"]]))
    objective = map_objective(loglik, RIDGE.prior)
    start = {"w": np.zeros(2), "b": 0.0}
    found = posterior.linearized(objective, start, x, y, key=KEY, num_samples=1000)
    # The exact posterior is σ(b)·σ(−b), the logistic density.
    np.testing.assert_allclose(found.samples["b"].std(), np.pi / 3**0.5, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [-10.0, -30.0])
def test_no_draw_predicts_a_class_that_never_occurs(bias):
    def logits(p, x):
        return x @ p["w"] + p["b"][None]

    objective = map_objective(
        log_likelihood(lambda p, x: jaxobj.Categorical(logits=logits(p, x))), RIDGE.prior
    )
    start = {"w": np.zeros((4, 3)), "b": np.r_[0, 0, bias]}
    found = posterior.linearized(objective, start, X, np.int32(Y > 3), key=KEY)
    probs = special.softmax(found.draws(lambda p: logits(p, X)), -1)
    assert probs[..., 2].mean(1).max() < 5 / len(X)


@pytest.mark.slow
def test_flat_leaves_that_separate_the_data_are_refused():
    loglik = log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ p["w"] + p["b"] * x[:, 0]))
    objective = map_objective(loglik, RIDGE.prior)

    def solve():
        return posterior.linearized(objective, START, X, X[:, 0] > 0, key=KEY)

    with pytest.raises(ValueError, match="separate the data"):
        solve()
    assert np.isnan(jax.jit(solve)().samples["w"]).all()


@pytest.mark.slow
def test_the_effective_parameters_are_right_under_a_very_wide_prior():
    """The Fisher matrix times a random vector is then mostly roundoff where there are no data."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(75, 300)), rng.normal(size=75)
    loglik = log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 0.1))
    objective = map_objective(loglik, gaussian_prior(scale=100.0))
    found = posterior.linearized(objective, np.zeros(300), x, y, key=KEY)
    sizes = np.linalg.eigvalsh(x @ x.T)
    np.testing.assert_allclose(found.effective_parameters, (sizes / (sizes + 1e-6)).sum(), 0.1)


def exact_evidence(x, y, weights, start):
    """The best scale of the prior and of the noise, for a linear model with a flat intercept."""
    design = np.c_[np.ones(len(y)), x]

    def surprise(logs):
        scale, noise = np.exp(logs)
        precision = np.r_[0, np.ones(x.shape[1])] / scale**2
        curvature = design.T * weights @ design / noise**2 + np.diag(precision)
        mean = np.linalg.solve(curvature, design.T @ (weights * y) / noise**2)
        misfit = weights @ (y - design @ mean) ** 2 / noise**2 + precision @ mean**2
        return misfit + np.linalg.slogdet(curvature)[1] + 2 * logs @ [x.shape[1], weights.sum()]

    return np.exp(optimize.minimize(surprise, np.log(start), method="Nelder-Mead").x)


@pytest.mark.parametrize(("columns", "noise", "unit"), [(4, 0.1, 1), (4, 3e-3, 1e3), (120, 0.3, 1)])
@pytest.mark.slow
def test_the_tuned_noise_and_prior_maximise_the_exact_evidence(columns, noise, unit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(301, columns))
    y = unit * (x @ rng.normal(size=columns) / 5 + 3 + noise * rng.normal(size=301))
    start = {"w": np.zeros(columns), "b": 0.0}
    prior, found = posterior.tune_prior_and_noise(
        RIDGE, start, x, y, key=KEY, sample_weight=WEIGHTS
    )
    want = exact_evidence(x, y, WEIGHTS, [unit / 5, unit * noise])
    np.testing.assert_allclose([prior.scale, found], want, rtol=0.01)


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: jaxobj.Normal(x @ p["w"], log_scale=p["b"]),
        lambda p, x: jaxobj.LogNormal(x @ p["w"] + p["b"], 1.0),
    ],
)
@pytest.mark.slow
def test_only_the_fixed_noise_of_a_normal_is_tuned(model):
    objective = map_objective(log_likelihood(model), RIDGE.prior)
    with pytest.raises(TypeError, match=r"returns Normal\(f, scale\)"):
        posterior.tune_prior_and_noise(objective, START, X, abs(Y), key=KEY)


@pytest.mark.slow
def test_the_tuned_scale_does_not_depend_on_its_start_or_on_jit():
    def tuned(scale):
        objective = map_objective(LINE, gaussian_prior(scale=scale))
        start = {"w": np.zeros(1), "b": 0.0}
        return posterior.tune_prior(objective, start, X[:50, :1], Y[:50], key=KEY).scale

    found = [tuned(1e-4), tuned(1e3), tuned(1e6), *jax.vmap(tuned)(jnp.array([1.0, 1e3]))]
    np.testing.assert_allclose(found, tuned(1.0), rtol=5e-3)


@pytest.mark.parametrize(
    ("constrained", "free", "y"),
    [
        (
            lambda z: jaxobj.Bernoulli(probs=jax.nn.sigmoid(z)),
            lambda z: jaxobj.Bernoulli(logits=z),
            Y > 3,
        ),
        (
            lambda z: jaxobj.Categorical(probs=jax.nn.softmax(jnp.stack([z, -z], -1))),
            lambda z: jaxobj.Categorical(logits=jnp.stack([z, -z], -1)),
            np.int32(Y > 3),
        ),
        (
            lambda z: jaxobj.Independent(jaxobj.Poisson(rate=jnp.exp(z)[:, None])),
            lambda z: jaxobj.Poisson(log_rate=z),
            np.floor(np.exp(Y / 2 - 1)),
        ),
        (
            lambda z: jaxobj.MultivariateNormal([0.0], covariance=jnp.exp(2 * z)[:, None, None]),
            lambda z: jaxobj.Normal(0.0, log_scale=z),
            np.exp(X[:, 0]) * X[:, 1],
        ),
        (
            lambda z: jaxobj.Gamma(1.0, jnp.exp(-z)),
            lambda z: jaxobj.Weibull(1.0, jnp.exp(z)),
            np.exp(X[:, 0]) * X[:, 1] ** 2,
        ),
    ],
    ids=["probs", "classes", "rate", "covariance", "gamma"],
)
@pytest.mark.slow
def test_a_model_is_linearised_in_its_familys_unconstrained_parameters(constrained, free, y):
    def tuned(make):
        loglik = log_likelihood(lambda w, x: make(x @ w))
        labels = y[:, None] if make(X[:, 0]).event_shape else y
        objective = map_objective(loglik, gaussian_prior(scale=1.0))
        return posterior.tune_prior(objective, np.full(4, 0.2), X, labels, key=KEY).scale

    np.testing.assert_allclose(tuned(constrained), tuned(free), rtol=5e-3)


ONES, STEPS = jnp.ones(10), np.arange(1.0, 4.0)


@pytest.mark.parametrize(
    ("model", "w", "x", "message"),
    [
        (lambda w, x: jaxobj.Normal(w * x, ONES), 1.0, ONES, "as data"),
        (lambda w, x: jaxobj.Normal(w * jnp.cumsum(x), 1.0), 1.0, STEPS, "other rows"),
        (lambda w, x: jaxobj.Normal(w * (x - x.mean()), 1.0), 0.0, STEPS, "other rows"),
    ],
    ids=["closed over", "causal", "centred at 0"],
)
@pytest.mark.parametrize("name", ["fisher_diagonal", "linearized", "tune_prior"])
@pytest.mark.slow
def test_rows_that_are_not_independent_are_refused(name, model, w, x, message):
    objective = map_objective(log_likelihood(model), gaussian_prior(scale=1.0))
    with pytest.raises(ValueError, match=message):
        getattr(posterior, name)(objective, w, x, 0 * x, key=KEY)


def test_the_fisher_diagonal_of_a_logit_is_exact_and_leaves_out_the_prior():
    loglik = log_likelihood(lambda p, x: jaxobj.Bernoulli(logits=x @ p["w"]))
    params = {"w": np.float32([1, -1, 0.5, 0]), "step": 3}
    objective = map_objective(loglik, gaussian_prior(scale=0.1))
    found = posterior.fisher_diagonal(
        objective, params, X, Y > 3, key=KEY, sample_weight=WEIGHTS, batch_size=50
    )
    p = special.expit(X @ params["w"])
    np.testing.assert_allclose(found["w"], (WEIGHTS * p * (1 - p)) @ X**2, rtol=1e-5)
    assert found["step"] is None


COVARIANCE = np.array([[2.0, 1.0], [1.0, 1.0]])
INSIDE, OUTSIDE = (2 * np.pi) ** 0.5 * special.erf(0.5**0.5), 2 * np.exp(-0.5)  # Huber's masses
PROBS = special.softmax([0.5, -1.0])


@pytest.mark.parametrize(
    ("make", "y", "want"),
    [
        (lambda z: jaxobj.Categorical(logits=z), 0, [PROBS.prod()] * 2),
        (lambda z: jaxobj.Normal(z[:, 0], log_scale=z[:, 1]), 0.0, [np.exp(2), 2]),
        (lambda z: jaxobj.Independent(jaxobj.Poisson(log_rate=z)), [0, 1], np.exp([0.5, -1])),
        (lambda z: jaxobj.MultivariateNormal(z, covariance=COVARIANCE), [0, 1], [1, 2]),
        (
            lambda z: jaxobj.Huber(z.sum(-1), 2.0, delta=1.0),
            0.0,
            [INSIDE / (INSIDE + OUTSIDE) / 4] * 2,
        ),
    ],
    ids=["classes", "two parameters", "independent", "an event axis", "no KL"],
)
@pytest.mark.slow
def test_the_fisher_diagonal_is_the_expectation_under_the_model(make, y, want):
    objective = mle_objective(log_likelihood(lambda w, x: make(x * w[None])))
    data = np.ones((20_000, 1)), np.array([y] * 20_000)
    found = posterior.fisher_diagonal(objective, np.array([0.5, -1.0]), *data, key=KEY)
    np.testing.assert_allclose(found / 20_000, want, rtol=0.03)


@pytest.mark.slow
def test_an_unfinished_solve_raises_or_gives_nan_under_jit():
    def solve():
        return posterior.linearized(
            RIDGE, START, X * [1, 10, 100, 1000], Y, key=KEY, num_samples=1, max_iterations=1
        )

    with pytest.raises(ValueError, match="Raise max_iterations"):
        solve()
    assert np.isnan(jax.jit(solve)().samples["w"]).all()


@pytest.mark.slow
def test_data_with_no_signal_say_so_and_progress_shows_a_bar(capsys):
    with pytest.raises(ValueError, match="scale falls to 0"):
        posterior.tune_prior(RIDGE, START, X, 0 * Y + 1e-3 * X[:, 0], key=KEY, progress=True)
    assert "effective=" in capsys.readouterr().err


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows():
    def network(p, x):
        return jaxobj.Categorical(logits=jnp.tanh(x @ p[0]) @ p[1])

    objective = map_objective(log_likelihood(network), gaussian_prior(scale=1.0))

    def memory(rows):
        shapes = [
            jax.ShapeDtypeStruct(x, "float32") for x in ((4, 256), (256, 3), (rows, 4), (rows,))
        ]
        solve = jax.jit(lambda a, b, x, y: posterior.linearized(objective, (a, b), x, y, key=KEY))
        return solve.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert memory(512 * 200) < 1.05 * memory(512 * 2)


def test_a_derivative_through_the_solves_is_refused():
    def mean(y):
        return posterior.linearized(RIDGE, START, X, y, key=KEY).mean

    with pytest.raises(NotImplementedError, match="no derivatives"):
        jax.jvp(mean, (Y,), (Y,))


def centred(p, x):
    return jaxobj.Normal((x - x.mean(0, keepdims=True)) @ p["w"] + x.mean(), 1.0)


@pytest.mark.parametrize(
    ("objective", "x", "message"),
    [
        (mle_objective(LINE), X, "needs a Gaussian prior"),
        (map_objective(LINE, jaxobj.laplace_prior(rate=1.0)), X, "needs a Gaussian prior"),
        (map_objective(lambda *x: LINE(*x), RIDGE.prior), X, "log_likelihood"),
        (jaxobj.minibatch(RIDGE, 301), X, "per-observation"),
        (map_objective(log_likelihood(lambda p, _: LINE.model(p, X)), RIDGE.prior), X, "as data"),
        (map_objective(log_likelihood(centred), RIDGE.prior), X, "batch norm"),
        (RIDGE, np.where(X > 2.5, np.nan, X), "not finite"),
    ],
)
@pytest.mark.slow
def test_mistakes_are_named(objective, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        posterior.linearized(objective, START, x, Y, key=KEY, batch_size=100)
