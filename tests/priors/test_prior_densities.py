"""The priors' values and gradients, against SciPy and mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import jaxobj
from jaxobj import elastic_net_prior, gaussian_prior, laplace_prior, prior_from

W = np.array([0.3, -1.7, 0.0, 2.5], np.float32)
SCALES = np.float32([1e-20, 1e-8, 0.3, 1.0, 1e8, 1e20])


def each(make, weights, *settings):
    """The log-density and all its gradients, for each row of the arguments."""
    function = jax.value_and_grad(lambda w, *x: make(*x)(w), range(1 + len(settings)))
    return jax.jit(jax.vmap(function))(weights, *settings)


def test_the_gaussian_prior_is_right_at_every_scale():
    w, s = SCALES[:, None] * W, SCALES.astype(float)
    value, (in_w, in_scale) = each(lambda s: gaussian_prior(scale=s), w, SCALES)
    np.testing.assert_allclose(value, stats.norm.logpdf(w, 0, s[:, None]).sum(1), rtol=1e-5)
    np.testing.assert_allclose(in_w, -W / s[:, None], rtol=1e-5)
    np.testing.assert_allclose(in_scale, (W**2 - 1).sum() / s, rtol=1e-5)


@pytest.mark.parametrize("scale", SCALES.tolist())
def test_a_gaussian_scale_known_while_tracing_is_as_accurate(scale):
    value, gradient = jax.jit(jax.value_and_grad(gaussian_prior(scale=scale)))(scale * W)
    np.testing.assert_allclose(value, stats.norm.logpdf(scale * W, 0, scale).sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient, -W / scale, rtol=1e-5)


def test_the_gaussian_prior_is_right_at_every_precision():
    p = SCALES.astype(float)
    w = np.float32(W / np.sqrt(p)[:, None])
    value, (in_w, in_precision) = each(lambda p: gaussian_prior(precision=p), w, SCALES)
    np.testing.assert_allclose(value, stats.norm.logpdf(w, 0, p[:, None] ** -0.5).sum(1), rtol=1e-5)
    np.testing.assert_allclose(in_w, -w * p[:, None], rtol=1e-5)
    np.testing.assert_allclose(in_precision, (1 - W**2).sum() / (2 * p), rtol=1e-5)


@pytest.mark.parametrize(("name", "power"), [("scale", 1), ("rate", -1)])
def test_the_laplace_prior_is_right_at_every_scale(name, power):
    s = SCALES.astype(float)[:, None] ** power
    w = np.float32(s * W)
    value, (in_w, in_setting) = each(lambda x: laplace_prior(**{name: x}), w, SCALES)
    np.testing.assert_allclose(value, stats.laplace.logpdf(w, 0, s).sum(1), rtol=1e-5)
    np.testing.assert_allclose(in_w, -np.sign(W) / s, rtol=1e-5)
    np.testing.assert_allclose(in_setting, power * (abs(W) - 1).sum() / SCALES, rtol=1e-5)


def elastic_moments(rate, precision):
    """The normaliser, E|w| and E[w²], by quadrature."""
    rate, precision = mpmath.mpf(float(rate)), mpmath.mpf(float(precision))
    unit = 1 / (rate + mpmath.sqrt(precision))

    def moment(k):
        def integrand(u):
            return u**k * mpmath.exp(-rate * unit * u - precision * (unit * u) ** 2 / 2)

        return 2 * unit ** (k + 1) * mpmath.quad(integrand, [0, 1, 10, 100])

    total = moment(0)
    return float(total), float(moment(1) / total), float(moment(2) / total)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.slow
def test_the_elastic_net_is_normalised_from_gaussian_to_laplace(x64, dtype, tolerance):
    pairs = [(0, 2), (1, 1), (2.9, 1), (3.1, 1), (50, 1), (2, 0), (1e-10, 1e-20), (1e10, 1e20)]
    rate, precision = np.array([*pairs, (1e-20, 0), (1e20, 1), (1e-20, 1e20)], dtype).T
    total, mean, square = np.array(list(map(elastic_moments, rate, precision))).T
    w = (mean[:, None] * W).astype(dtype)
    value, (in_w, in_rate, in_precision) = each(
        lambda r, p: elastic_net_prior(rate=r, precision=p), w, rate, precision
    )
    assert value.dtype == dtype
    w = w.astype(float)
    l1, l2 = abs(w).sum(1), (w**2).sum(1) / 2
    want = -rate * l1 - precision * l2 - 4 * np.log(total)
    np.testing.assert_allclose(value, want, rtol=tolerance)
    want = -rate[:, None] * np.sign(w) - precision[:, None] * w
    np.testing.assert_allclose(in_w, want, rtol=tolerance)
    np.testing.assert_allclose(in_rate + l1, 4 * mean, rtol=10 * tolerance)
    held = (square > 1e-37) & (square < 1e37)  # float32 cannot hold the other gradients
    np.testing.assert_allclose((in_precision + l2)[held], 2 * square[held], rtol=10 * tolerance)


@pytest.mark.parametrize(
    ("make", "oracle"),
    [
        (lambda x: gaussian_prior(precision=x), stats.norm(0, 0.5)),
        (lambda x: laplace_prior(rate=x), stats.laplace(0, 0.25)),
        (lambda x: elastic_net_prior(rate=x, precision=0 * x), stats.laplace(0, 0.25)),
    ],
)
def test_entries_of_zero_precision_or_rate_are_flat(make, oracle):
    value, (in_w, in_setting) = each(make, W[None], np.float32([[4, 0, 4, 0]]))
    np.testing.assert_allclose(value, oracle.logpdf(W[::2]).sum(), rtol=1e-5)
    np.testing.assert_array_equal(in_w[0, 1::2], 0)
    assert np.isfinite(in_setting).all()


MAKERS = {
    "gaussian scale": lambda x: gaussian_prior(scale=x),
    "gaussian precision": lambda x: gaussian_prior(precision=x),
    "laplace scale": lambda x: laplace_prior(scale=x),
    "laplace rate": lambda x: laplace_prior(rate=x),
    "elastic rate": lambda x: elastic_net_prior(rate=x, precision=1.0),
    "elastic precision": lambda x: elastic_net_prior(rate=1.0, precision=x),
    "from a distribution": lambda x: prior_from(jaxobj.Normal(0.0, x)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
class TestEveryPrior:
    def test_an_invalid_scalar_raises(self, make):
        for bad in (-1.0, np.float32(-1), float("nan")):
            with pytest.raises(ValueError, match=r"must be (positive|non-negative)"):
                make(bad)

    def test_an_invalid_array_makes_the_value_and_gradient_nan(self, make):
        value, gradients = each(make, np.stack([W, W]), np.float32([-1, np.nan]))
        assert np.isnan(value).all()
        assert all(np.isnan(x).all() for x in gradients)

    def test_a_new_setting_does_not_recompile(self, make):
        traces = []
        call = jax.jit(lambda prior, w: traces.append(1) or prior(w))
        assert call(make(0.5), W) != call(make(2.0), W)
        assert len(traces) == 1
        np.testing.assert_allclose(jax.jit(make(2.0))(W), call(make(2.0), W), rtol=1e-6)

    def test_narrow_parameters_give_float32_even_under_x64(self, make, x64):
        params = {"w": jnp.asarray(W, jnp.bfloat16), "v": jnp.asarray(W), "b": 0.5}
        value, gradient = jax.eval_shape(jax.value_and_grad(make(0.5)), params)
        assert value.dtype == gradient["v"].dtype == jnp.float32
        assert gradient["w"].dtype == jnp.bfloat16


def test_settings_may_be_prefix_trees_of_the_parameters():
    params = {"layer": {"w": np.stack([W, -W]), "b": W}, "head": W}
    scale = {"layer": [1.0, 2.0, 3.0, 4.0], "head": 0.5}
    prior = gaussian_prior(
        scale={**scale, "layer": np.array(scale["layer"])}, loc=params | {"head": 1}
    )
    want = 3 * stats.norm.logpdf(0, 0, scale["layer"]).sum() + stats.norm.logpdf(W, 1, 0.5).sum()
    np.testing.assert_allclose(prior(params), want, rtol=1e-5)


def test_a_list_serves_as_a_setting_for_one_array():
    want = stats.norm.logpdf(W, [0, 1, 0, 1], [1, 2, 3, 4]).sum()
    prior = gaussian_prior(scale=[1, 2, 3, 4], loc=[0, 1, 0, 1])
    np.testing.assert_allclose(prior(W), want, rtol=1e-5)


def test_a_prior_can_be_differentiated_as_a_tree():
    gradient = jax.grad(lambda prior: prior(W))(gaussian_prior(scale=2.0, loc=1.0))
    np.testing.assert_allclose(gradient.loc, (W - 1).sum() / 4, rtol=1e-5)
    np.testing.assert_allclose(gradient.scale, ((W - 1) ** 2 / 8 - 0.5).sum(), rtol=1e-5)


def test_the_hessian_of_an_elastic_net_is_minus_its_precision():
    hessian = jax.jit(jax.hessian(elastic_net_prior(rate=1.0, precision=3.0)))(W)
    np.testing.assert_array_equal(hessian, -3 * np.eye(4))


def test_prior_from_takes_any_object_with_a_log_prob():
    class Cauchy:
        def log_prob(self, x):
            return jax.scipy.stats.cauchy.logpdf(x)

    call = jax.jit(lambda prior: prior({"w": W}))
    for distribution in (Cauchy(), jaxobj.StudentT(1.0, 0.0, 1.0)):
        want = stats.cauchy.logpdf(W).sum()
        np.testing.assert_allclose(call(prior_from(distribution)), want, rtol=1e-5)


def test_a_sum_of_priors_is_each_on_its_own_leaves():
    params = {"a": W, "b": W, "c": W}
    parts = gaussian_prior(scale=2.0, select="a"), laplace_prior(scale=2.0, select="b")
    want = (stats.norm.logpdf(W, 0, 2) + stats.laplace.logpdf(W, 0, 2)).sum()
    np.testing.assert_allclose(sum(parts)(params), want, rtol=1e-5)
    np.testing.assert_allclose((sum(parts) + (lambda p: p["c"][0]))(params), want + W[0], rtol=1e-5)
    assert sum(parts).mask(params) == {"a": True, "b": True, "c": False}


def test_the_penalties_are_half_the_squared_norm_and_the_one_norm():
    for penalty, value, grad in [
        (jaxobj.l2_penalty("w"), np.linalg.norm(W) ** 2 / 2, W),
        (jaxobj.l1_penalty("w"), np.linalg.norm(W, 1), np.sign(W)),
    ]:
        got, gradient = jax.jit(jax.value_and_grad(penalty))({"w": W, "b": 1.0})
        np.testing.assert_allclose(got, value, rtol=1e-6)
        np.testing.assert_array_equal(gradient["w"], grad)
        assert gradient["b"] == 0


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: gaussian_prior(), TypeError, "exactly one of scale= or precision="),
        (lambda: laplace_prior(scale=1, rate=1), TypeError, "exactly one of scale= or rate="),
        (lambda: gaussian_prior(scale=0), ValueError, "positive"),
        (lambda: gaussian_prior(scale="w"), TypeError, "text"),
        (lambda: gaussian_prior(scale=np.ones((4, 1)))(W), ValueError, "does not broadcast"),
        (lambda: gaussian_prior(scale={"a": 1})({"a": W, "b": W}), ValueError, "no entry.*'b'"),
        (lambda: gaussian_prior(scale={"z": 1})({"a": W}), ValueError, "entry at 'z'"),
        (lambda: (gaussian_prior(scale=1) + laplace_prior(rate=1))(W), ValueError, "twice"),
        (lambda: gaussian_prior(scale=1) + jaxobj.l1_penalty(), TypeError, "not a prior"),
        (lambda: prior_from(W), TypeError, "log_prob"),
        (lambda: prior_from(jaxobj.Normal(np.zeros((2, 4)), 1))(W), ValueError, "must broadcast"),
        (lambda: prior_from(jaxobj.Normal(np.zeros(4), 1))(0.5), ValueError, "must broadcast"),
        (lambda: setattr(gaussian_prior(scale=1), "scale", 2), AttributeError, "immutable"),
    ],
)
def test_a_mistaken_prior_is_refused_with_its_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
