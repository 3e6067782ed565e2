"""A step split into microbatches with unequal numbers of tokens is the unsplit step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import fit

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 5)), RNG.normal(size=(4, 2, 6, 3))
KEPT = RNG.random((4, 2, 6)) < np.array([0.9, 0.0, 0.2, 0.6])[:, None, None]
LABELS = np.where(KEPT, RNG.integers(5, size=KEPT.shape), -100)
PRIOR, NUM_DATA = jaxobj.gaussian_prior(scale=0.5), 40

HOT, LOG_PROBS = np.eye(5)[LABELS[KEPT]], special.log_softmax(X[KEPT] @ W, 1)
VALUE = -(HOT * LOG_PROBS).sum(1).mean() - stats.norm.logpdf(W, 0, 0.5).sum() / NUM_DATA
GRADIENT = X[KEPT].T @ (np.exp(LOG_PROBS) - HOT) / KEPT.sum() + 4 * W / NUM_DATA


def loglik(w, x, y):
    return jaxobj.Categorical(logits=x @ w).log_prob(y)


def piece(objective, w, x, y):
    return jaxobj.minibatch(objective, NUM_DATA)(w, x, y, sample_weight=y >= 0, count=KEPT.sum())


def test_pieces_under_scan_add_up():
    objective = jaxobj.map_objective(loglik, PRIOR)

    def total(w):
        return jax.lax.scan(lambda s, b: (s + piece(objective, w, *b), None), 0.0, (X, LABELS))[0]

    value, gradient = jax.jit(jax.value_and_grad(total))(W)
    np.testing.assert_allclose(value, VALUE, rtol=1e-5)
    np.testing.assert_allclose(gradient, GRADIENT, atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "inner"),
    [
        (jaxobj.map_objective(loglik, PRIOR), optax.sgd(1.0)),
        (jaxobj.mle_objective(loglik), fit.with_prior(optax.sgd(1.0), PRIOR, NUM_DATA)),
    ],
    ids=["prior in the objective", "prior in the optimiser"],
)
def test_multi_steps_counts_the_prior_once(objective, inner):
    optimizer = optax.MultiSteps(inner, 4, use_grad_mean=False)

    def step(carry, batch):
        w, state = carry
        updates, state = optimizer.update(jax.grad(piece, 1)(objective, w, *batch), state, w)
        return (w + updates, state), None

    start = jnp.asarray(W)
    (w, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), (X, LABELS))
    np.testing.assert_allclose(w, W - GRADIENT, atol=1e-6)
