"""Parameter trees from Flax linen, Flax NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from scipy import stats

from jaxobj import fit, gaussian_prior, laplace_prior
from tests.integration.flax_support import import_nnx

KEY = jax.random.key(0)


@pytest.fixture
def nnx():
    return import_nnx()


def linen_params(init=linen.initializers.ones):
    layers = [linen.Dense(3, kernel_init=init), linen.LayerNorm(), linen.Dense(1, kernel_init=init)]
    return linen.Sequential(layers).init(KEY, jnp.ones((1, 2)))["params"]


def nnx_model(nnx):
    options = {"rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.ones}
    return nnx.Sequential(
        nnx.Linear(2, 3, **options),
        nnx.LayerNorm(3, rngs=nnx.Rngs(0)),
        nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
        nnx.Linear(3, 1, **options),
    )


def equinox_model():
    layers = [eqx.nn.Linear(2, 3, key=KEY), eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(3, 1, key=KEY)]
    return jax.tree.map(lambda x: x * 0 + 1 if eqx.is_array(x) else x, eqx.nn.Sequential(layers))


@pytest.fixture(params=["linen", "partitioned linen", "nnx", "equinox"])
def tree(request):
    """Parameters with nine weights of 1, a glob for them, and the path of the first six."""
    if request.param == "nnx":
        nnx = import_nnx()
        return nnx.state(nnx_model(nnx), nnx.Param), "kernel", "layers/0/kernel"
    if request.param == "equinox":
        return eqx.filter(equinox_model(), eqx.is_array), "weight", "layers/0/weight"
    boxed = linen.with_partitioning(linen.initializers.ones, (None, None))
    params = linen_params() if request.param == "linen" else linen_params(boxed)
    return params, "kernel", "layers_0/kernel"


def test_globs_and_masks_select_by_path(tree):
    params, weights, first = tree
    for select, size in [(weights, 9), (first, 6)]:
        prior = gaussian_prior(scale=2.0, select=select)
        want = size * stats.norm.logpdf(1, 0, 2)
        assert jax.jit(prior)(params) == pytest.approx(want)
        assert gaussian_prior(scale=2.0, select=prior.mask(params))(params) == pytest.approx(want)
    with pytest.raises(ValueError, match=f"'{first}'"):
        gaussian_prior(scale=2.0, select="missing")(params)


def test_with_prior_and_a_masked_decay_shrink_the_weights_alone(tree):
    params, weights, _ = tree
    prior = gaussian_prior(precision=5.0, select=weights)
    for optimizer in (
        fit.with_prior(optax.sgd(1.0), prior, 10),
        optax.chain(optax.add_decayed_weights(0.5, prior.mask), optax.sgd(1.0)),
    ):
        grads = jax.tree.map(jnp.zeros_like, params)
        updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
        assert jax.tree.structure(updates) == jax.tree.structure(params)
        for update in jax.tree.leaves(updates):
            np.testing.assert_allclose(update, -0.5 * (update.ndim == 2))


def test_a_prior_can_be_centred_on_pretrained_weights(tree):
    params, weights, _ = tree
    prior = gaussian_prior(scale=2.0, loc=params, select=weights)
    tuned = jax.tree.map(lambda x: x + 3, params)
    assert jax.jit(lambda p, x: p(x))(prior, tuned) == pytest.approx(9 * stats.norm.logpdf(3, 0, 2))


def test_a_centre_does_not_move_with_a_live_nnx_model(nnx):
    model = nnx_model(nnx)
    prior = gaussian_prior(scale=2.0, loc=nnx.state(model, nnx.Param), select="kernel")
    model.layers[0].kernel[...] += 3
    want = 6 * stats.norm.logpdf(3, 0, 2) + 3 * stats.norm.logpdf(0, 0, 2)
    assert prior(nnx.state(model, nnx.Param)) == pytest.approx(want)
    assert prior(model) == pytest.approx(want)


def test_with_prior_works_inside_an_nnx_optimizer(nnx):
    model = nnx_model(nnx)
    prior = gaussian_prior(
        precision=5.0, loc=nnx.state(model, nnx.Param), select="0/kernel"
    ) + laplace_prior(rate=40.0, select="3/kernel")
    optimizer = nnx.Optimizer(model, fit.with_prior(optax.sgd(1.0), prior, 10), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m.layers[0].kernel[...].sum())(model))

    step(model, optimizer)
    step(model, optimizer)
    np.testing.assert_allclose(model.layers[0].kernel[...], 1 - 1 - (1 - 0.5))
    np.testing.assert_array_equal(model.layers[3].kernel[...], 0)
    np.testing.assert_array_equal(model.layers[1].scale[...], 1)


def test_a_whole_equinox_model_can_be_the_centre_and_be_trained():
    model = equinox_model()
    pretrained = jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, model)
    prior = gaussian_prior(scale=1.0, loc=pretrained, select="weight")
    result = fit.train(lambda m: -prior(m), model, optimizer=optax.sgd(1.0), steps=1)
    np.testing.assert_allclose(result.params.layers[0].weight, 2)
    np.testing.assert_allclose(result.params.layers[0].bias, 1)
    assert result.params.layers[1].fn is jnp.tanh


def test_with_prior_takes_filtered_gradients_beside_a_whole_equinox_model():
    model = equinox_model()
    optimizer = fit.with_prior(optax.sgd(1.0), laplace_prior(rate=5.0, select="weight"), 10)
    grads = eqx.filter_grad(lambda m: m.layers[0].bias.sum())(model)
    updates, _ = optimizer.update(grads, optimizer.init(eqx.filter(model, eqx.is_array)), model)
    layer = eqx.apply_updates(model, updates).layers[0]
    np.testing.assert_allclose(layer.weight, 0.5)
    np.testing.assert_allclose(layer.bias, 0)
