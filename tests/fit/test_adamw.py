"""`fit.implied_prior`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj
from jaxobj import fit
from tests.integration.flax_support import import_nnx

PARAMS = {"w": jnp.array([1.0, -2.0]), "b": jnp.array(3.0)}
GRADS = {"w": jnp.array([0.5, -2.0]), "b": jnp.array(0.25)}
MASK, OPTIONS = {"w": True, "b": False}, {"weight_decay": 0.1, "num_data": 100}
ADAMW = optax.adamw(0.01, weight_decay=0.1)


def stepped(optimizer, steps=4, params=PARAMS):
    state = optimizer.init(params)
    for _ in range(steps):
        state = optimizer.update(GRADS, state, params)[1]
    return state


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAMW,
        optax.chain(optax.clip(10.0), ADAMW),
        optax.masked(ADAMW, MASK),
        optax.partition({"a": ADAMW, "b": optax.sgd(1.0)}, {"w": "a", "b": "b"}),
        optax.MultiSteps(ADAMW, 2),
        optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=0.1),
    ],
    ids=["plain", "chain", "masked", "partition", "MultiSteps", "inject_hyperparams"],
)
def test_a_constant_gradient_gives_its_size_times_the_decay_inside_any_wrapper(optimizer):
    prior = fit.implied_prior(stepped(optimizer), select="w", **OPTIONS)
    pull = jax.grad(prior)(PARAMS)
    np.testing.assert_allclose(pull["w"], [-5, 40], rtol=1e-4)
    assert pull["b"] == 0


def test_leaves_that_adam_does_not_update_have_a_flat_prior():
    prior = jax.jit(lambda state: fit.implied_prior(state, **OPTIONS))
    assert jax.grad(prior(stepped(optax.masked(ADAMW, MASK))))(PARAMS)["b"] == 0
    assert np.isnan(prior(stepped(ADAMW, 0))(PARAMS))


def test_adamws_step_is_adams_on_the_gradient_plus_the_priors():
    settings = {"b2": 0.9, "eps": 0.1}
    adamw = optax.adamw(1.0, b1=0.0, weight_decay=0.1, **settings)
    updates, state = adamw.update(optax.tree.scale(3, GRADS), stepped(adamw, 2), PARAMS)
    prior = fit.implied_prior(state, **OPTIONS, **settings)
    gradient = 3 * GRADS["w"] - jax.grad(prior)(PARAMS)["w"] / 100
    np.testing.assert_allclose(updates["w"], -gradient / (prior.precision["w"] / 10), rtol=1e-5)


def test_an_nnx_optimiser_serves():
    nnx = import_nnx()
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    optimizer, params = nnx.Optimizer(model, ADAMW, wrt=nnx.Param), nnx.state(model, nnx.Param)
    optimizer.update(model, jax.tree.map(lambda x: jnp.full_like(x, 0.5), params))
    for state in (optimizer, optimizer.opt_state):
        pull = jax.grad(fit.implied_prior(state, select="kernel", **OPTIONS))(params)
        np.testing.assert_allclose(pull["kernel"][...], -5 * params["kernel"][...], rtol=1e-4)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (lambda: stepped(optax.lion(0.1)), {}, "no Adam state"),
        (lambda: stepped(optax.amsgrad(0.1)), {}, "no Adam state"),
        (lambda: ADAMW, {}, "no Adam state"),
        (lambda: stepped(optax.chain(ADAMW, ADAMW)), {}, "2 Adam states"),
        (lambda: stepped(ADAMW, 0), {}, "seen no gradient"),
        (lambda: stepped(optax.inject_hyperparams(optax.adamw)(0.1, b2=0.95)), {}, "b2=0.95"),
        (lambda: stepped(ADAMW), {"weight_decay": -1.0}, "non-negative"),
        (lambda: stepped(ADAMW), {"weight_decay": lambda step: 1.0}, "schedule"),
        (lambda: stepped(ADAMW), {"b2": 1.0}, "below 1"),
    ],
)
def test_anything_else_is_refused(state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit.implied_prior(state(), **OPTIONS | options)


@pytest.mark.slow
def test_adamw_ends_at_the_map_of_its_implied_prior_and_not_at_that_of_one_scale():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 6)) * np.geomspace(0.1, 10, 6)
    y = x @ (1 / np.geomspace(0.1, 10, 6)) + rng.logistic(size=512) > 0
    loglik = jaxobj.log_likelihood(lambda w, x: jaxobj.Bernoulli(logits=x @ w))
    adamw = optax.adamw(optax.cosine_decay_schedule(0.02, 20_000), weight_decay=0.2)
    run = fit.train(
        jaxobj.mle_objective(loglik),
        np.zeros(6),
        x,
        y,
        optimizer=adamw,
        steps=20_000,
        batch_size=32,
    )

    def distance(prior):
        best = fit.minimize(jaxobj.map_objective(loglik, prior), np.zeros(6), x, y).params
        return np.linalg.norm(run.params - best) / np.linalg.norm(best)

    assert distance(fit.implied_prior(run.opt_state, weight_decay=0.2, num_data=512)) < 0.02
    assert distance(fit.from_l2_coefficient(0.2, 512)) > 0.5
