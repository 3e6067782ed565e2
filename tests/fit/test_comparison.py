"""`fit.compare_weight_decay`."""

import numpy as np
import optax
import pytest
from sklearn.linear_model import Ridge

import jaxobj
from jaxobj import fit

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1, -2, 3] + 2 + RNG.normal(size=40)
RIDGE = Ridge(4.0).fit(X, Y)
MAP = np.append(RIDGE.coef_, RIDGE.intercept_)
RATE = optax.exponential_decay(0.1, 100, 0.7)


def loglik(params, x, y):
    return jaxobj.Normal(x @ params["w"] + params["b"], 1.0).log_prob(y)


def compare(recipe, make_prior=jaxobj.gaussian_prior):
    prior, start = make_prior(scale=0.5, select="w"), {"w": np.zeros(3), "b": 0.0}
    return fit.compare_weight_decay(loglik, prior, start, X, Y, recipe=recipe, steps=800)


def flat(params):
    return np.append(params["w"], params["b"])


@pytest.mark.slow
def test_decay_before_adam_reaches_the_map():
    result = compare(lambda *x: optax.chain(optax.add_decayed_weights(*x), optax.adam(RATE)))
    assert result.rate == pytest.approx(4 / 40)
    np.testing.assert_allclose(flat(result.map.params), MAP, rtol=1e-9)
    np.testing.assert_allclose(flat(result.params), MAP, rtol=1e-6)
    assert result.distances.shape == (800,)
    assert result.distances[-1] < 1e-6


def test_adamw_at_the_same_rate_ends_somewhere_else():
    result = compare(lambda rate, mask: optax.adamw(RATE, weight_decay=rate, mask=mask))
    distance = np.linalg.norm(flat(result.params) - MAP) / np.linalg.norm(MAP)
    assert result.distances[-1] == pytest.approx(distance)
    assert distance > 0.01


def test_a_prior_that_is_not_weight_decay_is_refused():
    with pytest.raises(TypeError, match="with_prior"):
        compare(lambda rate, mask: optax.sgd(0.1), jaxobj.laplace_prior)


def test_a_recipe_must_return_an_optimiser():
    with pytest.raises(TypeError, match="optax optimiser"):
        compare(lambda rate, mask: optax.sgd)
