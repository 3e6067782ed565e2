"""Batches of Gaussian vectors, and matrices that are not what they were said to be."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxobj import MultivariateNormal, Normal, entropy, kl_divergence

RNG = np.random.default_rng(0)
FACTORS = np.tril(RNG.uniform(-0.5, 0.5, (4, 2, 3, 3))) + np.eye(3)
LOCS, POINTS = RNG.normal(size=(2, 4, 2, 3))


@pytest.mark.parametrize(
    ("locs", "factors"),
    [(LOCS, FACTORS[0, 0]), (LOCS[0, 0], FACTORS[0]), (LOCS, FACTORS[:, :1])],
    ids=["shared matrix", "shared mean", "matrix shared along one axis"],
)
def test_each_observation_meets_its_own_mean_and_matrix(locs, factors):
    covariances = factors @ factors.mT
    each = np.vectorize(stats.multivariate_normal.logpdf, signature="(d),(d),(d,d)->()")
    got = MultivariateNormal(locs, covariance=covariances).log_prob(POINTS)
    np.testing.assert_allclose(got, each(POINTS, locs, covariances), rtol=1e-5)


def test_a_shared_covariance_is_factorised_once():
    q = MultivariateNormal(LOCS, covariance=np.eye(3))
    lines = str(jax.make_jaxpr(q.log_prob)(POINTS)).splitlines()
    factorisations = [line for line in lines if "= cholesky " in line]
    assert len(factorisations) == 1 and "f32[1,1,3,3]" in factorisations[0]


def test_with_diagonal_matrices_the_kl_of_a_batch_is_that_of_independent_normals():
    scales = np.float32([1e-10, 1, 1e10])
    p = MultivariateNormal(LOCS * scales, scale_tril=np.diag(2 * scales))
    q = MultivariateNormal(np.zeros(3), covariance=np.diag(scales**2))
    true = (1.5 - np.log(2) + LOCS**2 / 2).sum(-1)
    np.testing.assert_allclose(kl_divergence(p, q), true, rtol=1e-5)
    assert jax.eval_shape(entropy, p).shape == (4, 2)


@pytest.mark.parametrize(
    ("form", "matrices"),
    [
        ("covariance", [[[2, 1], [0, 2]], [[1, 1], [1, 1]], [[-1, 0], [0, 1]]]),
        ("scale_tril", [[[2, 1], [1, 2]], [[1, 0], [1, 0]], [[1, 0], [np.nan, 1]]]),
    ],
)
def test_an_asymmetric_singular_or_upper_matrix_gives_nan(form, matrices):
    q = MultivariateNormal(np.zeros(2), **{form: np.float32([np.eye(2), *matrices])})
    for values in (q.log_prob(np.ones(2)), entropy(q)):
        assert np.isnan(values).tolist() == [False, True, True, True]


def test_shapes_that_disagree_are_named():
    with pytest.raises(ValueError, match="For a diagonal covariance use Normal"):
        MultivariateNormal(np.zeros(3), covariance=np.ones(3))
    q = MultivariateNormal(np.zeros(3), covariance=np.eye(3))
    with pytest.raises(ValueError, match=r"One observation .* has shape \(3,\)"):
        q.log_prob(np.zeros((3, 1)))
    with pytest.raises(ValueError, match="over the same space"):
        kl_divergence(q, MultivariateNormal(np.zeros(2), covariance=np.eye(2)))
    with pytest.raises(TypeError, match="wrap it in Independent"):
        kl_divergence(q, Normal(np.zeros(3), 1.0))
