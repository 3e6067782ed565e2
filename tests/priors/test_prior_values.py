"""Priors as values: subclasses, products, copies and reprs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxobj
from jaxobj import gaussian_prior, gaussian_product, laplace_prior

PARAMS = {"w": jnp.array([[0.5, -1.0], [2.0, 0.0]]), "b": jnp.array(0.25), "steps": 3}


class Quartic(jaxobj.Prior):
    def __call__(self, params):
        return -jax.jit(lambda tree: tree["b"] ** 4)(params)


class NormalizedQuartic(Quartic):
    normalized = True


def test_a_subclass_needs_only_its_call_and_is_not_normalised_unless_it_says_so():
    rest = gaussian_prior(scale=1.0, select="w")
    assert not Quartic().normalized and not (Quartic() + rest).normalized
    assert (NormalizedQuartic() + rest).normalized
    assert Quartic().mask(PARAMS) == {"w": False, "b": True, "steps": False}
    want = stats.norm.logpdf(PARAMS["w"]).sum() - 0.25**4
    assert (NormalizedQuartic() + rest)(PARAMS) == pytest.approx(want)
    with pytest.raises(ValueError, match=r"overlap: 'b'.*gaussian_product"):
        (NormalizedQuartic() + gaussian_prior(scale=1.0))(PARAMS)


def test_the_product_of_gaussians_adds_precisions_and_is_normalised():
    fisher, anchor = np.array([[0.0, 1.0], [4.0, 12.0]]), np.array([1.0, -2.0])
    ewc = gaussian_prior(precision={"w": fisher}, loc={"w": anchor}, select="w")
    prior = gaussian_product(gaussian_product(gaussian_prior(scale=0.5)), ewc)
    precision = fisher + 4
    want = stats.norm.logpdf(PARAMS["w"], fisher * anchor / precision, precision**-0.5).sum()
    want += stats.norm.logpdf(0.25, 0, 0.5)
    for got in (prior(PARAMS), jax.jit(lambda f, x: f(x))(prior, PARAMS)):
        assert got == pytest.approx(want, rel=1e-6)
    assert prior.normalized and prior.mask(PARAMS) == {"w": True, "b": True, "steps": False}
    flat = gaussian_prior(precision=0.0, loc=1.0)
    assert gaussian_product(flat, flat)(PARAMS) == 0
    with pytest.raises(TypeError, match="results of gaussian_prior"):
        gaussian_product(ewc, laplace_prior(rate=1.0))


@pytest.mark.parametrize(
    "make",
    [
        lambda w: gaussian_prior(scale=1.0, loc=w),
        lambda w: laplace_prior(scale=w),
        lambda w: jaxobj.prior_from(jaxobj.Normal(w, 1.0)),
    ],
)
def test_a_prior_outlives_the_donated_parameters_that_it_was_built_from(make):
    params = jnp.ones(3)
    prior = make(params)
    before = prior(jnp.zeros(3))
    jax.jit(lambda w: w + 1, donate_argnums=0)(params)
    assert params.is_deleted()
    assert prior(jnp.zeros(3)) == before


@pytest.mark.parametrize("setting", [{"scale": 1e7}, {"precision": 1e-6}])
def test_a_gaussian_prior_holds_weights_whose_squares_overflow(setting):
    prior, w = gaussian_prior(**setting), np.float32([3e20, -1e21])
    scale = setting.get("scale", 1e3)
    value, gradient = jax.jit(jax.value_and_grad(prior))(w)
    assert value == pytest.approx(stats.norm.logpdf(w.astype(float), 0, scale).sum(), rel=1e-6)
    np.testing.assert_allclose(gradient, -w / scale**2, rtol=1e-6)


def test_a_repr_is_the_call_that_builds_it_with_arrays_in_brief():
    prior = gaussian_prior(scale=0.5, loc=PARAMS, select="w") + laplace_prior(rate=np.ones(9))
    assert repr(prior) == (
        "gaussian_prior(scale=0.5, loc=<dict of 6 numbers>, select='w') "
        "+ laplace_prior(rate=float32[9])"
    )
    assert repr(jaxobj.l2_penalty(["a", "b"])) == "l2_penalty(select=['a', 'b'])"
