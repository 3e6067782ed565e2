"""Data and starting points as users have them."""

import datetime
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxobj
from jaxobj import fit
from jaxobj._core.data import as_data
from jaxobj._core.integers import refuse_integer_starts


def test_pandas_rows_in_another_order_are_refused():
    x = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
    with pytest.raises(ValueError, match=r"data\[0\] and data\[1\] have different pandas index"):
        as_data((x, x.a[::-1]), None)
    with pytest.raises(ValueError, match="sample_weight have different pandas index"):
        as_data((x,), x.a[::-1])
    assert as_data((x, x.a, x.a[1:]), x.a)[0][2].shape == (2,)


def outside_column(kind, values):
    if kind in ("polars", "pyarrow"):
        library = pytest.importorskip(kind)
        return library.Series(values) if kind == "polars" else library.array(values)
    if "pyarrow" in kind:
        pytest.importorskip("pyarrow")
    return pd.Series(values, dtype=kind)


KINDS = ["Float64", "double[pyarrow]", "category", "object", "polars", "pyarrow"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_column_serves_as_a_parameter_as_data_and_as_a_start(kind):
    plain = np.array([1.0, 2.5, 4.0])
    column = outside_column(kind, plain.tolist())
    objective = jaxobj.mle_objective(lambda w, x, y: jaxobj.Normal(w * x, 1.0).log_prob(y))
    calls = [
        lambda x: jaxobj.Normal(loc=x, scale=x).log_prob(x),
        lambda x: jaxobj.Empirical(x, sample_weight=x).mean,
        lambda x: jaxobj.mse(x, plain[::-1], sample_weight=x),
        lambda x: jaxobj.gaussian_prior(loc=x, scale=x)(x),
        lambda x: jax.grad(objective)(0.5, x, x, sample_weight=x),
        lambda x: objective(x, x, x),
        lambda x: fit.train(objective, x, x, x, optimizer=optax.sgd(0.1), steps=2).params,
    ]
    for call in calls:
        np.testing.assert_array_equal(call(column), call(plain))


@pytest.mark.parametrize("kind", [*KINDS, "Int64", "boolean"])
def test_a_missing_value_is_nan(kind):
    column = outside_column(kind, [True if kind == "boolean" else 1, None])
    np.testing.assert_array_equal(as_data((column,), None)[0][0], [1, np.nan])


@pytest.mark.parametrize("kind", ["Int64", "int64[pyarrow]", "category", "object", "polars"])
def test_the_integers_of_a_frame_are_exact(kind):
    columns = {name: outside_column(kind, [2**24 + 1, 3]) for name in "ab"}
    frame = (pytest.importorskip("polars") if kind == "polars" else pd).DataFrame(columns)
    assert as_data((frame,), None)[0][0].tolist() == [[2**24 + 1] * 2, [3, 3]]


@pytest.mark.parametrize("value", ["02139", datetime.date(2020, 1, 1), datetime.timedelta(1)])
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_text_and_dates_are_refused_in_any_column_or_frame(library, value):
    module = pytest.importorskip(library)
    frame = (module.table if library == "pyarrow" else module.DataFrame)({"x": [1.0], "y": [value]})
    for given in (frame, frame["y"], np.array([1.0, value], object)):
        with pytest.raises(TypeError, match="Encode text and dates as numbers"):
            jaxobj.weighted_mean(given)


def test_a_direct_call_says_how_to_use_a_frames_columns_by_name():
    frame = pd.DataFrame({"age": [1.0, 2.0]})
    for read in (lambda x: x["age"], lambda x: x.age):
        objective = jaxobj.mle_objective(lambda w, x, read=read: w * read(x))
        with pytest.raises(TypeError, match=r"dict\(frame\)"):
            objective(1.0, frame)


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
