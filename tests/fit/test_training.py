"""`fit.train`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Lasso, LogisticRegression

import jaxobj
from jaxobj import fit

pytestmark = [
    pytest.mark.usefixtures("x64"),
    # scikit-learn 1.10 renames C, but earlier versions know no other name.
    pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning"),
]
RNG = np.random.default_rng(0)
N = 103
X = RNG.normal(size=(N, 3))
TARGETS = X @ [1.5, 0, -1] + RNG.logistic(size=N)
LABELS = TARGETS > 3
PRIOR = jaxobj.gaussian_prior(scale=0.5, select="w")
START = {"w": np.zeros(3), "b": 0.0}
SGD = optax.sgd(0.5)


def logistic(params, x, y):
    return jaxobj.Bernoulli(logits=x @ params["w"] + params["b"]).log_prob(y)


def gaussian(mean, y):
    return jaxobj.Normal(mean, 1.0).log_prob(y)


def assert_is_solution(params, model, tolerance):
    want = np.append(model.coef_, model.intercept_)
    np.testing.assert_allclose(np.append(params["w"], params["b"]), want, atol=tolerance)


@pytest.mark.parametrize("balanced", [False, True])
def test_minibatches_that_do_not_divide_the_rows_end_at_the_full_data_map(balanced):
    weights = np.where(LABELS, 1 / LABELS.mean(), 1 / (1 - LABELS.mean())) if balanced else None
    result = fit.train(
        jaxobj.map_objective(logistic, PRIOR),
        START,
        X,
        LABELS,
        optimizer=optax.sgd(optax.exponential_decay(0.3, 20_000, 1e-3)),
        steps=20_000,
        batch_size=16,
        sample_weight=weights,
    )
    model = LogisticRegression(C=0.25, tol=1e-12).fit(X, LABELS, weights)
    assert_is_solution(result.params, model, 1e-3)


def test_with_prior_on_an_mle_objective_ends_at_the_map_from_pandas():
    frame = pd.DataFrame(X).assign(label=LABELS)
    optimizer = fit.with_prior(optax.lbfgs(), PRIOR, N)
    objective, data = jaxobj.mle_objective(logistic), (frame[[0, 1, 2]], frame["label"])
    result = fit.train(objective, START, *data, optimizer=optimizer, steps=40)
    assert_is_solution(result.params, LogisticRegression(C=0.25, tol=1e-12).fit(X, LABELS), 1e-6)
    assert result.values.shape == (40,)
    assert result.values[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    "objective",
    [
        lambda: jaxobj.map_objective(
            lambda w, x, y: gaussian(x @ w, y), jaxobj.laplace_prior(rate=0.4 * N)
        ),
        lambda: jaxobj.regularized_objective(
            lambda w, x, y: jaxobj.mse(x @ w, y) / 2, jaxobj.l1_penalty(), 0.4
        ),
    ],
)
def test_l1_terms_end_in_exact_zeros(objective):
    w = fit.train(objective(), np.ones(3), X, TARGETS, optimizer=SGD, steps=100).params
    want = Lasso(0.4, fit_intercept=False, tol=1e-14).fit(X, TARGETS).coef_
    assert want[1] == 0
    np.testing.assert_allclose(w, want, rtol=1e-9, atol=0)


def test_every_epoch_visits_every_row_once_in_a_new_order():
    def visited(seed):
        # Each row is one octal digit of the value, which so records the batch.
        options = {"optimizer": SGD, "steps": 14, "shuffle_key": jax.random.key(seed)}
        return fit.train(digits, 0.0, 8.0 ** np.arange(7), batch_size=3, **options).values

    def digits(w, x):
        return x.sum() + 0 * w

    values = np.asarray(visited(0), int)
    counts = np.cumsum(values[:, None] // 8 ** np.arange(7) % 8, axis=0)
    np.testing.assert_array_equal(counts.sum(1), 3 * np.arange(1, 15))
    assert np.ptp(counts, axis=1).max() == 1
    assert list(values[:7]) != list(values[7:])
    assert list(visited(0)) == list(values) != list(visited(1))


@pytest.mark.parametrize("masked", [False, True])
def test_an_observation_is_a_row_unless_weights_count_entries(masked):
    kept = X > -1 if masked else np.ones_like(X, bool)
    objective = jaxobj.map_objective(gaussian, jaxobj.gaussian_prior(precision=10.0))
    options = {"optimizer": optax.sgd(0.3), "steps": 100, "sample_weight": kept if masked else None}
    result = fit.train(objective, 0.0, np.where(kept, X, np.nan), **options)
    first = -stats.norm.logpdf(X[kept]).sum() - stats.norm.logpdf(0, 0, 10**-0.5)
    assert result.values[0] == pytest.approx(first / (kept.sum() if masked else N))
    assert result.params == pytest.approx(X[kept].sum() / (kept.sum() + 10))


def test_other_leaves_ride_along_and_float32_stays_float32():
    params = {"w": np.float32(0), "b": 1.0, "count": 3, "link": jnp.square}
    result = fit.train(lambda p: p["link"](p["w"] - 3), params, optimizer=SGD, steps=2)
    assert result.params == params | {"w": 3}
    assert result.params["w"].dtype == result.params["b"].dtype == jnp.float32


def test_zero_steps_return_the_start():
    result = fit.train(jaxobj.mle_objective(gaussian), 2.0, X, optimizer=SGD, steps=0, batch_size=4)
    assert result.params == 2
    assert result.values.shape == (0,)


def test_training_can_be_mapped_over_priors():
    def mean(precision):
        objective = jaxobj.map_objective(gaussian, jaxobj.gaussian_prior(precision=precision))
        return fit.train(objective, 0.0, TARGETS, optimizer=SGD, steps=60).params

    precisions = np.array([1.0, 50.0])
    np.testing.assert_allclose(jax.vmap(mean)(precisions), TARGETS.sum() / (N + precisions))


def test_progress_shows_a_bar_that_reaches_the_last_step(capsys):
    fit.train(jnp.square, 1.0, optimizer=SGD, steps=450, progress=True)
    assert "450/450" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: jaxobj.minibatch(x, N)])
def test_a_prior_in_both_the_objective_and_the_optimiser_is_refused(wrap):
    objective = wrap(jaxobj.map_objective(logistic, PRIOR))
    optimizer = optax.chain(optax.clip(1.0), fit.with_prior(SGD, PRIOR, N))
    with pytest.raises(ValueError, match="applied twice"):
        fit.train(objective, START, X, LABELS, optimizer=optimizer, steps=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 1e3}, TypeError, "Python int"),
        ({"shuffle_key": 3}, TypeError, r"jax.random.key\(3\)"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"optimizer": optax.adam}, TypeError, "optax optimiser"),
        ({"batch_size": 4, "sample_weight": np.ones(5)}, ValueError, "one number of rows"),
        ({"sample_weight": np.ones(5)}, ValueError, "one weight for each"),
    ],
)
def test_a_mistaken_option_is_refused_with_its_cause(options, error, message):
    options = {"optimizer": SGD, "steps": 1} | options
    with pytest.raises(error, match=message):
        fit.train(jaxobj.mle_objective(logistic), START, X, LABELS, **options)


def test_a_parameter_started_as_an_integer_is_refused_and_not_left_unfitted():
    objective = jaxobj.map_objective(logistic, PRIOR)
    with pytest.raises(TypeError, match=r"params\['b'\] is an integer"):
        fit.train(objective, START | {"b": 0}, X, LABELS, optimizer=SGD, steps=1)


@pytest.mark.parametrize(
    ("labels", "batch_size", "row"),
    [
        (2 * LABELS - 1, None, np.argmin(LABELS)),
        (np.where(np.arange(N) == 40, 2, LABELS), 16, 40),
        (np.where(np.arange(N) == 7, np.nan, LABELS), 16, 7),
    ],
)
def test_a_label_outside_the_support_raises_or_under_jit_gives_nan(labels, batch_size, row):
    def run(labels, objective=jaxobj.mle_objective(logistic)):  # noqa: B008
        options = {"optimizer": SGD, "steps": 7, "batch_size": batch_size}
        return fit.train(objective, START, X, labels, **options).params["w"]

    with pytest.raises(ValueError, match=f"Row {row} has log-probability .* support"):
        run(labels)
    with pytest.raises(ValueError, match="at the starting parameters"):
        run(labels, lambda *x: -logistic(*x).mean())
    assert np.isnan(jax.jit(run)(labels)).all()


def test_narrow_parameters_are_trained_in_float32():
    def run(dtype):
        options = {"optimizer": optax.adam(1e-3), "steps": 100}
        return fit.train(lambda w: jnp.square(w - 3).sum(), jnp.ones(2, dtype), **options).params

    np.testing.assert_array_equal(run(jnp.bfloat16), run(jnp.float32), strict=True)
    np.testing.assert_allclose(run(jnp.bfloat16), 1.1, rtol=1e-2)


def test_a_modules_python_float_is_a_setting_and_its_weak_array_is_not():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        mean: jax.Array
        dropout: eqx.nn.Dropout

    prior = jaxobj.gaussian_prior(precision=10.0) + (lambda model: 0.0)
    objective = jaxobj.map_objective(lambda model, y: gaussian(model.mean, y), prior)
    start = Model(jnp.array(0.0), eqx.nn.Dropout(0.1))
    trained = fit.train(objective, start, TARGETS, optimizer=SGD, steps=60).params
    for model in (trained, fit.minimize(objective, start, TARGETS).params):
        assert model.dropout.p == 0.1 and type(model.dropout.p) is float
        assert model.mean == pytest.approx(TARGETS.sum() / (N + 10))


def noisy(params, x, y, key):
    noise = jax.random.normal(key)
    return logistic(params, x + noise, y), {"noise": noise}


@pytest.mark.parametrize("name", ["adam", "sgd"])
@pytest.mark.slow
def test_a_resumed_run_with_batches_and_keys_ends_as_one_long_run(name):
    def run(params, steps, **options):
        objective = jaxobj.map_objective(noisy, PRIOR, has_aux=True)
        options |= {"optimizer": getattr(optax, name)(0.1), "key": jax.random.key(1)}
        return fit.train(objective, params, X, LABELS, steps=steps, batch_size=16, **options)

    whole, half = run(START, 22), run(START, 11)
    told = {} if name == "adam" else {"first_step": 11}
    rest = run(half.params, 11, opt_state=half.opt_state, **told)
    np.testing.assert_allclose(rest.params["w"], whole.params["w"], rtol=1e-12)
    np.testing.assert_array_equal(rest.aux["noise"], whole.aux["noise"][11:])
    assert len(np.unique(whole.aux["noise"])) == 22
    if told:
        with pytest.raises(ValueError, match="first_step="):
            run(half.params, 11, opt_state=half.opt_state)
    with pytest.raises(ValueError, match="not this optimiser's state"):
        run(half.params, 11, opt_state=optax.adagrad(1.0).init(START), first_step=0)


def test_the_terms_of_each_step_add_up_and_keep_their_own_digits():
    objective = jaxobj.map_objective(logistic, PRIOR)
    start = {"w": np.array([1e-9, 0, 0]), "b": 0.0}
    want = N * np.log(2), 2e-18, -3 * stats.norm.logpdf(0, 0, 0.5)
    np.testing.assert_allclose(objective.terms(start, X, LABELS), want)
    step = jaxobj.regularized_objective(jaxobj.minibatch(objective, N), jaxobj.l2_penalty(), 2.0)
    np.testing.assert_allclose(step.terms(start, X, LABELS), np.add(want, [0, N * 1e-18, 0]) / N)
    result = fit.train(objective, start, X, LABELS, optimizer=SGD, steps=3)
    np.testing.assert_allclose([x[0] for x in result.terms], np.divide(want, N))
    np.testing.assert_allclose(sum(result.terms), result.values)
    assert repr(result).startswith("Training(params=<dict of 4 numbers>, data term: 0.693147 -> ")


@pytest.mark.parametrize("shape", [(N, 1), (1, 3)])
def test_weights_repeat_along_axes_of_size_one(shape):
    weights = RNG.uniform(size=shape)
    objective = jaxobj.map_objective(gaussian, jaxobj.gaussian_prior(precision=10.0))
    options = {"optimizer": SGD, "steps": 9, "batch_size": 20}
    short, full = (
        fit.train(objective, 0.0, X, sample_weight=w, **options).values
        for w in (weights, np.broadcast_to(weights, X.shape))
    )
    np.testing.assert_allclose(short, full, rtol=1e-12)


def test_batches_of_a_penalised_sum_stand_for_all_the_rows():
    objective = jaxobj.regularized_objective(jaxobj.mle_objective(gaussian), jaxobj.l2_penalty(), N)
    options = {"optimizer": optax.sgd(0.2 / N), "steps": 60, "batch_size": 10}
    assert fit.train(objective, 0.0, np.full(N, 4.0), **options).params == pytest.approx(2)


def resumed(optimizer, **told):
    def run(w, steps, **options):
        options |= {"optimizer": optimizer, "steps": steps, "batch_size": 4}
        return fit.train(lambda w, x: jnp.square(w - x).mean(), w, np.arange(20.0), **options)

    half = run(0.0, 12)
    return run(half.params, 6, opt_state=half.opt_state, **told).params, run(0.0, 18).params


def every_other_step(inner):
    def update(grads, state, params=None):
        new = inner.update(grads, state[1], params)
        return new[0], (~state[0], optax.tree.where(state[0], new[1], state[1]))

    return optax.GradientTransformation(lambda x: (jnp.array(True), inner.init(x)), update)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.apply_every(10), optax.sgd(0.01)),
        optax.apply_if_finite(optax.adam(0.1), 3),
        every_other_step(optax.adam(0.1)),
    ],
    ids=["plateau", "apply_every", "apply_if_finite", "a wrapper of the user's"],
)
@pytest.mark.slow
def test_a_count_that_is_not_the_step_is_not_taken_for_it(optimizer):
    with pytest.raises(ValueError, match="first_step="):
        resumed(optimizer)
    np.testing.assert_allclose(*resumed(optimizer, first_step=12), rtol=1e-12)


@pytest.mark.slow
def test_the_step_is_found_behind_a_count_that_is_not_it():
    optimizer = optax.chain(optax.apply_every(5), fit.with_prior(optax.adam(0.1), jnp.cos, 20))
    np.testing.assert_allclose(*resumed(optimizer), rtol=1e-12)


@pytest.mark.parametrize("name", ["sam", "opaque sam", "sophia"])
@pytest.mark.parametrize("prior", [False, True])
def test_optimisers_with_extra_arguments_take_the_steps_of_a_loop_by_hand(name, prior):
    def loss(w):
        return jnp.cosh(w - jnp.arange(2.0)).sum()

    def whole(w):
        return loss(w) + prior * (w @ w) / 2

    optimizer, extra = optax.contrib.sophia(0.1, weight_decay=0.0), {"obj_fn": whole}
    if "sam" in name:
        optimizer = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=name != "sam")
        extra = {"grad_fn": lambda w, _: jax.grad(whole)(w)}

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(whole)(carry[0]), carry[1], carry[0], **extra)
        return carry[0] + updates, state

    start = jnp.full(2, 2.0, float)
    want = jax.lax.fori_loop(0, 4, step, (start, optimizer.init(start)))[0]
    ours = fit.with_prior(optimizer, lambda w: -(w @ w) / 2, 1) if prior else optimizer
    np.testing.assert_allclose(fit.train(loss, start, optimizer=ours, steps=4).params, want)


def test_lookahead_is_refused():
    with pytest.raises(ValueError, match="a loop of your own"):
        fit.train(jnp.square, 1.0, optimizer=optax.lookahead(SGD, 5, 0.5), steps=1)
