"""The JS divergence of Bernoullis, and the information in tables."""

from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from mpmath import mp
from scipy import stats
from scipy.spatial.distance import jensenshannon
from sklearn.metrics import mutual_info_score

from benchmarks.accuracy import oracles
from jaxobj import Bernoulli, Normal, conditional_entropy, js_divergence, mutual_information

TABLE = np.array([[5, 0, 2], [1, 7, 3], [0, 0, 0]])


def test_the_js_divergence_is_finite_where_supports_differ():
    p, q = np.array([0, 0, 1, 0.25]), np.array([1, 0, 0.5, 0.75])

    def total(p, weight):
        each = js_divergence(Bernoulli(probs=p), Bernoulli(probs=q), weight=weight)
        return each.sum(), each

    grads, got = jax.grad(total, (0, 1), has_aux=True)(p, 0.5)
    np.testing.assert_allclose(got, jensenshannon([p, 1 - p], [q, 1 - q]) ** 2, rtol=1e-6)
    assert np.isfinite(np.hstack(grads)).all()
    assert total(p, 0.0)[0] == total(p, 1.0)[0] == 0
    far = js_divergence(Bernoulli(logits=[-200, -inf]), Bernoulli(logits=200), weight=0.25)
    np.testing.assert_allclose(far, stats.entropy([1, 3]), rtol=1e-6)


def test_tables_match_scikit_learn_and_scipy_in_a_batch_and_from_pandas():
    want = mutual_info_score(None, None, contingency=TABLE)
    np.testing.assert_allclose(mutual_information([TABLE, TABLE.T / 7]), [want] * 2, rtol=1e-6)
    rest = stats.entropy(TABLE.sum(0), base=2) - want / np.log(2)
    assert conditional_entropy(pd.DataFrame(TABLE), base=2) == pytest.approx(rest, rel=1e-6)
    assert mutual_information(np.outer([1, 2], [3, 4, 5])) == pytest.approx(0, abs=1e-15)
    for function in (mutual_information, conditional_entropy):
        assert np.isnan(function([0 * TABLE, TABLE - 1])).all()


def test_counts_beyond_float32_are_not_rounded():
    table = 10**9 + np.array([[3001, -2999], [-3003, 2997]])
    with mp.workdps(50):
        both, rows, columns = oracles.entropies([mp.mpf(int(x)) for x in table.ravel()], 2)
        want = float(rows + columns - both)
    for function in (mutual_information, jax.jit(mutual_information)):
        assert function(table) == pytest.approx(want, rel=1e-5, abs=0)


@pytest.mark.parametrize("function", [mutual_information, conditional_entropy])
@pytest.mark.slow
def test_gradients_at_empty_cells_and_second_derivatives_match_differences(function, x64):
    table, cell = TABLE.astype(float), 1e-8 * np.eye(9).reshape(9, 3, 3)
    want = ((function(table + cell) - function(table)) / 1e-8).reshape(3, 3)
    infinite = np.arange(9).reshape(3, 3) == 1
    np.testing.assert_allclose(jax.grad(function)(table), np.where(infinite, 0, want), atol=1e-6)
    grads = jax.vmap(jax.grad(function))
    want = (grads(table + 1 + 1e3 * cell) - grads(table + 1 - 1e3 * cell)) / 2e-5
    np.testing.assert_allclose(jax.hessian(function)(table + 1).reshape(9, 3, 3), want, atol=1e-8)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: mutual_information([1, 2]), ValueError, "last two axes"),
        (lambda: js_divergence(Normal(0, 1), Normal(0, 1)), TypeError, "two Bernoullis"),
        (lambda: js_divergence(*[Bernoulli(probs=0.5)] * 2, weight=2), ValueError, "between 0"),
        (
            lambda: js_divergence(*[Bernoulli(probs=0.5)] * 2, weight=jnp.ones(2)),
            ValueError,
            "batch",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
