"""`weighted_mean`, `nll` and `mse`: one rule for weights, counts and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import mean_squared_error

from jaxobj import Categorical, Normal, mse, nll, weighted_mean

RNG = np.random.default_rng(0)
Z, T = RNG.normal(size=(2, 4, 3)).astype(np.float32)
KEPT = np.array([True, False, True, False])


@pytest.mark.parametrize("kind", [list, np.array, jnp.array, pd.Series])
def test_any_array_like_is_averaged_as_numpy_does(kind):
    values, weights = [1, 4, 6], [2, 0, 1]
    want = np.average(values, weights=weights)
    assert weighted_mean(kind(values), sample_weight=kind(weights)) == pytest.approx(want)
    assert weighted_mean(kind(values), sample_weight=kind(weights), count=16) == 0.5
    assert mse(kind(values), kind(weights)) == pytest.approx(mean_squared_error(weights, values))
    want = -stats.norm.logpdf(values, weights).mean()
    assert nll(Normal(kind(weights), 1), kind(values)) == pytest.approx(want)


def test_mse_sums_each_rows_squares():
    want = 3 * mean_squared_error(T, Z, sample_weight=[1, 2, 3, 4])
    assert mse(pd.DataFrame(Z), T, sample_weight=[1, 2, 3, 4]) == pytest.approx(want)


PADDED = {
    "labels": (
        lambda z, **k: nll(Categorical(logits=z), np.where(KEPT, 1, -100), **k),
        -special.log_softmax(Z, 1)[:, 1],
        special.softmax(Z, 1) - [0, 1, 0],
    ),
    "mse": (
        lambda z, **k: mse(z, np.where(KEPT[:, None], T, [np.nan, np.inf, 0]), **k),
        ((Z - T) ** 2).sum(1),
        2 * (Z - T),
    ),
    "normal": (
        lambda z, **k: nll(Normal(z[:, 0], 1.0), np.where(KEPT, T[:, 0], np.nan), **k),
        -stats.norm.logpdf(T[:, 0], Z[:, 0]),
        (Z - T) * [1, 0, 0],
    ),
}


@pytest.mark.parametrize(("loss", "rows", "grads"), PADDED.values(), ids=PADDED)
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_padding_leaves_the_value_and_gradient_of_the_other_rows(loss, rows, grads, dtype):
    function = jax.jit(jax.value_and_grad(loss))
    value, gradient = function(Z, sample_weight=KEPT.astype(dtype))
    np.testing.assert_allclose(value, rows[KEPT].mean(), rtol=1e-5)
    np.testing.assert_allclose(gradient, grads * KEPT[:, None] / 2, rtol=1e-5)
    value, gradient = function(Z, sample_weight=np.zeros(4, dtype))
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)
    assert not np.isfinite(function(Z, sample_weight=np.ones(4, dtype))[0])


def test_a_count_of_zero_or_an_empty_batch_gives_zero():
    value, gradient = jax.value_and_grad(weighted_mean)(Z, count=0)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)
    assert weighted_mean([]) == mse(Z[:0], T[:0]) == 0
    assert nll(Categorical(logits=Z[:0]), np.zeros(0, int)) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"sample_weight": jnp.array([2.0, -1.0])},
        {"sample_weight": jnp.array([1.0, -1.0])},
        {"count": jnp.array(-1.0)},
    ],
)
def test_a_negative_weight_or_count_gives_nan(options):
    value, gradient = jax.value_and_grad(weighted_mean)(jnp.ones(2), **options)
    assert np.isnan(value)
    assert np.isnan(gradient[1])


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
def test_the_gradient_in_a_weight_is_its_values_distance_from_the_mean(unit):
    weights = jnp.array([1.0, 3.0, 0.0]) * unit
    gradient = jax.grad(lambda w: weighted_mean([1.0, 5.0, 2.0], sample_weight=w))(weights)
    np.testing.assert_allclose(gradient, np.array([-3, 1, -2]) / (4 * unit), rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_reductions_are_float32_even_under_x64(x64, dtype):
    values, options = jnp.full(4096, 300, dtype), {"sample_weight": np.ones(4096), "count": 4096}
    for result, want in [
        (weighted_mean(values, **options), 300),
        (mse(values, np.zeros(4096, int), **options), 9e4),
    ]:
        assert result.dtype == jnp.float32
        assert result == pytest.approx(want)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: mse(Z[:, :1], T[:, 0]), ValueError, r"\(4, 1\).*\(4,\).*drop a stray axis"),
        (lambda: nll(Normal(Z[:, :1], 1), T[:, 0]), ValueError, r"broadcast to \(4, 4\)"),
        (lambda: nll(Categorical(logits=Z), np.eye(4, 3)), ValueError, "argmax"),
        (lambda: nll(Z, [0, 1, 2, 0]), TypeError, "logits or probabilities"),
        (lambda: weighted_mean(Z, sample_weight=KEPT), ValueError, "one weight for each"),
        (lambda: weighted_mean(1.0, sample_weight=-1.0), ValueError, "non-negative"),
        (lambda: weighted_mean(Z, count=-1), ValueError, "non-negative"),
        (lambda: weighted_mean(Z, count=[1, 2]), ValueError, "one number"),
        (lambda: weighted_mean(pd.Series(["a"])), TypeError, "Encode text"),
    ],
)
def test_a_mistaken_reduction_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_masked_entry_of_a_numpy_array_is_missing_and_not_what_lies_under_the_mask():
    target = np.ma.array([3, 999], mask=[False, True])
    assert np.isnan(mse([1.0, 2.0], target))
    assert mse([1.0, 2.0], target, sample_weight=~target.mask) == 4


@pytest.mark.parametrize("dtype", ["Int64", "Float64"])
def test_a_missing_entry_of_a_nullable_pandas_array_is_nan(dtype):
    target = pd.array([3, None], dtype=dtype)
    assert np.isnan(mse([1.0, 2.0], target))
    assert mse([1.0, 2.0], target, sample_weight=~target.isna()) == 4


@pytest.mark.parametrize("event_ndims", [0, 1, 2, 3])
def test_mse_sums_its_event_axes_and_weights_the_others(event_ndims):
    rng = np.random.default_rng(0)
    prediction, target = rng.normal(size=(2, 3, 4, 2))
    mask = rng.random((3, 4, 2)[: 3 - event_ndims]) < 0.7 if event_ndims < 3 else np.array(True)
    want = np.square(prediction - target)[mask].sum() / mask.sum()
    target[~mask] = np.nan
    value, gradient = jax.value_and_grad(mse)(
        prediction, target, event_ndims=event_ndims, sample_weight=mask
    )
    np.testing.assert_allclose(value, want, rtol=1e-6)
    np.testing.assert_allclose(gradient, np.nan_to_num(prediction - target) * 2 / mask.sum(), 1e-5)


def test_mse_names_the_event_ndims_that_a_mask_needs():
    x = np.ones((3, 4, 2))
    with pytest.raises(ValueError, match="event_ndims=1"):
        mse(x, x, sample_weight=np.ones((3, 4)))
    with pytest.raises(ValueError, match="event_ndims is 4"):
        mse(x, x, event_ndims=4)
