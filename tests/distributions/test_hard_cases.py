"""Small float32 inputs that other libraries get wrong. The right values are from mpmath."""

from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mp
from scipy import stats

import jaxobj
from benchmarks.accuracy import oracles
from jaxobj import (
    Bernoulli,
    Binomial,
    Categorical,
    Gamma,
    Laplace,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    cross_entropy,
    entropy,
    kl_divergence,
)

# The kind, the expression, its inputs, its value, and its gradient in the first input.
CASES = [
    (
        "confident and right",
        lambda z, y: -Categorical(logits=z).log_prob(y),
        ([20.0, 0.0, -1.0], 0),
        2.81941e-09,
        [-2.81941e-09, 2.06115e-09, 7.58256e-10],
    ),
    (
        "a large common offset",
        lambda z, y: -Categorical(logits=z).log_prob(y),
        ([1000002.0, 1000000.0, 1000001.0], 0),
        0.407606,
        [-0.334759, 0.0900306, 0.244728],
    ),
    (
        "an impossible class",
        lambda z, y: -Categorical(logits=z).log_prob(y),
        ([1.5, -inf, 0.5], 0),
        0.3132617,
        [-0.268941, 0, 0.268941],
    ),
    (
        "a padding label",
        lambda z, y: -Categorical(logits=z).log_prob(y),
        ([1.5, 0.0, 0.5], -100),
        inf,
        [0, 0, 0],
    ),
    (
        "an impossible class, soft target",
        lambda z, p: cross_entropy(Categorical(probs=p), Categorical(logits=z)),
        ([1.5, -inf, 0.5], [0.75, 0.0, 0.25]),
        0.5632617,
        [-0.0189414, 0, 0.0189414],
    ),
    (
        "an impossible class",
        lambda z: entropy(Categorical(logits=z)),
        ([1.0, -inf, 0.0],),
        0.5822031,
        [-0.196612, 0, 0.196612],
    ),
    (
        "almost certain",
        lambda z: entropy(Categorical(logits=z)),
        ([25.0, 0.0, 1.0],),
        1.30487e-09,
        [-1.25323e-09, 3.47199e-10, 9.06032e-10],
    ),
    (
        "a class impossible on both sides",
        lambda z, w: kl_divergence(Categorical(logits=z), Categorical(logits=w)),
        ([1.0, -inf, 0.0], [0.0, -inf, 1.0]),
        0.4621172,
        [0.393224, 0, -0.393224],
    ),
    (
        "nearly equal",
        lambda w, z: kl_divergence(Categorical(logits=z), Categorical(logits=w)),
        ([0.3001, -1.2001, 2.00005, 0.7], [0.3, -1.2, 2.0, 0.7]),
        6.615883e-10,
        [6.96447e-06, -3.8922e-06, 4.75333e-06, -7.82559e-06],
    ),
    (
        "far apart",
        lambda z, w: kl_divergence(Categorical(logits=z), Categorical(logits=w)),
        ([0.0, -150.0, 1.0], [-120.0, 0.0, -119.5]),
        119.0523,
        [-0.098306, -5.21719e-64, 0.098306],
    ),
    ("logit 0", lambda z, y: -Bernoulli(logits=z).log_prob(y), (0.0, 1.0), 0.6931472, [-0.5]),
    ("an infinite logit", lambda z, y: -Bernoulli(logits=z).log_prob(y), (inf, 1.0), 0, [0]),
    (
        "confident and right",
        lambda z, y: -Bernoulli(logits=z).log_prob(y),
        (30.0, 1.0),
        9.357623e-14,
        [-9.35762e-14],
    ),
    ("a tiny scale", lambda s, x: -Normal(0.0, s).log_prob(x), (1e-20, 2e-20), -43.13276, [-3e20]),
    ("a huge scale", lambda s, x: -Normal(0.0, s).log_prob(x), (1e20, 2e20), 48.97064, [-3e-20]),
    (
        "nearly equal",
        lambda s, m, t: kl_divergence(Normal(m, s), Normal(0.0, t)),
        (1.001, 0.0, 1.0),
        9.997603e-07,
        [0.00199909],
    ),
    ("at the kink", lambda m, s, x: -Laplace(m, s).log_prob(x), (0.0, 2.0, 0.0), 1.386294, [0]),
    (
        "a large count",
        lambda r, k: -Poisson(rate=r).log_prob(k),
        (10002000.0, 10000000.0),
        9.17796,
        [0.00019996],
    ),
    ("rate 0", lambda r, k: -Poisson(rate=r).log_prob(k), (0.0, 0.0), 0, [1]),
    (
        "many trials",
        lambda p, n, k: -Binomial(n, probs=p).log_prob(k),
        (1e-08, 100000000.0, 2.0),
        1.693147,
        [-1e08],
    ),
    (
        "near the Poisson limit",
        lambda mean, r, k: -NegativeBinomial(mean=mean, concentration=r).log_prob(k),
        (5.0, 100000000.0, 3.0),
        1.963446,
        [0.4],
    ),
    (
        "a large shape",
        lambda b, a, x: -Gamma(a, b).log_prob(x),
        (1.0, 10000000.0, 10002000.0),
        9.17816,
        [2000],
    ),
    ("at 0", lambda b, a, x: -Gamma(a, b).log_prob(x), (2.0, 1.0, 0.0), -0.6931472, [-0.5]),
    (
        "near the Gaussian limit",
        lambda x, df: -StudentT(df, 0.0, 1.0).log_prob(x),
        (1.5, 10000000.0),
        2.043939,
        [1.5],
    ),
    (
        "a huge outlier",
        lambda x, df: -StudentT(df, 0.0, 1.0).log_prob(x),
        (1e20, 3.0),
        183.0105,
        [4e-20],
    ),
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_value_and_gradient_are_right(case, compiled):
    _, function, inputs, value, gradient = case
    both = jax.value_and_grad(function)
    got_value, got_gradient = (jax.jit(both) if compiled else both)(*map(jnp.array, inputs))
    np.testing.assert_allclose(got_value, value, rtol=1e-5)
    np.testing.assert_allclose(got_gradient, gradient, rtol=0, atol=1e-4 * np.abs(gradient).max())


@pytest.mark.parametrize("chance", [0.7311, 0.73])
def test_the_kl_between_close_distributions_in_different_forms(chance):
    p, scale = np.float32(chance), np.float32(2.7185)
    with mp.workdps(50):
        exact = [mp.mpf(float(p)), 1 - mp.mpf(float(p))], [oracles.sigmoid(1), oracles.sigmoid(-1)]
        want = oracles.kl(*exact), oracles.kl(*exact[::-1])
        want += (oracles.normal_kl(0, mp.mpf(float(scale)), 0, mp.e),)
    coins = jaxobj.Bernoulli(probs=p), jaxobj.Bernoulli(logits=1.0)
    normals = jaxobj.Normal(0.0, scale), jaxobj.Normal(0.0, log_scale=1.0)
    got = [jaxobj.kl_divergence(*pair) for pair in (coins, coins[::-1], normals)]
    np.testing.assert_allclose(got, np.array(want, float), rtol=1e-5)


def test_the_kl_from_an_empirical_that_leaves_little_unseen():
    counts = np.arange(9)
    masses = np.float32(stats.poisson.pmf(counts, 2).round(3))
    p, shares = jaxobj.Empirical(counts, sample_weight=masses), masses / masses.sum(dtype=float)
    want = shares @ (np.log(shares) - stats.poisson.logpmf(counts, 2))
    assert jaxobj.kl_divergence(p, jaxobj.Poisson(rate=2.0)) == pytest.approx(want, rel=1e-5)
    q = jaxobj.Empirical([0, 1, 2], sample_weight=[1, 1, 2e-6])
    assert jaxobj.kl_divergence(jaxobj.Empirical([0, 1]), q) == pytest.approx(1e-6, rel=1e-5)


def test_the_kl_of_a_code_that_is_nearly_its_standard_prior():
    log_scale = np.float32([1e-6, -1e-4, 0.0, 3.0])
    got = jaxobj.kl_divergence(jaxobj.Normal(0.0, log_scale=log_scale), jaxobj.Normal(0.0, 1.0))
    u = 2 * log_scale.astype(float)
    np.testing.assert_allclose(got, (np.expm1(u) - u) / 2, rtol=1e-5)
