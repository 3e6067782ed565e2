"""The edges of `TopK` and of the JS divergence, and what class distributions predict."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mp
from scipy import special, stats

import jaxobj
from jaxobj import Categorical, LinearCategorical, TopK, cross_entropy, entropy, kl_divergence


@pytest.mark.slow
def test_second_derivatives_of_the_js_and_a_sparse_kl(x64):
    def ours(x):
        p, q = Categorical(logits=x[:4]), Categorical(logits=x[4:8])
        return jaxobj.js_divergence(p, q, weight=x[8]) + kl_divergence(
            TopK([2, 0], 4, logits=x[:2]), q
        )

    def plain(x):
        p, q, sparse = jax.nn.softmax(x[:4]), jax.nn.softmax(x[4:8]), jax.nn.softmax(x[:2])
        m = x[8] * p + (1 - x[8]) * q
        js = x[8] * p @ jnp.log(p / m) + (1 - x[8]) * q @ jnp.log(q / m)
        return js + sparse @ jnp.log(sparse / q[np.array([2, 0])])

    x = np.random.default_rng(0).random(9)
    np.testing.assert_allclose(*(jax.jit(jax.hessian(f))(x) for f in (ours, plain)), atol=1e-12)


def test_the_js_of_disjoint_rows_and_of_heads():
    p, q = Categorical(probs=[1.0, 1.0, 0.0]), Categorical(logits=[-inf, -inf, 2.0])
    found = [jaxobj.js_divergence(p, q, weight=jnp.array(w)) for w in (0.0, 0.5, 1.0)]
    np.testing.assert_allclose(found, [0, np.log(2), 0], rtol=1e-6)
    rng = np.random.default_rng(0)
    hidden, kernels, weight = rng.normal(size=(2, 9, 3)), rng.normal(size=(2, 3, 7)), rng.random(9)
    heads = [LinearCategorical(hidden, kernel, tile_size=4) for kernel in kernels]
    p, q = (special.softmax(hidden @ kernel, -1) for kernel in kernels)
    m = weight[:, None] * p + (1 - weight[:, None]) * q
    want = weight * stats.entropy(p, m, axis=-1) + (1 - weight) * stats.entropy(q, m, axis=-1)
    np.testing.assert_allclose(
        jaxobj.js_divergence(*heads, weight=jnp.asarray(weight)), want, rtol=1e-5
    )


def test_the_edges_of_a_sparse_target():
    indices = [[2, 0], [2, -1], [2, 2], [2, 9], [1, 0], [1, 1], [0, 0]]
    probs = [[3, 1], [1, 0], [1, 1], [1, 1], [1, 1], [1, 0], [0, 0]]
    p, z = TopK(indices, 4, probs=probs), np.float32([np.log([0.2, 1, 0.6, 0.2])] * 7)

    def values(z):
        return kl_divergence(p, Categorical(logits=z, where=[True, False, True, True]))

    np.testing.assert_allclose(
        values(z), [-np.log(0.8), -np.log(0.6), nan, inf, inf, inf, nan], 1e-6
    )
    grads = jax.grad(lambda z: values(z).sum())(z)
    np.testing.assert_allclose(grads[:2], [[-0.05, 0, -0.15, 0.2], [0.2, 0, -0.4, 0.2]], 1e-5)
    np.testing.assert_array_equal(grads[2:], 0)
    np.testing.assert_allclose(entropy(p)[:4], [stats.entropy([3, 1]), 0, nan, inf], rtol=1e-6)


def test_a_sparse_distribution_scores_labels_and_serves_as_q():
    p = TopK([[2, 0], [1, -1]], 4, probs=[[3, 1], [1, 0]])
    np.testing.assert_allclose(p.log_prob([0, 3]), [np.log(0.25), -inf], rtol=1e-6)
    np.testing.assert_array_equal(p.mode, [2, 1])
    np.testing.assert_allclose(p.probs, [[0.75, 0.25], [1, 0]])
    np.testing.assert_allclose(cross_entropy(jaxobj.OneHot([2, 1], 4), p), [-np.log(0.75), 0], 1e-6)
    with pytest.raises(ValueError, match="one for each index"):
        TopK([0, 1], 4, logits=[1.0, 2.0, 3.0])


def test_a_categorical_reads_the_same_in_either_form():
    where = np.array([[True, True, False], [False] * 3])
    for q in (
        Categorical(probs=[[1, 3, 9]] * 2, where=where),
        Categorical(logits=np.log([[0.25, 0.75, 9]] * 2), where=where),
    ):
        np.testing.assert_allclose(q.probs, [[0.25, 0.75, 0], [nan] * 3], rtol=1e-6)
        np.testing.assert_allclose(q.logits[0, :2], np.log([0.25, 0.75]), rtol=1e-6)
        np.testing.assert_allclose(q.log_normalizer, [0, -inf], atol=1e-6)
        np.testing.assert_array_equal(q.mode, [1, -1])
    got = Categorical(logits=[0.0, -30.0]).log_normalizer
    np.testing.assert_allclose(got, float(mp.log1p(mp.exp(-30))), rtol=1e-5)


def test_draws_have_the_classes_frequencies_and_never_an_impossible_class():
    probs, key = np.array([[0.5, 0, 0.125, 0.375], [0, 0.25, 0.75, 0]]), jax.random.key(0)
    logits = np.log(np.maximum(probs, 1e-3))
    for q in (
        Categorical(logits=logits, where=probs > 0),
        TopK([[3, 2, 1, 0]] * 2, 4, probs=probs[:, ::-1]),
        LinearCategorical(np.eye(2), logits, where=probs > 0, tile_size=1),
    ):
        draws = q.sample(key, 4000)
        assert draws.shape == (4000, 2) and draws.dtype == np.int32
        counts = (np.asarray(draws)[..., None] == np.arange(4)).sum(0)
        assert not counts[probs == 0].any()
        assert stats.chisquare(counts[probs > 0], 4000 * probs[probs > 0]).pvalue > 1e-3
        twins = [stats.rv_discrete(values=(range(4), row)) for row in probs]
        np.testing.assert_allclose(np.c_[q.mean, q.variance], [x.stats() for x in twins], 1e-6)
    np.testing.assert_array_equal(jaxobj.OneHot([2, -100], 3).sample(key, 2), [[2, -1]] * 2)
