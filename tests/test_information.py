"""Units, other libraries' distributions, and the errors for the usual mistakes."""

import warnings
from math import e, log

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxobj import (
    Bernoulli,
    Binomial,
    Categorical,
    Empirical,
    Laplace,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    OneHot,
    Poisson,
    cross_entropy,
    entropy,
    kl_divergence,
    self_information,
)

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import distrax
    import numpyro.distributions

P, Q = Bernoulli(probs=0.25), Bernoulli(probs=0.5)


@pytest.mark.parametrize("base", [None, 2, e, np.float32(10), jnp.array(3)])
def test_base_sets_the_unit(base):
    unit = e if base is None else float(base)
    got = [
        self_information(P, 1, base=base),
        entropy(P, base=base),
        cross_entropy(P, Q, base=base),
        kl_divergence(P, Q, base=base),
    ]
    true = [
        log(4, unit),
        stats.entropy([1, 3], base=unit),
        log(2, unit),
        stats.entropy([1, 3], [1, 1], base=unit),
    ]
    np.testing.assert_allclose(got, true, rtol=1e-6)


@pytest.mark.parametrize("base", [1, 0, -2.0])
def test_an_invalid_base_raises_or_when_traced_gives_nan(base):
    with pytest.raises(ValueError, match="base must be positive and not 1"):
        entropy(P, base=base)
    assert np.isnan(jax.jit(lambda base: entropy(P, base=base))(base))


@pytest.mark.parametrize("library", [distrax, numpyro.distributions], ids=["distrax", "numpyro"])
def test_another_librarys_distribution_serves_as_q(library):
    q, x = library.Normal(1.0, 2.0), [0.0, 3.0]
    true = -stats.norm(1, 2).logpdf(x)
    np.testing.assert_allclose(self_information(q, x), true, rtol=1e-6)
    np.testing.assert_allclose(cross_entropy(Empirical(x), q), true.mean(), rtol=1e-6)
    with pytest.raises(ValueError, match=r"would broadcast to \(2, 2\)"):
        self_information(library.Normal(jnp.zeros((2, 1)), jnp.ones((2, 1))), x)
    for measure in (entropy, lambda q: kl_divergence(Normal(0.0, 1.0), q)):
        with pytest.raises(TypeError, match=r"no closed form.*(distrax|numpyro)\.Normal"):
            measure(q)


def test_one_hot_labels_are_a_distribution_like_any_other():
    p, q = OneHot([2, 0], 3, smoothing=0.3), Categorical(probs=[0.5, 0.25, 0.25])
    dense = np.array([[0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
    own, kl = stats.entropy(dense, axis=1), stats.entropy(dense, [[2, 1, 1]], axis=1)
    np.testing.assert_allclose(entropy(p), own, rtol=1e-5)
    np.testing.assert_allclose(kl_divergence(p, q), kl, rtol=1e-5)
    np.testing.assert_allclose(cross_entropy(p, q), own + kl, rtol=1e-5)


def test_binomials_of_unequal_trials_in_arrays_give_nan():
    got = kl_divergence(Binomial([3, 4], probs=0.25), Binomial([3, 3], probs=0.5))
    np.testing.assert_allclose(got, [3 * stats.entropy([1, 3], [1, 1]), np.nan], rtol=1e-6)


ROWS = Categorical(logits=np.zeros((4, 3)))
MISTAKES = [
    (lambda: entropy(np.ones(3)), TypeError, "logits or probabilities"),
    (lambda: self_information([0.5, 0.5], 0), TypeError, "logits or probabilities"),
    (lambda: cross_entropy(jnp.eye(3), ROWS), TypeError, "^p must.*logits or probabilities"),
    (lambda: kl_divergence(ROWS, jnp.eye(3)), TypeError, "^q must.*logits or probabilities"),
    (lambda: entropy(Normal), TypeError, "is the class Normal"),
    (
        lambda: kl_divergence(Normal(0, 1), Laplace(0, 1)),
        TypeError,
        r"Normal, Laplace.*sample_and_log_prob",
    ),
    (lambda: cross_entropy(P, ROWS), TypeError, r"Bernoulli, Categorical.*sample_and_log_prob"),
    (lambda: Bernoulli(), TypeError, "exactly one of logits= or probs=, but got 0"),
    (lambda: Categorical(logits=[0], probs=[1]), TypeError, "exactly one .* but got 2"),
    (lambda: Normal(0.0), TypeError, "exactly one of scale= or log_scale="),
    (lambda: Poisson(rate=1, log_rate=0), TypeError, "exactly one of rate= or log_rate="),
    (lambda: NegativeBinomial(concentration=1), TypeError, "exactly one of mean= or log_mean="),
    (lambda: MultivariateNormal([0.0]), TypeError, "exactly one of covariance= or scale_tril="),
    (lambda: Normal(0.0, -1.0), ValueError, "must be positive.*as log_scale="),
    (lambda: Bernoulli(probs=2), ValueError, "between 0 and 1.*as logits="),
    (lambda: Binomial(-1, probs=0.5), ValueError, "trials must be non-negative"),
    (lambda: Normal(1j, 1.0), TypeError, "loc is complex"),
    (lambda: P.log_prob(["yes", "no"]), TypeError, "Encode text"),
    (lambda: P.log_prob([[1], [0, 1]]), TypeError, "rectangular"),
    (lambda: P.log_prob(None), TypeError, "array of numbers"),
    (lambda: Normal(np.zeros(3), 1).log_prob(np.zeros(4)), ValueError, "do not broadcast"),
    (lambda: Categorical(logits=0.5), ValueError, "use Bernoulli"),
    (lambda: ROWS.log_prob(np.eye(4, 3)), ValueError, "one-hot rows"),
    (lambda: cross_entropy(OneHot([0] * 4, 5), ROWS), ValueError, "5 classes but q has 3"),
    (lambda: Categorical(logits=[0, 0], where=[0.0, 1.0]), TypeError, "where must hold bools"),
    (lambda: Categorical(logits=[0, 0], where=[True] * 3), ValueError, "does not broadcast"),
    (lambda: OneHot([0], 2.0), TypeError, "num_classes must be a Python int"),
    (lambda: OneHot([0], 2, smoothing=1.5), ValueError, "smoothing must be between 0 and 1"),
    (
        lambda: kl_divergence(Binomial(3, probs=0.5), Binomial(4, probs=0.5)),
        ValueError,
        "Give them equal trials",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_raises_with_its_cause_and_fix(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
