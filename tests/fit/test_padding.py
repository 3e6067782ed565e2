"""Rows of zero weight may hold anything, and replacing them never changes an answer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj
from jaxobj import Categorical, Poisson, fit, mle_objective


def by_hand(objective, params, data, weights, optimizer, steps):
    """The loop that a user would write, on the objective per observation."""

    def step(_, carry):
        grads = jax.grad(lambda p: objective(p, *data, sample_weight=weights) / weights.sum())
        updates, state = optimizer.update(grads(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]


@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e30, 99999, -1, 0])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_training_leaves_out_a_row_of_zero_weight(fill, batch_size):
    objective = mle_objective(lambda w, x, y: y * w * jnp.log(x) - jnp.exp(w * jnp.log(x) + x - 3))

    def run(fill):
        options = {"optimizer": optax.sgd(0.1), "steps": 9, "batch_size": batch_size}
        data = np.array([2.0, fill, 3.0]), [2, 7, 4]
        return fit.train(objective, 0.0, *data, sample_weight=[1, 0, 1], **options).params

    assert run(fill) == run(2.5) > 0.5


@pytest.mark.slow
def test_a_prompt_of_zero_weight_is_still_read():
    y = np.arange(8) % 2
    tokens, labels = np.c_[100 + y, np.full(8, 7)], np.c_[np.full(8, -100), y]
    weights, adam = np.tile([0.0, 1.0], (8, 1)), optax.adam(0.1)
    objective = mle_objective(
        lambda table, x, y: Categorical(logits=jnp.cumsum(table[x], 1)).log_prob(y)
    )
    start, data = jnp.zeros((102, 2)), (tokens, labels)
    got = fit.train(objective, start, *data, sample_weight=weights, optimizer=adam, steps=200)
    np.testing.assert_allclose(
        got.params, by_hand(objective, start, data, weights, adam, 200), 1e-3
    )
    assert got.values[-1] < 0.003


@pytest.mark.slow
def test_a_lagged_integer_count_of_zero_weight_is_still_read_beside_real_padding():
    counts, weights = np.array([2, 3, 200, 9, 1, 4, 2, 0]), np.array([1, 1, 0, 1, 1, 1, 1, 1])
    x = np.where(weights, np.arange(8.0), np.nan)
    design = np.c_[np.ones(8), np.log1p(np.roll(counts, 1)), x][weights == 1]

    def loglik(w, x, y):
        return Poisson(log_rate=w[0] + w[1] * jnp.log1p(jnp.roll(y, 1)) + w[2] * x).log_prob(y)

    found = fit.minimize(mle_objective(loglik), np.zeros(3), x, counts, sample_weight=weights)
    gradient = design.T @ (np.exp(design @ found.params) - counts[weights == 1])
    np.testing.assert_allclose(gradient, 0, atol=1e-4)


def test_the_derivative_in_a_zero_weight_is_that_of_its_own_row():
    def fitted(weights):
        objective = mle_objective(lambda m, y: jaxobj.Normal(m, 1.0).log_prob(y))
        options = {"optimizer": optax.sgd(1.0), "steps": 1, "sample_weight": weights}
        return fit.train(objective, 0.0, [1.0, 3.0, 100.0], **options).params

    np.testing.assert_allclose(jax.grad(fitted)(jnp.array([1.0, 1, 0])), [-0.5, 0.5, 49], 1e-5)


FEATURES = [
    lambda x, k: x,
    lambda x, k: jnp.roll(x, 1) / 50,
    lambda x, k: jnp.roll(x, -2) > 30,
    lambda x, k: jnp.nan_to_num(jnp.roll(x, 1)).clip(-3, 3),
    lambda x, k: jnp.log1p(jnp.abs(k)),
    lambda x, k: jnp.roll(k, 1) > 20,
    lambda x, k: jnp.cumsum(k) % 3,
    lambda x, k: jnp.arange(5.0)[k.clip(0, 4)],
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_drawn_models_agree_with_a_loop_by_hand_or_are_refused(seed):
    """Models with thresholds, lags, masks and integer columns, from a start that reads nothing."""
    rng, rows, sgd, agreed = np.random.default_rng(seed), 24, optax.sgd(0.05), 0

    def loglik(p, x, k, used, y):
        columns = [jnp.where(used[i], f(x, k), 0.0) for i, f in enumerate(FEATURES)]
        features = jnp.stack(columns, -1)
        return jaxobj.Normal(
            features @ p["w"] + jnp.tanh(features @ p["u"]) * p["v"], 1.0
        ).log_prob(y)

    objective = mle_objective(loglik)
    start = {"w": jnp.zeros(8), "u": jnp.zeros(8), "v": jnp.float32(seed % 2)}
    loop = jax.jit(lambda data, weights: by_hand(objective, start, data, weights, sgd, 6))
    for _ in range(12):
        weights, used = np.float32(rng.random(rows) < 0.8), rng.random(8) < 0.3
        x, k, y = rng.normal(size=rows), rng.integers(4, size=rows), rng.normal(size=rows)
        x[weights == 0] = rng.choice([0.0, 60.0, np.nan])
        k[weights == 0], y[weights == 0] = rng.choice([1, -100, 99999]), rng.choice([0.0, np.nan])
        want = loop((x, k, used, y), weights)
        if np.isnan(want["w"]).any():
            if used[1]:  # A row that counts reads the NaN.
                with pytest.raises(ValueError, match="not finite"):
                    fit.train(
                        objective,
                        start,
                        x,
                        k,
                        used,
                        y,
                        sample_weight=weights,
                        optimizer=sgd,
                        steps=6,
                    )
                continue
            want = loop((np.nan_to_num(x), k, used, y), weights)
        try:
            got = fit.train(
                objective, start, x, k, used, y, sample_weight=weights, optimizer=sgd, steps=6
            )
        except ValueError:
            got = None
        if got is None or np.isnan(got.params["w"]).any():
            assert np.isnan(x).any() and used[1:4].any()  # Only a NaN that is read may be refused.
            continue
        agreed += 1
        chex.assert_trees_all_close(got.params, want, rtol=1e-4, atol=1e-6)
    assert agreed >= 6


def test_padding_that_the_model_comes_to_read_only_later_is_refused():
    objective = mle_objective(lambda w, x: -((w - 3) ** 2) - jax.nn.relu(w - 2) * jnp.roll(x, 1))
    options = {"optimizer": optax.sgd(0.1), "steps": 20, "sample_weight": [1, 0, 1]}
    with pytest.raises(ValueError, match="replaced as padding"):
        fit.train(objective, 0.0, [0.1, 99.0, 0.2], **options)
