"""What `event_ndims` decides for every family: batch shapes, alignment and a trip through vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxobj
from jaxobj import Categorical, MultivariateNormal, Normal, OneHot, extend

LOCS, LOG_SCALES = np.float32([[0, 1], [2, 3]]), np.float32([0, 1])


def by_rows(m, s):
    return Normal(m, log_scale=s)


@pytest.mark.parametrize(
    "stack",
    [
        jax.vmap(by_rows),
        jax.jit(jax.vmap(by_rows)),
        lambda *x: jax.lax.map(lambda row: by_rows(*row), x),
        lambda *x: jax.tree.map(lambda *rows: jnp.stack(rows), *map(by_rows, *x)),
    ],
    ids=["vmap", "jit", "scan", "stack"],
)
def test_parameters_of_unequal_rank_keep_their_rows(stack):
    q, want = stack(LOCS, LOG_SCALES), stats.norm(LOCS, np.exp(LOG_SCALES)[:, None])
    assert q.batch_shape == (2, 2)
    np.testing.assert_allclose(q.log_prob(np.zeros((2, 2))), want.logpdf(0), rtol=1e-6)
    np.testing.assert_allclose(jaxobj.entropy(q), want.entropy(), rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(lambda q: q.log_prob(0.0))(q), want.logpdf(0), rtol=1e-6)


def test_nested_vmaps_stay_in_front():
    locs, scales = np.zeros((2, 3, 4)), np.arange(6.0).reshape(2, 3) / 6
    q = jax.vmap(jax.vmap(by_rows))(locs, scales)
    want = stats.norm.logpdf(1, locs, np.exp(scales)[..., None])
    np.testing.assert_allclose(q.log_prob(np.ones((5, 2, 3, 4)))[0], want, rtol=1e-6)


def test_parameters_with_event_axes_keep_their_rows():
    logits = np.arange(12.0).reshape(2, 2, 3) / 4
    masks, labels = np.array([[1, 1, 0], [1, 0, 1]], bool), np.zeros((2, 2), int)
    q = jax.vmap(lambda z, mask: Categorical(logits=z, where=mask))(logits, masks)
    log_q = special.log_softmax(np.where(masks[:, None], logits, -np.inf), -1)
    np.testing.assert_allclose(q.log_prob(labels), log_q[..., 0], rtol=1e-6)

    p = jax.vmap(lambda y, share: OneHot(y, 3, smoothing=share))(labels, np.array([0.0, 0.3]))
    np.testing.assert_allclose(jaxobj.entropy(p)[:, 0], [0, stats.entropy([8, 1, 1])], rtol=1e-6)

    covariances = np.array([1.0, 4.0])[:, None, None] * np.eye(3)
    q = jax.vmap(lambda m, c: MultivariateNormal(m, covariance=c))(logits, covariances)
    want = stats.norm.logpdf(0, logits, np.array([1, 2])[:, None, None]).sum(-1)
    np.testing.assert_allclose(q.log_prob(np.zeros(3)), want, rtol=1e-6)


def test_the_nearest_rule_serves_a_subclass_and_a_new_one_is_seen_at_once():
    class Wide(Normal):
        pass

    p, q = Wide(0.0, 1.0), Normal(1.0, 1.0)
    assert jaxobj.kl_divergence(p, q) == 0.5
    extend.register_kl(Wide, Normal)(lambda p, q: q.loc + 2)
    assert jaxobj.kl_divergence(p, q) == 3
    assert jaxobj.kl_divergence(q, p) == 0.5
    with pytest.raises(TypeError, match="for classes"):
        extend.register_kl(p, Normal)


def test_empirical_distributions_out_of_vmap_are_not_taken_for_one():
    stacked = jax.vmap(jaxobj.Empirical)(np.array([[1, 1], [1, 2], [3, 4]]))
    np.testing.assert_allclose(jax.vmap(jaxobj.entropy)(stacked), np.log([1, 2, 2]), rtol=1e-6)
    for use in (jaxobj.entropy, lambda p: jaxobj.cross_entropy(p, Normal(np.zeros(2), 1.0))):
        with pytest.raises(ValueError, match=r"inside jax\.vmap"):
            use(stacked)
