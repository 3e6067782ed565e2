"""`streamed_mean` against the same functions of stored logits, written with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxobj
from jaxobj import Categorical, LinearCategorical, TopK, streamed_mean
from jaxobj._core.programs import equations

BATCH, FEATURES, CLASSES, TILE = (3, 23), 5, 37, 16
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


HIDDEN, KERNEL, TEACHER = normal(*BATCH, FEATURES), *normal(2, FEATURES, CLASSES)
LABELS = RNG.integers(CLASSES, size=BATCH, dtype=np.int32)
KEPT = RNG.random(BATCH) < 0.5
WEIGHTS = np.float32(KEPT * RNG.random(BATCH))
OLD, ADVANTAGE = normal(*BATCH) - 4, normal(BATCH[0], 1)


def head(hidden=HIDDEN, kernel=KERNEL, **options):
    return LinearCategorical(hidden, kernel, tile_size=TILE, **options)


def assert_same(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), equal_nan=False)


def policy(hidden, kernel, weights, bonus, advantage, old=OLD, labels=LABELS):
    def each(q, labels, old, advantage):
        ratio, entropy = jnp.exp(q.log_prob(labels) - old), jaxobj.entropy(q)
        values = 1e-2 * q.log_normalizer**2 - advantage * ratio - bonus * entropy
        return values, {"entropy": entropy, "mode": q.mode}

    arguments = head(hidden, kernel), labels, old, advantage
    return streamed_mean(each, *arguments, sample_weight=weights, has_aux=True)


def plain_policy(hidden, kernel, weights, bonus, advantage):
    z = hidden @ kernel
    log_q = jax.nn.log_softmax(z)
    ratio = jnp.exp(jnp.take_along_axis(log_q, LABELS[..., None], -1)[..., 0] - OLD)
    entropy = -(jnp.exp(log_q) * log_q).sum(-1)
    values = 1e-2 * jax.nn.logsumexp(z, -1) ** 2 - advantage * ratio - bonus * entropy
    aux = {"entropy": entropy * (weights != 0), "mode": z.argmax(-1) * (weights != 0)}
    return (weights * values).sum() / weights.sum(), aux


ARGUMENTS = HIDDEN, KERNEL, WEIGHTS, np.float32(0.3), ADVANTAGE


def both(function, argnums=(0, 1, 3, 4)):
    return jax.value_and_grad(function, argnums, has_aux=True)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_any_function_and_weights_give_the_dense_value_aux_and_gradients(wrap):
    assert_same(wrap(both(policy))(*ARGUMENTS), both(plain_policy)(*ARGUMENTS))


def test_padding_is_never_read_and_a_batch_of_it_gives_zero():
    hidden, old = np.where(KEPT[..., None], HIDDEN, np.nan), np.where(KEPT, OLD, np.nan)
    ours, padding = jax.jit(both(policy)), (old, np.where(KEPT, LABELS, -100))
    assert_same(ours(hidden, *ARGUMENTS[1:], *padding), both(plain_policy)(*ARGUMENTS))
    for x in jax.tree.leaves(ours(hidden, KERNEL, 0 * WEIGHTS, *ARGUMENTS[3:], *padding)):
        np.testing.assert_array_equal(x, 0)


def test_only_the_tiles_that_hold_weight_are_computed():
    tiles = []

    def each(q, labels):
        jax.debug.callback(lambda: tiles.append(1))
        return -q.log_prob(labels)

    kept = (np.arange(LABELS.size) % 4 == 0).reshape(BATCH)  # 18 tokens, in tiles of 14
    jax.block_until_ready(
        jax.jit(lambda: streamed_mean(each, head(), LABELS, sample_weight=kept))()
    )
    jax.effects_barrier()
    assert len(tiles) == 2


def in_weights(function):
    def kernel_gradient(weights):
        return jax.grad(lambda k: function(HIDDEN, k, weights, *ARGUMENTS[3:])[0])(KERNEL)

    return lambda weights: jax.jvp(kernel_gradient, (weights,), (OLD,))[1]


def test_derivatives_in_the_weights_are_right_at_equal_and_zero_weights():
    ours = jax.jit(
        lambda w: (in_weights(policy)(w), both(policy, 2)(*ARGUMENTS[:2], w, *ARGUMENTS[3:]))
    )
    for weights in (np.ones(BATCH, np.float32), WEIGHTS):
        first = both(plain_policy, 2)(*ARGUMENTS[:2], weights, *ARGUMENTS[3:])
        assert_same(ours(weights), (in_weights(plain_policy)(weights), first))


def masked_nll(hidden, kernel, weights=WEIGHTS):
    return jaxobj.nll(head(hidden, kernel), LABELS, sample_weight=weights)


def plain_nll(hidden, kernel, weights=WEIGHTS):
    log_q = jax.nn.log_softmax(hidden.astype("float32") @ kernel.astype("float32"))
    return (
        -(weights * jnp.take_along_axis(log_q, LABELS[..., None], -1)[..., 0]).sum() / weights.sum()
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-6)])
@pytest.mark.slow
def test_every_mode_and_second_derivatives(dtype, tolerance):
    def derivatives(loss, *x):
        def size(*x):
            return sum(jnp.square(g.astype("float32")).sum() for g in jax.grad(loss, (0, 1))(*x))

        products = jax.jvp(jax.grad(loss, (0, 1)), x, x)[1]
        return jax.jvp(loss, x, x), products, jax.grad(size, (0, 1))(*x)

    x, run = (
        [jnp.asarray(a, dtype) for a in (HIDDEN, KERNEL)],
        jax.jit(derivatives, static_argnums=0),
    )
    assert_same(run(masked_nll, *x), run(plain_nll, *x), tolerance)


def test_vmap_over_masks():
    masks = np.stack([WEIGHTS, 1 - np.float32(KEPT)])
    got, want = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1)), (None, None, 0)))(HIDDEN, KERNEL, masks)
        for f in (masked_nll, plain_nll)
    )
    assert_same(got, want)


def test_float16_gradients_survive_until_the_loss_scale_reaches_them():
    def scaled(loss, **options):
        return jax.jit(jax.grad(lambda *x: 2.0**30 * loss(*x, **options), (0, 1)))

    x = [jnp.asarray(a, "float16") for a in (HIDDEN, KERNEL)]
    got = scaled(lambda h, k: jaxobj.nll(head(h, k), LABELS, count=2.0**30))(*x)
    want = jax.grad(lambda *x: LABELS.size * plain_nll(*x, np.ones(BATCH)), (0, 1))(*x)
    assert_same(got, want, 2**-10)


def products(function, *arguments):
    from jax.interpreters.partial_eval import dce_jaxpr

    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    jaxpr = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]
    return [x for x in equations(jaxpr) if x.primitive.name == "dot_general"]


def distil(hidden, kernel):
    teacher = head(jax.lax.stop_gradient(hidden), TEACHER)
    return streamed_mean(jaxobj.kl_divergence, teacher, head(hidden, kernel), sample_weight=KEPT)


def top_k(hidden, kernel):
    logits, indices = jax.lax.top_k(normal(*BATCH, CLASSES), 8)
    teacher = TopK(indices, CLASSES, logits=logits)
    return streamed_mean(jaxobj.kl_divergence, teacher, head(hidden, kernel))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("loss", "argnums", "count"),
    [
        (masked_nll, (0, 1), 3),
        (masked_nll, 0, 2),
        (lambda *x: policy(*x, *ARGUMENTS[2:])[0], (0, 1), 3),
        (distil, (0, 1), 4),
        (top_k, (0, 1), 3),
        (lambda *x: jnp.sin(head(*x).log_prob(LABELS).sum(-1)).sum(), (0, 1), 4),
    ],
    ids=["nll", "frozen kernel", "policy", "teacher", "top-k", "each token"],
)
def test_the_number_of_matrix_products(loss, argnums, count, dtype):
    x = [jnp.asarray(a, dtype) for a in (HIDDEN, KERNEL)]
    assert len(products(jax.value_and_grad(loss, argnums), *x)) == count


@pytest.mark.parametrize("loss", [masked_nll, lambda *x: head(*x).log_prob(LABELS).sum()])
def test_every_product_follows_a_precision_set_inside_the_loss(loss):
    def precise(*x):
        with jax.default_matmul_precision("highest"):
            return loss(*x)

    found = products(jax.grad(precise, (0, 1)), HIDDEN, KERNEL)
    assert {x.params["precision"] for x in found} == {(jax.lax.Precision.HIGHEST,) * 2}


def test_a_nan_cotangent_at_a_dead_token_gives_it_no_gradient():
    labels = np.where(KEPT, LABELS, -100)

    def k3(q):
        d = -10 - q.log_prob(labels)
        return jaxobj.weighted_mean(jnp.exp(d) - d - 1, sample_weight=KEPT)

    got = jax.jit(jax.grad(lambda h: k3(head(h))))(HIDDEN)
    np.testing.assert_array_equal(got[~KEPT], 0)
    assert_same(got, jax.jit(jax.grad(lambda h: k3(Categorical(logits=h @ KERNEL))))(HIDDEN))


def test_masks_for_each_sequence_lists_and_pandas_serve():
    where = RNG.random((BATCH[0], 1, CLASSES)) < 0.5
    z = np.where(where, HIDDEN @ KERNEL, -np.inf)
    got = streamed_mean(
        lambda q: q.log_normalizer, head(where=where), sample_weight=[[1], [0], [3]]
    )
    assert_same(got, special.logsumexp(z, -1).mean(-1) @ [0.25, 0, 0.75])
    np.testing.assert_array_equal(head(where=where).mode, z.argmax(-1))

    got = streamed_mean(
        lambda q, y, c: c * q.log_prob(y), head(HIDDEN[0]), pd.Series(LABELS[0]), -2
    )
    log_q = special.log_softmax(HIDDEN[0] @ KERNEL, -1)
    assert_same(got, -2 * log_q[np.arange(BATCH[1]), LABELS[0]].mean())


@pytest.mark.parametrize("shape", [(), (1,)])
def test_an_eager_call_sees_a_captured_value_as_it_is_now(shape):
    factor = np.ones(shape)

    def each(q):
        return factor * q.log_normalizer

    first = streamed_mean(each, head())
    factor[...] = 3
    assert_same(streamed_mean(each, head()), 3 * first)


def test_stored_logits_give_what_a_head_does():
    def run(q):
        return streamed_mean(
            lambda q: (jaxobj.entropy(q), q.mode), q, sample_weight=WEIGHTS, has_aux=True
        )

    assert_same(run(Categorical(logits=HIDDEN @ KERNEL)), run(head()))


def test_one_token_no_tokens_and_heads_out_of_vmap():
    log_q = special.log_softmax(HIDDEN @ KERNEL, -1)
    assert_same(jaxobj.nll(head(HIDDEN[0, 0]), 3), -log_q[0, 0, 3])
    assert_same(jaxobj.nll(head(HIDDEN[0, 0]), [3, 4]), -log_q[0, 0, 3:5].mean())
    assert jaxobj.nll(head(HIDDEN[:0]), LABELS[:0]) == 0
    kernels = np.stack([KERNEL, TEACHER, -KERNEL])
    log_q = special.log_softmax(HIDDEN @ kernels, -1)
    want = np.take_along_axis(log_q, LABELS[..., None], -1)[..., 0]
    assert_same(jax.vmap(head)(HIDDEN, kernels).log_prob(LABELS), want)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda q, x: x, (head(), np.ones(CLASSES)), r"arguments\[1\] has shape.*close over it"),
        (lambda q, x: x, (head(), np.ones(BATCH[0])), r"x\[:, None\]"),
        (lambda q: q.log_normalizer.mean(), (head(),), "an entry for each token"),
        (lambda q: (q.log_normalizer, q.mode), (head(),), "has_aux=True"),
    ],
)
def test_mistakes_are_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        streamed_mean(function, *arguments)


def test_labels_that_are_closed_over_are_refused():
    labels, q = jnp.array([0, 1]), LinearCategorical(np.eye(2), 5 * np.eye(2))
    with pytest.raises(ValueError, match="among the arguments"):
        streamed_mean(lambda q: -q.log_prob(labels), q, sample_weight=[0, 1])


RARE = (np.arange(LABELS.size) == 40).reshape(BATCH)


@pytest.mark.parametrize(
    ("change", "advantage"),
    [
        (lambda a: a - a.mean(), ADVANTAGE),
        (lambda a: a - a.mean(), RARE),
        (lambda a: a - a.max(), 0 * OLD),
        (jnp.cumsum, OLD),
        (lambda a: a / len(a), OLD),
        (lambda a: jnp.asarray(OLD).ravel()[: len(a)], OLD),
        (lambda a: jax.random.bernoulli(jax.random.key(0), 0.999, a.shape), OLD),
    ],
    ids=["centred", "a rare reward", "zeros", "causal", "by size", "closed over", "a closed key"],
)
@pytest.mark.slow
def test_a_function_that_couples_its_tokens_is_refused(change, advantage):
    def each(q, labels, advantage):
        return change(advantage) * q.log_prob(labels)

    with pytest.raises(ValueError, match="treat its tokens independently"):
        streamed_mean(each, head(kernel=0 * KERNEL), LABELS, advantage, sample_weight=KEPT | RARE)


@pytest.mark.slow
def test_a_coupling_that_needs_two_different_heads_is_refused():
    def each(teacher, student):
        return (kl := jaxobj.kl_divergence(teacher, student)) / kl.mean()

    with pytest.raises(ValueError, match="treat its tokens independently"):
        streamed_mean(each, head(kernel=TEACHER), head())


def test_under_jit_a_coupling_gives_nan_even_through_a_factor_of_zero():
    def loss(factor):
        return streamed_mean(lambda q, a: factor * (a - a.mean()) * q.log_normalizer, head(), OLD)

    assert np.isnan(jax.jit(jax.value_and_grad(loss))(0.0)).all()


@pytest.mark.slow
def test_each_tile_gets_its_own_key_and_is_still_checked():
    def draws(q, key):
        return q.log_normalizer, q.sample(key)

    q, key = head(np.zeros((256, 1)), np.zeros((1, 50_257))), jax.random.key(0)
    assert len(np.unique(streamed_mean(draws, q, key, has_aux=True)[1])) > 250
    with pytest.raises(ValueError, match="independently"):
        streamed_mean(lambda q, key: jnp.cumsum(q.sample(key)), head(), key)
