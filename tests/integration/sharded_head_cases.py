"""The streamed head on four devices. `test_devices.py` runs these in a process of their own."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxobj
from jaxobj import Categorical, LinearCategorical, TopK
from tests.integration.sharded_cases import (
    COLLECTIVE,
    assert_same,
    make_mesh,
    normal,
    padded_labels,
    run_sharded,
)

BATCH, FEATURES, CLASSES = (8, 25), 6, 136
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
LABELS = padded_labels(*BATCH, classes=CLASSES)
LABELS[:2] = -100  # One device holds nothing but padding.
HIDDEN = np.where(LABELS[..., None] < 0, np.nan, normal(0, *BATCH, FEATURES))
ARGUMENTS = HIDDEN, normal(1, FEATURES, CLASSES), np.float32(0.3), LABELS


def streamed(hidden, kernel, bonus, y, count=None):
    def each(q, y):
        pair = jnp.stack([y, (y + 1) % CLASSES], -1)
        teacher = TopK(pair, CLASSES, probs=jnp.ones_like(pair))
        return jaxobj.kl_divergence(teacher, q) - bonus * jaxobj.entropy(q), q.mode

    head = LinearCategorical(hidden, kernel, tile_size=16)
    return jaxobj.streamed_mean(each, head, y, sample_weight=y >= 0, count=count, has_aux=True)


def plain(hidden, kernel, bonus, y):
    log_q = jax.nn.log_softmax(jnp.nan_to_num(hidden) @ kernel)
    p = (jax.nn.one_hot(y, CLASSES) + jax.nn.one_hot((y + 1) % CLASSES, CLASSES)) / 2
    values = ((bonus * jnp.exp(log_q) - p) * log_q).sum(-1) - jnp.log(2)
    return values.mean(where=y >= 0), log_q.argmax(-1) * (y >= 0)


def with_gradients(function):
    return jax.value_and_grad(function, (0, 1, 2), has_aux=True)


def collectives_outside_the_entry(function, mesh, specs, arguments=ARGUMENTS):
    """The largest array that a collective delivers inside a loop or a branch."""
    placed = [
        jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arguments, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        text = jax.jit(function).lower(*placed).compile().as_text().partition("\nENTRY")[0]
    shapes = (re.findall(r"\[([\d,]+)\]", result) for result, _ in COLLECTIVE.findall(text))
    return max((np.prod([*map(int, x.split(","))]) for found in shapes for x in found), default=1)


@KINDS
def test_tokens_stay_on_their_devices_and_the_kernels_gradient_is_reduced_once(kind):
    mesh, specs = make_mesh(kind, rows=4), (P("rows"), P(), P(), P("rows"))
    got, shapes = run_sharded(with_gradients(streamed), mesh, ARGUMENTS, specs)
    assert_same(got, with_gradients(plain)(*ARGUMENTS))
    assert {np.prod(shape) for shape in shapes} == {1, FEATURES * CLASSES}
    assert collectives_outside_the_entry(with_gradients(streamed), mesh, specs) == 1

    def each_token(hidden, kernel, _, y):
        return jnp.sin(jaxobj.entropy(LinearCategorical(hidden, kernel, tile_size=16))).sum()

    assert collectives_outside_the_entry(jax.grad(each_token, (0, 1)), mesh, specs) == 1


@KINDS
def test_rows_and_classes_may_both_be_sharded(kind):
    mesh = make_mesh(kind, rows=2, classes=2)
    specs = P("rows"), P(None, "classes"), P(), P("rows")
    got, shapes = run_sharded(with_gradients(streamed), mesh, ARGUMENTS, specs)
    assert_same(got, with_gradients(plain)(*ARGUMENTS))
    assert all(CLASSES not in shape for shape in shapes)


def test_pieces_add_up_under_shard_map():
    def piece(hidden, kernel, bonus, y):
        mean, modes = streamed(hidden, kernel, bonus, y, jax.lax.psum((y >= 0).sum(), "rows"))
        return jax.lax.psum(mean, "rows"), modes

    mesh, specs = make_mesh(AxisType.Explicit, rows=4), (P("rows"), P(), P(), P("rows"))
    split = jax.shard_map(piece, mesh=mesh, in_specs=specs, out_specs=(P(), P("rows")))
    got, _ = run_sharded(with_gradients(split), mesh, ARGUMENTS, specs)
    assert_same(got, with_gradients(plain)(*ARGUMENTS))
    assert collectives_outside_the_entry(with_gradients(split), mesh, specs) == 1


def test_idle_devices_cost_no_memory():
    def mib(function, *shapes):
        arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
        program = jax.jit(jax.value_and_grad(function)).lower(*arguments).compile()
        return program.memory_analysis().temp_size_in_bytes / 2**20

    def kl(z, t):
        return jaxobj.kl_divergence(Categorical(logits=t), Categorical(logits=z)).mean()

    def head(kernel, hidden):
        return jaxobj.nll(LinearCategorical(hidden, kernel), np.zeros(4096, int))

    assert jax.device_count() == 4
    assert mib(kl, (1024, 32768), (1024, 32768)) < 32  # Each input is 128 MiB.
    assert mib(head, (64, 32768), (4096, 64)) < 64


@KINDS
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_gradient_in_a_closed_over_scalar_that_is_not_on_the_mesh(kind, wrap):
    mesh, (hidden, kernel, _, y), bonus = make_mesh(kind, rows=4), ARGUMENTS, 0.3
    want = jax.grad(lambda bonus: plain(hidden, kernel, bonus, y)[0])(bonus)
    hidden, y = jax.device_put((hidden, y), NamedSharding(mesh, P("rows")))
    gradient = wrap(jax.grad(lambda bonus, hidden, y: streamed(hidden, kernel, bonus, y)[0]))
    with jax.set_mesh(mesh):
        assert_same(gradient(bonus, hidden, y), want)
