"""Which leaves `select` names."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxobj import gaussian_prior, l2_penalty

# Each leaf adds its own digit to ‖w‖², so the penalty spells out the selection.
PARAMS = {
    "encoder": {"layer_0": {"kernel": np.ones(1), "bias": np.ones(10)}, "my_kernel": np.ones(100)},
    "heads": [{"kernel": np.ones(1000)}],
    "temperature": 100.0,
    "step": 3,
    "counts": np.ones(2, int),
    "activation": jnp.tanh,
}


@pytest.mark.parametrize(
    ("select", "digits"),
    [
        (None, 11111),
        ("kernel", 1001),
        ("*kernel", 1101),
        ("encoder/*", 111),
        ("layer_?/*", 11),
        ("heads/0/kernel", 1000),
        (["bias", "temperature"], 10010),
        (dict.fromkeys(PARAMS, True) | {"encoder": False}, 11000),
        (lambda params: jax.tree.map(lambda x: np.ndim(x) > 0, params), 1111),
    ],
)
def test_select_names_these_leaves(select, digits):
    assert 2 * l2_penalty(select)(PARAMS) == digits


def test_random_keys_are_passed_over():
    params = {"key": jax.random.key(0), "w": 1.0}
    assert gaussian_prior(scale=1.0, loc=params).mask(params) == {"key": False, "w": True}


def test_a_mask_serves_optax_as_a_tree_or_a_function():
    params, prior = {"w": jnp.ones(()), "b": jnp.ones(())}, gaussian_prior(scale=1.0, select="w")
    for mask in (prior.mask, prior.mask(params)):
        decay = optax.add_decayed_weights(0.5, mask)
        assert decay.update(params, decay.init(params), params)[0] == {"w": 1.5, "b": 1.0}


@pytest.mark.parametrize(
    ("select", "error", "message"),
    [
        ("ernel", ValueError, "matches no.*'encoder/layer_0/kernel'"),
        ("encoder", ValueError, "matches no"),
        (["kernel", "scale"], ValueError, "'scale' matches no"),
        ("counts", ValueError, "matches no floating-point"),
        ([], ValueError, "No floating-point leaf is selected.*'temperature'"),
        (False, ValueError, "No floating-point leaf is selected"),
        ({"decoder": True}, ValueError, "entry at 'decoder'"),
        ({"encoder": np.ones(3, bool)}, TypeError, "precision or rate of 0"),
    ],
)
def test_a_mistaken_selection_is_refused_with_the_paths(select, error, message):
    with pytest.raises(error, match=message):
        l2_penalty(select)(PARAMS)


def test_complex_leaves_are_refused_unless_left_out():
    params = {"z": np.ones(2, np.complex64), "w": 2.0}
    assert l2_penalty("w")(params) == 2
    with pytest.raises(TypeError, match="'z' are complex"):
        l2_penalty()(params)
