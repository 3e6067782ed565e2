"""The linear head's results for each token, against plain float64 formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj
from jaxobj import Categorical, LinearCategorical, OneHot

BATCH, FEATURES, CLASSES = (3, 47), 5, 8209
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


PARAMS = {"hidden": normal(*BATCH, FEATURES), "kernel": normal(FEATURES, CLASSES)}
FULL = PARAMS | {"bias": normal(CLASSES), "soft_cap": np.float32(4)}
TEACHER = {"hidden": normal(*BATCH, 3), "kernel": normal(3, CLASSES)}
LABELS = RNG.integers(CLASSES - 9, size=BATCH, dtype=np.int32)
KEPT = RNG.random(BATCH) < 0.7
PADDED = np.where(KEPT, LABELS, -100)
EQUAL, UNEQUAL = np.float32(KEPT), np.float32(KEPT * RNG.random(BATCH))
SHARED_MASK = np.arange(CLASSES) < CLASSES - 9
TOKEN_MASK = (RNG.random((*BATCH, CLASSES)) < 0.5) | (np.arange(CLASSES) == LABELS[..., None])


def measure(name, q, p, labels, where):
    if name == "log_prob":
        return -q.log_prob(labels)
    if name == "smoothed":
        return jaxobj.cross_entropy(OneHot(labels, q.num_classes, smoothing=0.1, where=where), q)
    return jaxobj.entropy(q) if name == "entropy" else jaxobj.kl_divergence(p, q)


def plain_measure(name, z, t, labels, where):
    where = jnp.broadcast_to(True if where is None else where, z.shape)
    log_q, log_p = (jnp.where(where, jax.nn.log_softmax(x, where=where), 0) for x in (z, t))
    hot = jax.nn.one_hot(labels, z.shape[-1])
    terms = {
        "log_prob": -hot * log_q,
        "smoothed": -(0.9 * hot + 0.1 * where / where.sum(-1, keepdims=True)) * log_q,
        "entropy": -jnp.exp(log_q) * log_q,
        "kl": jnp.exp(log_p) * (log_p - log_q),
    }
    return terms[name].sum(-1)


def plain_logits(hidden, kernel, bias=None, soft_cap=None):
    logits = hidden @ kernel + (0 if bias is None else bias[None, None])
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def head_loss(params, teacher, weights, where=None, name="log_prob"):
    q, p = (LinearCategorical(**x, where=where) for x in (params, teacher))
    values = measure(name, q, p, PADDED, where)
    return jaxobj.weighted_mean(values, sample_weight=weights, count=100)


def plain_loss(params, teacher, weights, where=None, name="log_prob"):
    values = plain_measure(name, plain_logits(**params), plain_logits(**teacher), LABELS, where)
    return (weights * values).sum() / 100


def in_float64(function, *arguments):
    with jax.enable_x64(True):
        wide = jax.tree.map(
            lambda x: np.asarray(x, float) if jnp.issubdtype(x.dtype, jnp.floating) else x,
            arguments,
        )
        return jax.device_get(function(*wide))


def assert_same(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), b, rtol=0, atol=tolerance * abs(b).max())


def test_the_tokens_fill_more_than_one_tile_and_no_whole_number():
    assert np.prod(BATCH) > LinearCategorical(**PARAMS)._tokens_to_a_tile()
    assert np.prod(BATCH) % 2


@pytest.mark.parametrize(
    ("name", "params", "where"),
    [
        ("log_prob", PARAMS, None),
        ("log_prob", FULL, TOKEN_MASK),
        ("smoothed", FULL, SHARED_MASK),
        ("entropy", FULL, SHARED_MASK),
        ("kl", FULL, SHARED_MASK),
    ],
)
def test_values_and_gradients_match_under_equal_and_unequal_weights(name, params, where):
    ours, plain = (
        jax.jit(jax.value_and_grad(functools.partial(loss, name=name), (0, 1)))
        for loss in (head_loss, plain_loss)
    )
    for weights in (EQUAL, UNEQUAL, 0 * EQUAL):
        arguments = params, TEACHER, weights, where
        assert_same(ours(*arguments), in_float64(plain, *arguments))


def test_each_token_gets_its_own_value_and_bad_labels_their_edge():
    labels = LABELS.astype(np.float32)
    labels[0, :4] = -100, CLASSES, 0.5, np.nan
    z = in_float64(lambda x: plain_logits(**x), FULL)
    want = -in_float64(lambda z: plain_measure("log_prob", z, z, LABELS, None), z)
    want[0, :4] = -np.inf, -np.inf, -np.inf, np.nan
    np.testing.assert_allclose(LinearCategorical(**FULL).log_prob(labels), want, rtol=1e-5)


PLAIN = jax.jit(jax.value_and_grad(plain_loss))


def masked_nll(params, labels=LABELS, kept=KEPT):
    return jaxobj.nll(LinearCategorical(**params), labels, sample_weight=kept, count=100)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(jax.checkpoint(f))])
def test_nll_drops_masked_tokens_eagerly_and_when_rematerialised(wrap):
    got = jax.value_and_grad(wrap(masked_nll))(PARAMS)
    assert_same(got, in_float64(PLAIN, PARAMS, TEACHER, EQUAL))


def test_bfloat16_accumulates_in_float32():
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    value, gradient = jax.jit(jax.value_and_grad(masked_nll))(params)
    want = in_float64(PLAIN, params, TEACHER, EQUAL)
    assert value.dtype == jnp.float32
    assert {x.dtype for x in gradient.values()} == {jnp.dtype(jnp.bfloat16)}
    assert_same(value, want[0])
    assert_same(gradient, want[1], tolerance=2**-7)  # the spacing of bfloat16


def test_float64_is_held_to_twelve_digits_and_float32_stays(x64):
    got = in_float64(jax.jit(jax.value_and_grad(masked_nll)), PARAMS)
    assert_same(got, in_float64(PLAIN, PARAMS, TEACHER, EQUAL), tolerance=1e-12)
    found = jax.eval_shape(jax.value_and_grad(masked_nll), PARAMS | {"soft_cap": 4.0})
    assert found[0].dtype == jnp.float32


def test_vmap_mixes_equal_and_unequal_weights():
    mapped = jax.jit(jax.vmap(jax.value_and_grad(head_loss), (None, None, 0)))
    got = mapped(PARAMS, TEACHER, np.stack([EQUAL, UNEQUAL]))
    for i, weights in enumerate((EQUAL, UNEQUAL)):
        want = in_float64(PLAIN, PARAMS, TEACHER, weights)
        assert_same(jax.tree.map(lambda x, i=i: x[i], got), want)


def test_a_gradient_through_scan_adds_up_the_steps():
    def total(params):
        pieces = np.stack([EQUAL, UNEQUAL])
        return jax.lax.map(lambda weights: head_loss(params, TEACHER, weights), pieces).sum()

    want = in_float64(PLAIN, PARAMS, TEACHER, EQUAL + UNEQUAL)
    assert_same(jax.jit(jax.value_and_grad(total))(PARAMS), want)


def test_forward_over_reverse_gives_hessian_vector_products():
    def product(loss):
        return jax.jit(lambda x, v, *rest: jax.jvp(lambda x: jax.grad(loss)(x, *rest), (x,), (v,)))

    ours, plain = product(head_loss), product(plain_loss)
    direction = jax.tree.map(lambda x: normal(*x.shape), PARAMS)
    for weights in (EQUAL, UNEQUAL):
        arguments = PARAMS, direction, TEACHER, weights
        assert_same(ours(*arguments), in_float64(plain, *arguments))


def test_a_head_pairs_with_stored_logits_on_either_side():
    t = normal(*BATCH, CLASSES)

    def ours(params, t):
        q, p = LinearCategorical(**params), Categorical(logits=t)
        return jaxobj.kl_divergence(p, q), jaxobj.kl_divergence(q, p)

    def plain(params, t):
        z = plain_logits(**params)
        return plain_measure("kl", z, t, LABELS, None), plain_measure("kl", t, z, LABELS, None)

    assert_same(jax.jit(ours)(PARAMS, t), in_float64(jax.jit(plain), PARAMS, t))


def test_temporary_memory_is_flat_in_the_tokens():
    def memory(tokens):
        shape = jax.ShapeDtypeStruct
        params = {"hidden": shape((tokens, 64), "f4"), "kernel": shape((64, 32768), "f4")}
        function = jax.jit(jax.value_and_grad(masked_nll))
        program = function.lower(params, shape((tokens,), "i4"), shape((tokens,), bool)).compile()
        return program.memory_analysis().temp_size_in_bytes

    few, many = memory(4000), memory(40_000)
    assert many < 1.05 * few
    assert few < 4000 * 32768 * 4 / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": PARAMS["kernel"].T}, r"pass its \.T"),
        ({"bias": np.zeros(3)}, "one for each class"),
        ({"soft_cap": 0.0}, "positive"),
        ({"soft_cap": np.ones(2)}, "one number"),
        ({"where": KEPT}, "sample_weight"),
    ],
)
def test_a_mistaken_head_is_refused_with_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        LinearCategorical(**PARAMS | change)
