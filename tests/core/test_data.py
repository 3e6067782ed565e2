"""Data and starting points as users have them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxobj
from jaxobj import fit
from jaxobj._core.data import as_data, without_padding
from jaxobj._core.integers import refuse_integer_starts


def test_pandas_rows_in_another_order_are_refused():
    x = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
    with pytest.raises(ValueError, match=r"data\[0\] and data\[1\] have different pandas index"):
        as_data((x, x.a[::-1]), None)
    with pytest.raises(ValueError, match="sample_weight have different pandas index"):
        as_data((x,), x.a[::-1])
    assert as_data((x, x.a, x.a[1:]), x.a)[0][2].shape == (2,)


@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e30, 99999])
def test_training_leaves_out_a_row_of_zero_weight(fill):
    objective = jaxobj.mle_objective(lambda w, x, y: jaxobj.Poisson(log_rate=w * x).log_prob(y))
    data, options = (np.array([1, fill, 1]), [2, 7, 4]), {"optimizer": optax.sgd(0.2), "steps": 99}
    found = fit.train(objective, 0.0, *data, sample_weight=[1, 0, 1], **options)
    np.testing.assert_allclose(found.params, np.log(3), rtol=1e-5)


def test_a_row_of_zero_weight_that_others_read_stays():
    x, weights = jnp.array([100.0, 1.0, 2.0]), jnp.array([0, 1, 1])

    def kept(function):
        def value(data):
            return jaxobj.weighted_mean(0 * function(data[0]), sample_weight=weights)

        return without_padding(value, (x,), weights)[0][0]

    assert (kept(jnp.cumsum), kept(jnp.sin)) == (100, 2)


class Pair(NamedTuple):
    w: float
    n: int


@pytest.mark.parametrize(
    ("function", "params", "name"),
    [
        (lambda p: (p[1] - p[0] ** 2) ** 2, [-1.2, 1], r"\[1\]"),
        (lambda p: jaxobj.Normal(p["m"], p["s"]).log_prob(1.0), {"m": 0.0, "s": 1}, "'s'"),
        (lambda p: p.w * p.n[jnp.array([0, 1, 1])].sum(), Pair(1.0, np.array([1, 5])), r"\.n"),
    ],
)
def test_an_integer_start_is_refused_by_name(function, params, name):
    with pytest.raises(TypeError, match=f"{name}.* is an integer"):
        refuse_integer_starts(function, params)


@pytest.mark.parametrize(
    "use",
    [
        lambda n: 1.0,
        lambda n: jnp.arange(3.0)[n],
        lambda n: jnp.arange(3.0)[n:].sum(),
        lambda n: jnp.ones(n).sum(),
        lambda n: [1.0, 2.0][n],
        lambda n: jax.nn.one_hot(n, 3).sum(),
        lambda n: jnp.zeros(3).at[n].add(1.0).sum(),
        lambda n: jax.random.normal(jax.random.fold_in(jax.random.key(0), n)),
    ],
)
def test_counters_indices_sizes_and_seeds_pass(use):
    assert refuse_integer_starts(lambda p: p.w * use(p.n), Pair(1.0, 1)) is None
