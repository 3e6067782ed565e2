"""The search behind draws of classes, against NumPy's cumulative sums in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxobj._kernels.search import search_classes
from jaxobj._kernels.simplex import Logits, Probs

RNG = np.random.default_rng(0)
search = jax.jit(search_classes)


@pytest.mark.parametrize(
    ("form", "classes", "rows"),
    [(Logits, 7, 200), (Logits, 5003, 200), (Probs, 35, 200), (Probs, 5003, 1)],
)
def test_the_class_found_is_possible_and_its_interval_holds_the_level(form, classes, rows):
    z = np.float32(3 * RNG.normal(size=(rows, classes)))
    z[RNG.random(z.shape) < 0.3] = z[:, : classes // 4] = z[:, -classes // 4 :] = -np.inf
    z[:, classes // 2] = 0
    level = np.float32([2.0**-23] * 20 + [1] * 20 + [*RNG.random(160)])
    found = np.asarray(search(form(jnp.asarray(z if form is Logits else np.exp(z))), level))
    probs = np.exp(np.float64(z)) / np.exp(np.float64(z)).sum(-1, keepdims=True)
    own, upper = (x[np.arange(200) % rows, found] for x in (probs, probs.cumsum(-1)))
    assert (own > 0).all()
    assert (upper - own - 1e-6 < level).all() and (level < upper + 1e-6).all()


@pytest.mark.parametrize(("classes", "draws"), [(7, 1), (101, 1), (101, 2)])
def test_an_empty_or_invalid_row_gives_minus_one(classes, draws):
    z = np.full((4, classes), -np.inf, np.float32)
    z[1:, -1], z[1, 3], z[2, 3] = 0, np.nan, np.inf
    found = search(Logits(jnp.asarray(z)[None]), jnp.full((draws, 4), 0.5))
    np.testing.assert_array_equal(found, [[-1, -1, -1, classes - 1]] * draws)
