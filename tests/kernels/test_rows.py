"""The row kernels at sizes that reach their tiles, and their GPU forms, against NumPy's float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mp
from scipy import special

import jaxobj
from benchmarks.accuracy import oracles
from jaxobj import Categorical, LinearCategorical, OneHot, cross_entropy, entropy, kl_divergence
from jaxobj._kernels import reductions
from jaxobj._kernels.exponential import exp_of_nonpositive
from jaxobj._kernels.simplex import Logits, Probs

RNG = np.random.default_rng(0)


def measures(z, t, y, where):
    q, p = Categorical(logits=z, where=where), Categorical(logits=t, where=where)
    return {
        "label": -q.log_prob(y),
        "smoothed": cross_entropy(OneHot(y, z.shape[-1], smoothing=0.125, where=where), q),
        "entropy": entropy(q),
        "kl": kl_divergence(p, q),
        "soft": cross_entropy(Categorical(probs=jnp.abs(t), where=where), q),
        "normalizer": q.log_normalizer,
    }


def exact_measures(z, t, y, where):
    """Each value, with its gradient in z."""
    z, t = np.asarray(z, float), np.asarray(t, float)
    log_q, log_p = (
        np.where(where, special.log_softmax(np.where(where, x, -np.inf), -1), 0) for x in (z, t)
    )
    q, p, hot = np.exp(log_q) * where, np.exp(log_p) * where, np.arange(z.shape[-1]) == y[..., None]

    def against(target):
        target = target / target.sum(-1, keepdims=True)
        return -(target * log_q).sum(-1), q - target

    own = against(q)[0]
    return {
        "label": against(hot),
        "smoothed": against(7 * hot + where / where.sum(-1, keepdims=True)),
        "entropy": (own, -q * (log_q + own[..., None])),
        "kl": ((p * (log_p - log_q)).sum(-1), q - p),
        "soft": against(np.abs(t) * where),
        "normalizer": (special.logsumexp(z, -1, b=where), q),
    }, p * (log_p - log_q - (p * (log_p - log_q)).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("shape", "masks", "dtype"),
    [
        ((5, 17, 50257), (1, 1), "float32"),
        ((3, 1409, 1001), (3, 1), "bfloat16"),
        pytest.param((29, 151_936), (29,), "float32", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_tiled_rows_are_accurate_whether_close_or_far(shape, masks, dtype):
    z = 3 * RNG.normal(size=shape)
    z[..., ::5, 0] += 25  # confident rows
    t = z + RNG.normal(size=shape) * 10 ** RNG.uniform(
        -3 if dtype == "float32" else -1, 1, (*shape[:-1], 1)
    )
    z, t = jnp.asarray(z, dtype), jnp.asarray(t, dtype)
    y = RNG.integers(2, size=shape[:-1], dtype=np.int32)
    where = RNG.random((*masks, shape[-1])) < 0.9
    where[..., :2] = True

    def of(name, argnum=0):
        def total(*x):
            return (values := measures(*x, y, where)[name]).sum(), values

        return jax.jit(jax.grad(total, argnum, has_aux=True))(z, t)

    def assert_gradient(got, want):
        # Rows whose gradient is below 1e-11 are beyond the float64 formulas.
        size = np.maximum(np.abs(want).max(-1), 1e-11)
        assert got.dtype == dtype
        assert (np.abs(np.asarray(got, float) - want).max(-1) / size).max() < (
            1e-4 if dtype == "float32" else 2**-8
        )

    want, in_p = exact_measures(z, t, y, where)
    for name, (values, gradient) in want.items():
        got_gradient, got = of(name)
        np.testing.assert_allclose(got, values, rtol=1e-5, atol=1e-15, err_msg=name)
        assert_gradient(got_gradient, gradient)
    assert_gradient(of("kl", 1)[0], in_p)


@pytest.mark.parametrize("size", [1.0, 1e-3])
@pytest.mark.parametrize("moved", ["top", "other", "all"])
def test_rows_that_differ_by_a_unit_of_rounding_have_an_accurate_kl(moved, size):
    t = np.float32(size * RNG.normal(size=1500))
    chosen = {"top": t == t.max(), "other": t == np.sort(t)[-9], "all": RNG.random(1500) < 0.5}
    z = np.where(chosen[moved], np.nextafter(t, np.float32(np.inf)), t)
    value, gradient = jax.jit(
        jax.value_and_grad(lambda z: kl_divergence(*(Categorical(logits=x) for x in (t, z))))
    )(z)
    with mp.workdps(60):
        p, q = (oracles.softmax([mp.mpf(float(v)) for v in x]) for x in (t, z))
        want, gap = float(oracles.kl(p, q)), np.float64(np.subtract(q, p))
    np.testing.assert_allclose(value, want, rtol=1e-5)
    np.testing.assert_allclose(gradient, gap, rtol=0, atol=1e-4 * np.abs(gap).max())


@pytest.mark.parametrize("size", [1.0, 3e-8, 3e37])
def test_soft_labels_close_to_a_confident_or_flat_row_have_an_accurate_gradient(size):
    z = np.float32([[20, 0, -1], [1e-4, 0, -1e-4]])
    probs = np.float32(size * np.exp([[0, -20.5, -21.25], [0, -1.5e-4, -2.25e-4]]))

    def total(z, probs):
        return (
            values := cross_entropy(Categorical(probs=probs), Categorical(logits=z))
        ).sum(), values

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(z, probs)
    for i in range(2):
        with mp.workdps(60):
            p = oracles.normalize([mp.mpf(float(v)) for v in probs[i]])
            q = oracles.softmax([mp.mpf(float(v)) for v in z[i]])
            want, gap = float(oracles.cross_entropy(p, q)), np.float64(np.subtract(q, p))
        np.testing.assert_allclose(values[i], want, rtol=1e-5)
        np.testing.assert_allclose(gradient[i], gap, rtol=0, atol=1e-5 * np.abs(gap).max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_kernels_exponential_is_within_two_units_of_rounding(dtype):
    info = np.finfo(dtype)
    x = dtype(-np.geomspace(1e-10, -np.log(info.tiny / info.eps), 2000))
    with jax.enable_x64(dtype is np.float64):
        got = np.asarray(exp_of_nonpositive(x))
        edges = exp_of_nonpositive(dtype([0, 1.01 * np.log(info.tiny), info.min, -np.inf, np.nan]))
    with mp.workdps(30):
        errors = [float(float(y) / mp.exp(float(v)) - 1) for v, y in zip(x, got, strict=True)]
    assert np.abs(errors).max() < 2 * info.eps
    np.testing.assert_array_equal(edges, [1, 0, 0, 0, np.nan])


@pytest.mark.parametrize("form", [Logits, Probs])
def test_the_one_pass_reductions_find_the_top_and_the_total(form):
    z, t = np.float32(5 * RNG.normal(size=(2, 6, 301)))
    z[0], z[1, 3:], z[2, :9], z[3, 7] = -np.inf, -np.inf, 40, np.nan
    z[4] = np.sort(z[4])
    invalid = reductions.running_scale_without(Probs(jnp.array([[1.0, -1.0]])), np.int32([[1]]))
    assert np.isnan(invalid).all()
    p, q = (form(jnp.asarray(x if form is Logits else np.exp(x))) for x in (z, t))
    labels = np.int32([[0], [1], [2], [3], [300], [z[5].argmax()]])
    top = np.maximum(z.max(-1, keepdims=True), -1e30).astype(float)
    weights = np.exp(z - top)
    others = np.where(np.arange(301) == labels, 0 * weights, weights).sum(-1)
    np.testing.assert_allclose(
        reductions.running_scale_without(p, labels).total[:, 0], others, 1e-5
    )
    own, other, pivot = reductions.running_scales(p, q)
    np.testing.assert_allclose(own.total[:, 0], weights.sum(-1), rtol=1e-5)
    np.testing.assert_array_equal(other.top[:, 0], q.values.max(-1))
    rows = np.array([1, 2, 4, 5])
    np.testing.assert_array_equal(
        pivot[rows, 0], np.where(z == top, q.values, -np.inf).max(-1)[rows]
    )
    sums = reductions.joint_sums(jnp.asarray(t), jnp.abs(t))
    np.testing.assert_allclose(np.hstack(sums), np.c_[t.sum(-1), abs(t).sum(-1)], 1e-5, 1e-4)


@pytest.mark.parametrize(("classes", "rows"), [(3, ()), (5000, (2,))])
def test_a_million_labels_of_one_row_have_the_gradient_of_their_frequencies(classes, rows):
    z = np.float32(RNG.normal(size=(*rows, classes)))
    y = np.where(np.arange(10**6) % 4, 1, RNG.integers(classes, size=(*rows, 10**6))).T
    got = jax.jit(jax.grad(lambda z, y: jaxobj.nll(Categorical(logits=z), y)))(z, y)
    counts = np.apply_along_axis(np.bincount, 0, y, minlength=classes).T
    want = (special.softmax(z.astype(float), -1) * len(y) - counts) / y.size
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def total(z, t):
    y = jnp.zeros(z.shape[:-1], int)
    return sum(x.sum() for x in measures(z, t, y, None).values())


def lowered(function, platform, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    export = jax.export.export(jax.jit(jax.value_and_grad(function, (0, 1))), platforms=[platform])
    return export(*arguments).mlir_module()


def test_the_tile_loop_follows_the_lowering_target():
    for platform in ("cpu", "cuda", "tpu"):
        program = lowered(total, platform, (512, 50257), (512, 50257))
        assert ("stablehlo.while" in program) == (platform == "cpu")


@pytest.mark.slow
def test_wide_rows_and_heads_export_with_a_symbolic_batch():
    def head_loss(hidden, kernel):
        head, y = LinearCategorical(hidden, kernel), jnp.zeros(hidden.shape[:-1], int)
        return jaxobj.nll(head, y, sample_weight=y + 1) + entropy(head).mean()

    (batch,) = jax.export.symbolic_shape("batch")
    assert re.search(r"\?x50257", lowered(total, "cuda", (batch, 50257), (batch, 50257)))
    shapes = [jax.ShapeDtypeStruct(x, "float32") for x in ((batch, 7, 4), (4, 9000))]
    program = jax.export.export(jax.jit(jax.grad(head_loss)), platforms=["cpu", "cuda"])(*shapes)
    x = np.float32(RNG.normal(size=(41, 7, 4))), np.float32(RNG.normal(size=(4, 9000)))
    np.testing.assert_allclose(program.call(*x), jax.jit(jax.grad(head_loss))(*x), 1e-4, 1e-7)
