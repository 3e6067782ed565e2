"""The empirical distribution, as a distribution and as a target."""

from math import inf, log, nan

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from mpmath import mp
from scipy import special, stats

from jaxobj import (
    Bernoulli,
    Binomial,
    Categorical,
    Empirical,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    cross_entropy,
    entropy,
    kl_divergence,
)

SAMPLES = np.float32([1, 0, 1, 1, nan, -100])
WEIGHTS = np.float32([1, 2, 0.5, 1.5, 0, 0])
PADDED = Empirical(SAMPLES, sample_weight=WEIGHTS)
FREQUENCIES = np.array([0.4, 0.6])


class Exponential:
    """Another library's distribution, whose gradient is NaN at a NaN observation."""

    def __init__(self, rate):
        self.rate = rate

    def log_prob(self, x):
        return jnp.log(self.rate) - self.rate * x


def test_equal_samples_are_one_outcome():
    p = Empirical(pd.Series([0.0, 2.5, -0.0, 7.0]))
    np.testing.assert_allclose(entropy(p), stats.entropy([2, 1, 1]), rtol=1e-6)
    got = p.log_prob([[0.0, 7.0], [3.0, nan]])
    np.testing.assert_allclose(got, [[log(0.5), log(0.25)], [-inf, nan]], rtol=1e-6)


def test_vector_samples_are_equal_only_in_every_entry():
    p = Empirical([[1, 2], [2, 1], [1, 2], [1, 1]], sample_weight=[True, True, True, False])
    np.testing.assert_allclose(entropy(p), stats.entropy([2, 1]), rtol=1e-6)
    np.testing.assert_allclose(p.log_prob([[1, 2], [1, 1]]), [log(2 / 3), -inf], rtol=1e-6)


def test_weights_are_frequencies_and_zero_removes_a_sample():
    np.testing.assert_allclose(entropy(PADDED), stats.entropy(FREQUENCIES), rtol=1e-6)


def test_the_entropy_is_differentiable_in_the_weights():
    gradient = jax.grad(lambda w: entropy(Empirical(SAMPLES, sample_weight=w)))(WEIGHTS)
    grads = (-np.log(FREQUENCIES) - stats.entropy(FREQUENCIES)) / WEIGHTS.sum()
    np.testing.assert_allclose(gradient, [*grads[[1, 0, 1, 1]], 0, 0], rtol=1e-5)


@pytest.mark.parametrize(
    "weights", [[1, 1, 1, 1, 1, 0], [1, -1, 1, 1, 0, 0], [0] * 6], ids=["NaN", "negative", "none"]
)
def test_a_weighted_nan_or_invalid_weights_give_nan(weights):
    p = Empirical(SAMPLES, sample_weight=np.float32(weights))
    assert np.isnan(entropy(p)) and np.isnan(kl_divergence(p, Poisson(rate=0.5)))


def test_many_weights_are_summed_without_drift():
    samples = np.arange(200_000) % 3 == 0
    p = Empirical(samples, sample_weight=np.full(len(samples), 0.1, np.float32))
    np.testing.assert_allclose(entropy(p), stats.entropy(np.bincount(samples)), rtol=1e-6)


@pytest.mark.parametrize(
    "family", [Exponential, lambda rate: Poisson(rate=rate)], ids=["foreign", "own"]
)
def test_padding_leaves_the_cross_entropy_and_its_gradient_finite(family):
    value, grad = jax.jit(jax.value_and_grad(lambda r: cross_entropy(PADDED, family(r))))(2.0)
    true = (1.2 - log(2), 0.1) if family is Exponential else (2 - 0.6 * log(2), 0.7)
    np.testing.assert_allclose((value, grad), true, rtol=1e-5)


def test_the_cross_entropy_of_vector_samples_has_one_value_for_each_of_a_batch():
    x = np.random.default_rng(0).normal(size=(5, 2))
    got = cross_entropy(Empirical(x), Normal([0.0, 1.0], 2.0))
    np.testing.assert_allclose(got, -stats.norm([0, 1], 2).logpdf(x).mean(0), rtol=1e-6)
    got = cross_entropy(Empirical(x), MultivariateNormal([0.0, 1.0], covariance=4 * np.eye(2)))
    np.testing.assert_allclose(got, -stats.norm([0, 1], 2).logpdf(x).mean(0).sum(), rtol=1e-6)


DISCRETE = {
    "Bernoulli": (lambda t: Bernoulli(logits=t), stats.bernoulli(special.expit(0.5)).pmf([0, 1])),
    "Categorical": (
        lambda t: Categorical(logits=jnp.stack([0.0, t, 1.0])),
        special.softmax([0, 0.5, 1])[:2],
    ),
    "Poisson": (lambda t: Poisson(rate=t), stats.poisson(0.5).pmf([0, 1])),
    "Binomial": (lambda t: Binomial(3, probs=t), stats.binom(3, 0.5).pmf([0, 1])),
    "NegativeBinomial": (
        lambda t: NegativeBinomial(mean=t, concentration=2.0),
        stats.nbinom(2, 0.8).pmf([0, 1]),
    ),
    "Empirical": (
        lambda t: Empirical([0, 1, 5], sample_weight=jnp.stack([1.0, t, 0.5])),
        [0.5, 0.25],
    ),
}


@pytest.mark.parametrize(("family", "masses"), DISCRETE.values(), ids=DISCRETE)
@pytest.mark.slow
def test_the_kl_to_a_discrete_family_has_the_cross_entropys_gradient(family, masses):
    def both(t):
        return jnp.stack([kl_divergence(PADDED, family(t)), cross_entropy(PADDED, family(t))])

    values, grads = jax.jit(lambda t: jax.jvp(both, (t,), (1.0,)))(0.5)
    true = special.rel_entr(FREQUENCIES, masses).sum(), -FREQUENCIES @ np.log(masses)
    np.testing.assert_allclose(values, true, rtol=1e-5)
    np.testing.assert_allclose(grads[0], grads[1], rtol=1e-5, equal_nan=False)


def test_the_kl_to_a_nearly_certain_coin_is_accurate():
    p = Empirical([True, False], sample_weight=[1e6, 1.0])
    with mp.workdps(50):
        rare, other = 1 / mp.mpf(10**6 + 1), 1 / (1 + mp.exp(13))
        true = rare * mp.log(rare / other) + (1 - rare) * mp.log((1 - rare) / (1 - other))
    np.testing.assert_allclose(kl_divergence(p, Bernoulli(logits=13.0)), float(true), rtol=1e-5)


def test_the_kl_to_a_close_categorical_is_accurate():
    probs = np.float32([0.25, 0.2501, 0.4999])
    true = stats.entropy([1, 1, 2], np.float64(probs))
    got = kl_divergence(Empirical([0, 1, 2, 2]), Categorical(probs=probs))
    np.testing.assert_allclose(got, true, rtol=1e-5)


def test_the_kl_is_infinite_off_the_support_and_nan_for_fractions():
    def kl(samples):
        return kl_divergence(Empirical(samples), Poisson(rate=2.0))

    assert kl([1.0, -1.0]) == inf
    assert np.isnan(kl([1.0, 0.5]))


def test_empiricals_can_be_mapped_over():
    samples = np.int32([[0, 0, 1], [4, 5, 6]])
    got = jax.vmap(lambda x: entropy(Empirical(x)))(samples)
    np.testing.assert_allclose(got, [stats.entropy([2, 1]), log(3)], rtol=1e-6)


def test_one_target_for_each_prediction_is_sent_to_nll():
    for q in (Normal(np.zeros(3), 1.0), Exponential(jnp.ones(3))):
        with pytest.raises(ValueError, match=r"use nll\(q, targets\)"):
            cross_entropy(Empirical([1.0, 2.0, 3.0]), q)


def test_the_kl_needs_a_discrete_unbatched_q():
    with pytest.raises(TypeError, match="no closed form"):
        kl_divergence(Empirical([1, 2]), Normal(0.0, 1.0))
    with pytest.raises(TypeError, match="no closed form"):
        kl_divergence(Empirical([[1, 2]]), Poisson(rate=[1.0, 2.0]))


def test_samples_and_weights_need_matching_first_axes():
    for samples in (1.0, []):
        with pytest.raises(ValueError, match="one or more on the first axis"):
            Empirical(samples)
    with pytest.raises(ValueError, match="one weight for each observation"):
        Empirical([1, 2], sample_weight=[1.0, 2.0, 3.0])
