"""`with_prior` and the conversions between a prior and weight decay, against scikit-learn."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import ElasticNet, Lasso, Ridge

import jaxobj
from jaxobj import fit, gaussian_prior, laplace_prior

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
N = 50
X = RNG.normal(size=(N, 6)) + 0.5 * RNG.normal(size=(N, 1))
Y = X @ [2, 0, -1, 0, 0, 0.5] + 1 + RNG.normal(size=N)
OPTIMIZERS = {
    "sgd": optax.sgd(0.2),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "adam": optax.adam(optax.exponential_decay(0.05, 100, 0.7)),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20, 0.3)),
}


def loss(params):
    return jaxobj.nll(jaxobj.Normal(X @ params["w"] + params["b"], 1.0), Y)


def descend(optimizer, evaluate=lambda params, state: jax.value_and_grad(loss)(params)):
    def step(_, carry):
        params, state = carry
        value, grad = evaluate(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones(6), "b": jnp.zeros(())}
    return jax.lax.fori_loop(0, 1000, step, (params, optimizer.init(params)))[0]


def assert_is_solution(params, model, loc=0.0):
    model.fit(X, Y - X @ (loc + np.zeros(6)))
    np.testing.assert_allclose(params["w"] - loc, model.coef_, atol=1e-7)
    np.testing.assert_allclose(params["b"], model.intercept_, atol=1e-7)
    np.testing.assert_array_equal(params["w"] == loc, model.coef_ == 0)


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_a_gaussian_prior_ends_at_ridge(name):
    optimizer = fit.with_prior(OPTIMIZERS[name], gaussian_prior(precision=8.0, select="w"), N)
    assert_is_solution(descend(optimizer), Ridge(8.0))


def test_a_line_search_may_reuse_its_cached_value_and_gradient():
    optimizer = fit.with_prior(optax.lbfgs(), gaussian_prior(precision=8.0, select="w"), N)
    assert_is_solution(descend(optimizer, optax.value_and_grad_from_state(loss)), Ridge(8.0))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_laplace_prior_ends_at_the_lasso_with_its_exact_zeros(name):
    params = descend(fit.with_prior(OPTIMIZERS[name], laplace_prior(rate=15.0, select="w"), N))
    assert_is_solution(params, Lasso(15 / N, tol=1e-14))
    assert (params["w"] == 0).sum() >= 2


def test_an_elastic_net_prior_ends_at_the_elastic_net():
    prior = jaxobj.elastic_net_prior(rate=15.0, precision=5.0, select="w")
    params = descend(fit.with_prior(OPTIMIZERS["momentum"], prior, N))
    assert_is_solution(params, ElasticNet(20 / N, l1_ratio=0.75, tol=1e-14))


@pytest.mark.parametrize(
    "make",
    [
        lambda: laplace_prior(scale=1 / 15, loc=0.1, select="w"),
        lambda: jaxobj.prior_from(jaxobj.Laplace(0.1, 1 / 15), select="w"),
    ],
)
def test_a_laplace_prior_holds_weights_exactly_at_its_centre(make):
    params = descend(fit.with_prior(OPTIMIZERS["momentum"], make(), N))
    assert_is_solution(params, Lasso(15 / N, tol=1e-14), loc=0.1)


def test_a_plain_function_serves_as_the_prior():
    optimizer = fit.with_prior(OPTIMIZERS["sgd"], lambda p: -4 * p["w"] @ p["w"], N)
    assert_is_solution(descend(optimizer), Ridge(8.0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_updates_keep_the_dtype_of_the_parameters(dtype):
    optimizer = fit.with_prior(optax.adam(0.1), jaxobj.elastic_net_prior(rate=1, precision=1), N)
    w = jnp.ones(3, dtype)
    assert jax.eval_shape(optimizer.update, w, optimizer.init(w), w)[0].dtype == dtype


def test_an_invalid_rate_gives_nan_updates():
    optimizer = fit.with_prior(optax.sgd(0.1), laplace_prior(rate=jnp.array(-1.0)), N)
    w = jnp.array([0.0, 1.0])
    assert np.isnan(optimizer.update(w, optimizer.init(w), w)[0]).all()


def test_the_l2_coefficient_is_the_decay_that_ends_at_ridge():
    prior = gaussian_prior(scale=0.5, select="w")
    decay = optax.add_decayed_weights(fit.to_l2_coefficient(prior, N), prior.mask)
    assert_is_solution(descend(optax.chain(decay, OPTIMIZERS["sgd"])), Ridge(4.0))


def test_the_conversions_are_inverses_under_jit_and_keep_the_selection():
    there_and_back = jax.jit(lambda x: fit.to_l2_coefficient(fit.from_l2_coefficient(x, N), N))
    assert there_and_back(0.03) == pytest.approx(0.03)
    assert there_and_back(np.float32(0.03)).dtype == jnp.float32
    assert there_and_back(0.0) == 0
    assert np.isnan(there_and_back(-1.0))
    prior = fit.from_l2_coefficient(0.08, N, select="w")
    assert jax.grad(prior)({"w": 1.0, "b": 1.0}) == {"w": -4, "b": 0}


def test_a_coefficient_does_not_widen_float32_weights():
    rate = fit.to_l2_coefficient(gaussian_prior(scale=0.5), N)
    assert (rate * jnp.ones(3, jnp.float32)).dtype == jnp.float32


def test_a_tree_of_equal_scales_has_a_coefficient():
    prior = gaussian_prior(scale={"a": 0.5, "b": np.full(3, 0.5)}, loc=np.zeros(3))
    assert fit.to_l2_coefficient(prior, N) == pytest.approx(4 / N)


def decayed(optimizer=OPTIMIZERS["sgd"]):
    return fit.with_prior(optimizer, gaussian_prior(scale=1.0), N)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: fit.to_l2_coefficient(laplace_prior(rate=1), N), TypeError, "with_prior"),
        (lambda: fit.to_l2_coefficient(gaussian_prior(scale=1, loc=1), N), ValueError, "zero mean"),
        (lambda: fit.to_l2_coefficient(gaussian_prior(scale=[1, 2]), N), ValueError, "single"),
        (lambda: fit.from_l2_coefficient(-0.1, N), ValueError, "non-negative"),
        (lambda: fit.from_l2_coefficient(0.1, 0), ValueError, "num_data must be positive"),
        (lambda: decayed(optax.adam), TypeError, "optax optimiser"),
        (lambda: decayed(optax.chain(decayed())).init(Y), ValueError, "twice"),
        (lambda: decayed().update(Y, decayed().init(Y)), ValueError, "needs the parameters"),
    ],
)
def test_mistaken_weight_decay_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


WARM_UP = optax.linear_schedule(0.0, 1e-3, 1000)
PARAMS = {"w": jnp.ones((6, 2)), "b": jnp.zeros(2)}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 4, use_grad_mean=False), "Accumulate outside"),
        (optax.MultiSteps(optax.adam(0.1), 2, use_grad_mean=False), "Accumulate outside"),
        (optax.chain(optax.apply_every(4), optax.sgd(0.1)), "Accumulate outside"),
        (optax.adamw(1e-3), "decay of its own"),
        (optax.lion(1e-4), "decay of its own"),
        (optax.adamw(WARM_UP, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)), "decay of"),
        (optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(1e-3), 8), "decay of its own"),
        (optax.contrib.schedule_free_adamw(1e-2, weight_decay=0.1), "decay of its own"),
        (optax.scale_by_adam(), "Wrap the whole chain"),
    ],
)
def test_an_inner_optimiser_that_would_miss_the_map_is_refused(optimizer, message):
    init = fit.with_prior(optimizer, laplace_prior(rate=1.0), N).init
    for variant in (init, jax.jit(init)):
        with pytest.raises(ValueError, match=message):
            variant(PARAMS)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(WARM_UP, weight_decay=0.0),
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.noisy_sgd(0.1, key=0),
        optax.MultiSteps(optax.sgd(0.1), 4),
        optax.chain(optax.adam(0.1), optax.keep_params_nonnegative()),
        optax.contrib.schedule_free_sgd(0.1),
        optax.scale_by_adam(),
    ],
)
def test_an_inner_optimiser_without_those_faults_is_accepted(optimizer):
    with jax.enable_x64(False):
        state = decayed(optimizer).init(PARAMS)
        assert jax.tree.structure(state.inner) == jax.tree.structure(optimizer.init(PARAMS))


def test_a_traced_learning_rate_is_accepted():
    def step(rate):
        optimizer = decayed(optax.sgd(rate))
        return optimizer.update(0.0 * Y, optimizer.init(Y), jnp.asarray(Y))[0]

    np.testing.assert_allclose(jax.jit(step)(0.5), -0.5 * Y / N)


def test_averaged_iterates_are_refused_with_an_l1_prior():
    optimizer = fit.with_prior(optax.contrib.schedule_free_sgd(0.1), laplace_prior(rate=1.0), N)
    with pytest.raises(ValueError, match="schedule-free"):
        optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)


def test_a_line_search_passes_on_its_extra_arguments():
    optimizer = fit.with_prior(optax.lbfgs(), laplace_prior(rate=15.0, select="w"), N)

    def loss(params, x, y):
        return jaxobj.mse(x @ params["w"] + params["b"], y) / 2

    def update(grads, state, params, **extra):
        return optimizer.update(grads, state, params, **extra | {"value_fn": loss}, x=X, y=Y)

    params = descend(optax.GradientTransformationExtraArgs(optimizer.init, update))
    assert_is_solution(params, Lasso(15 / N, tol=1e-14))


def test_a_state_stored_by_version_0_1_resumes():
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(cjaxobj.fit.weight_decay\nPriorState\np1\nc__builtin__\n"
        b"tuple\np2\n((g0\n(coptax.transforms._accumulation\nTraceState\np3\ng2\n((dp4\nVw\np5\n"
        b"F1.5\nstp6\ntp7\nRp8\ng0\n(coptax._src.base\nEmptyState\np9\ng2\n(ttp10\nRp11\ntp12\n"
        b"tp13\ntp14\nRp15\n."
    )
    checkpoint = {".inner[0].trace['w']": 1.5}
    optimizer = fit.with_prior(optax.sgd(0.1, momentum=0.5), gaussian_prior(precision=2.0), 4)
    params = {"w": jnp.array(1.0)}
    restored = jax.tree.map_with_path(
        lambda path, _: checkpoint[jax.tree_util.keystr(path)], optimizer.init(params)
    )
    for state in (pickle.loads(stored), restored):
        assert jax.tree.structure(state) == jax.tree.structure(optimizer.init(params))
        step = optimizer.update(params, state, params)[0]["w"]
        assert step == pytest.approx(-0.1 * (0.5 * 1.5 + 1 + 2 / 4))
