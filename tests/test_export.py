"""Every objective and family lowers for GPUs and TPUs, which needs neither to be present."""

import jax
import jax.numpy as jnp
import pytest

import jaxobj
from jaxobj import Categorical, OneHot, cross_entropy
from tests.families import FAMILIES, row_losses

SYMBOLIC = jax.export.symbolic_shape("rows")


def assert_lowers(function, shape):
    z = jax.ShapeDtypeStruct(shape, jnp.float32)
    lower = jax.export.export(jax.jit(jax.value_and_grad(function)), platforms=("cuda", "tpu"))
    exported = lower(z)
    assert exported.platforms == ("cuda", "tpu")
    assert [(x.shape, x.dtype) for x in exported.out_avals] == [((), z.dtype), (z.shape, z.dtype)]


def test_the_table_holds_every_family():
    public = [getattr(jaxobj, name) for name in jaxobj.__all__]
    listed = {type(family.shifted(jnp.zeros(2))) for family in FAMILIES.values()}
    assert {x for x in public if hasattr(x, "log_prob")} - {jaxobj.Distribution} == listed


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_a_family_lowers_with_a_symbolic_batch_size(family):
    assert_lowers(lambda z: sum(row_losses(family, z)), SYMBOLIC)


def test_the_objectives_and_priors_lower_with_a_symbolic_batch_size():
    loglik = jaxobj.log_likelihood(lambda w, z: Categorical(logits=z @ w))
    priors = [
        jaxobj.gaussian_prior(scale=1.0),
        jaxobj.laplace_prior(rate=1.0),
        jaxobj.elastic_net_prior(rate=1.0, precision=1.0),
        jaxobj.prior_from(jaxobj.Normal(0.0, 1.0)),
    ]

    def loss(w, x, y):
        z = x @ w
        smoothed = cross_entropy(OneHot(y, 3, smoothing=0.1), Categorical(logits=z))
        return jaxobj.weighted_mean(smoothed, sample_weight=y) + jaxobj.mse(z[:, 0], y)

    objectives = [
        *(jaxobj.map_objective(loglik, prior) for prior in priors),
        jaxobj.minibatch(jaxobj.mle_objective(loglik), 1000),
        jaxobj.regularized_objective(loss, jaxobj.l1_penalty(), 0.1),
        jaxobj.regularized_objective(loss, jaxobj.l2_penalty(), 0.1),
    ]
    assert_lowers(lambda z: sum(f(z.T @ z, z, z.argmax(-1)) for f in objectives), (*SYMBOLIC, 3))
