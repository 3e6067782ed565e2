"""Seeded hard problems in float32, each verdict held against an independent float64 solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from sklearn import linear_model

import jaxobj
from jaxobj import fit

pytestmark = pytest.mark.filterwarnings("ignore::jaxobj.fit.ConvergenceWarning")

DRAWS = 48
GAUSSIAN = jaxobj.log_likelihood(lambda w, x: jaxobj.Normal(x @ w, 1.0))
LOGISTIC = jaxobj.log_likelihood(lambda w, x: jaxobj.Bernoulli(logits=x @ w))


def rounded(x):
    return np.float32(x).astype(float)


def design(rng, kind, hardness):
    """Columns that are nearly dependent, far from 0, or powers of such a one; and tame ones."""
    z = rng.normal(size=(120, 4))
    z[:, 0], x = 1, z.copy()
    x[:, 0] = 1
    if kind == 0:
        x[:, 3] = z[:, 2] + z[:, 3] * 10 ** (-5 * hardness)
    elif kind == 1:
        x[:, 1] += 10 ** (5 * hardness)
    else:
        x[:, 1] = np.round(3 * z[:, 1]) + np.round(10 ** (3.4 * hardness))
        x[:, 2], z[:, 2] = x[:, 1] ** 2, z[:, 1] ** 2
    return rounded(x * 2.0 ** rng.integers(-6, 6, 4)), z @ rng.uniform(0.3, 1, 4)


def least_squares(rng, index, hardness):
    x, signal = design(rng, index % 3, hardness)
    y, scale = rounded(signal + rng.normal(size=120)), np.linalg.norm(x, axis=0)
    return (x, y), np.linalg.lstsq(x / scale, y, rcond=1e-15)[0] / scale


def logistic(rng, index, hardness):
    x, signal = design(rng, index % 3, hardness)
    y, precision = signal - 1 + rng.logistic(size=120) > 0, rounded(10 ** rng.uniform(-9, 0))
    w = np.zeros(4)
    for _ in range(40):  # IRLS by QR
        p = special.expit(x @ w)
        root = np.sqrt(p * (1 - p))
        q, r = np.linalg.qr(np.r_[root[:, None] * x, precision**0.5 * np.eye(4)])
        w += np.linalg.solve(r, q.T @ np.r_[(y - p) / root, -(precision**0.5) * w])
    return (x, y, precision), w


def decay(rng, index, hardness):
    t = rounded(np.linspace(4, 7, 60) * 10 ** (3 * hardness - 1))
    truth = np.array([1, 50, 2 / t[0]])

    def curve(w):
        return w[0] + w[1] * np.exp(-w[2] * t)

    y = rounded(curve(truth) + 0.1 * rng.normal(size=60))
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "x_scale": truth, "jac": "cs"}
    return (t, y), optimize.least_squares(lambda w: curve(w) - y, truth, **tight).x


def lasso(rng, index, hardness):
    x, rate = rounded(rng.normal(size=(30, 80))), rounded(10 ** (1 - 5 * hardness))
    y = rounded(x[:, :3] @ [2, -1, 0.5] + 0.3 * rng.normal(size=30))
    path = linear_model.lars_path(x, 1e4 * y, method="lasso", alpha_min=1e4 * rate / 30)[2]
    return (x, y, rate), path[:, -1] / 1e4


DECAY = jaxobj.log_likelihood(lambda w, t: jaxobj.Normal(w[0] + w[1] * jnp.exp(-w[2] * t), 0.1))
FITS = {
    least_squares: lambda x, y: fit.minimize(
        lambda w, x, y: jaxobj.mse(x @ w, y), np.zeros(4), x, y
    ),
    logistic: lambda x, y, precision: fit.minimize(
        jaxobj.map_objective(LOGISTIC, jaxobj.gaussian_prior(precision=precision)),
        np.zeros(4),
        x,
        y,
    ),
    decay: lambda t, y: fit.minimize(jaxobj.mle_objective(DECAY), np.ones(3), t, y, max_steps=500),
    lasso: lambda x, y, rate: fit.minimize(
        jaxobj.map_objective(GAUSSIAN, jaxobj.laplace_prior(rate=rate)),
        *(np.zeros(80), x, y),
        max_steps=600,
    ),
}


@pytest.mark.parametrize(
    "mapped", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["vmap", "plain"]
)
@pytest.mark.parametrize("draw", FITS, ids=lambda draw: draw.__name__)
def test_no_false_success_and_the_easy_ones_converge(draw, mapped):
    rng, hardness = np.random.default_rng(0), np.linspace(0, 1, DRAWS if mapped else DRAWS // 4)
    problems, want = zip(*(draw(rng, *x) for x in enumerate(hardness)), strict=True)
    if mapped:
        found = jax.vmap(FITS[draw])(*map(np.array, zip(*problems, strict=True)))
    else:
        found = jax.tree.map(lambda *x: np.array(x), *(FITS[draw](*x) for x in problems))
    want, converged = np.array(want), np.asarray(found.converged)
    allowed = 3e-3 * np.abs(want) + 3e-4 * np.abs(want).max(1, keepdims=True)
    right = (np.abs(found.params - want) <= allowed).all(1)
    assert found.params.dtype == np.float32
    assert right[converged].all()
    assert draw is decay or not (found.status == fit.Status.SADDLE).any()
    assert converged[hardness < (0.25 if mapped or draw is decay else 0.95)].all()
