"""Tests that need four devices. `test_devices.py` runs them in a process of their own."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxobj
from jaxobj import Categorical, LinearCategorical, OneHot, fit
from tests.families import families, row_losses

ROWS, CLASSES = 24, 136
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter)(?:-start)?\("
)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def kind(request):
    return request.param


def make_mesh(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def run_sharded(function, mesh, arguments, specs):
    """The function's output, and the size of every array that its collectives deliver."""
    placed = jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), arguments, specs)
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*placed).compile()
        output = jax.device_get(program(*placed))
    shapes = [
        tuple(int(size) for size in re.findall(r"\d+", shape))
        for result, _ in COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", result)
    ]
    return output, shapes


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max())


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def padded_labels(*shape, classes=CLASSES):
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.3, -100, rng.integers(classes, size=shape))


def class_losses(q, p, y):
    return [
        -q.log_prob(y),
        jaxobj.cross_entropy(OneHot(y, q.num_classes, smoothing=0.1), q),
        jaxobj.kl_divergence(p, q),
        jaxobj.entropy(q),
    ]


def plain_class_losses(z, t, y):
    log_q, log_p = jax.nn.log_softmax(z), jax.nn.log_softmax(t)
    hot = jax.nn.one_hot(y, z.shape[-1])
    return [
        -(hot * log_q).sum(-1),
        -(optax.smooth_labels(hot, 0.1) * log_q).sum(-1),
        (jnp.exp(log_p) * (log_p - log_q)).sum(-1),
        -(jnp.exp(log_q) * log_q).sum(-1),
    ]


def means_and_gradient(losses, argnums=0):
    def total(*arguments):
        kept = arguments[-1] >= 0
        means = [jnp.where(kept, x, 0).sum() / kept.sum() for x in losses(*arguments)]
        return sum(means), means

    return jax.grad(total, argnums, has_aux=True)


def test_a_sharded_class_axis_is_never_gathered(kind):
    def ours(z, t, y):
        return class_losses(Categorical(logits=z), Categorical(logits=t), y)

    arguments = normal(0, ROWS, CLASSES), normal(1, ROWS, CLASSES), padded_labels(ROWS)
    got, shapes = run_sharded(
        means_and_gradient(ours, (0, 1)),
        make_mesh(kind, rows=2, classes=2),
        arguments,
        (P("rows", "classes"), P("rows", "classes"), P("rows")),
    )
    assert_same(got, jax.jit(means_and_gradient(plain_class_losses, (0, 1)))(*arguments))
    assert shapes
    assert max(map(np.prod, shapes)) <= ROWS // 2


def test_masks_and_probabilities_keep_a_sharded_class_axis(kind):
    def losses(z, probs, where, y):
        q, target = (
            Categorical(logits=z, where=where),
            OneHot(y, CLASSES, smoothing=0.1, where=where),
        )
        return [
            jaxobj.cross_entropy(target, q),
            jaxobj.kl_divergence(target, q),
            jaxobj.cross_entropy(Categorical(probs=probs, where=where), q),
        ]

    function = means_and_gradient(losses)
    arguments = (
        normal(0, ROWS, CLASSES),
        np.exp(normal(1, ROWS, CLASSES)),
        np.arange(CLASSES) < 100,
        padded_labels(ROWS, classes=100),
    )
    specs = P("rows", "classes"), P("rows", "classes"), P("classes"), P("rows")
    got, shapes = run_sharded(function, make_mesh(kind, rows=2, classes=2), arguments, specs)
    assert_same(got, jax.jit(function)(*arguments))
    assert max(map(np.prod, shapes)) <= ROWS // 2


def scalar_losses(z, s, y):
    """`z` and `y` have one entry for each row, and `s` is shared."""
    kept = y >= 0
    return [
        jaxobj.nll(jaxobj.Bernoulli(logits=z), y, sample_weight=kept, count=10),
        jaxobj.nll(jaxobj.Normal(z, log_scale=s), y, sample_weight=kept, count=10),
        jaxobj.nll(jaxobj.Binomial(3, logits=z), y, sample_weight=kept, count=10),
        jaxobj.mse(z, y, sample_weight=kept * 0.5, count=10),
        jaxobj.kl_divergence(jaxobj.Normal(z, log_scale=s), jaxobj.Normal(0.0, 1.0)).sum(),
    ]


def with_gradient(losses):
    return jax.grad(lambda *x: (sum(found := losses(*x)), found), (0, 1), has_aux=True)


@pytest.fixture(scope="module")
def scalar_problem():
    arguments = normal(0, ROWS), np.float32(0.3), padded_labels(ROWS, classes=2)
    return arguments, jax.jit(with_gradient(scalar_losses))(*arguments)


def test_shared_parameters_and_padding_leave_sharded_rows_in_place(kind, scalar_problem):
    arguments, want = scalar_problem
    specs = P("rows"), P(), P("rows")
    got, shapes = run_sharded(
        with_gradient(scalar_losses), make_mesh(kind, rows=4), arguments, specs
    )
    assert_same(got, want)
    assert set(shapes) == {()}


def test_shared_parameters_and_padding_add_up_under_shard_map(scalar_problem):
    arguments, want = scalar_problem
    mesh, specs = make_mesh(AxisType.Explicit, rows=4), (P("rows"), P(), P("rows"))
    split = jax.shard_map(
        lambda *x: jax.lax.psum(scalar_losses(*x), "rows"), mesh=mesh, in_specs=specs, out_specs=P()
    )
    assert_same(run_sharded(with_gradient(split), mesh, arguments, specs)[0], want)


@families()
def test_a_family_keeps_its_rows_sharded(family):
    if family.kind is jaxobj.MultivariateNormal and jax.__version_info__ < (0, 12):
        pytest.skip("Before 0.12, JAX's own Cholesky and triangular solves refuse sharded batches.")

    def total(z):
        return sum(row_losses(family, z))

    mesh, z = make_mesh(AxisType.Explicit, rows=4), normal(0, ROWS)
    nll = jax.value_and_grad(lambda z: row_losses(family._replace(closed_forms=()), z)[0])
    got, shapes = run_sharded(nll, mesh, (z,), (P("rows"),))
    assert_same(got, jax.jit(nll)(z))
    assert set(shapes) == {()}
    # On an explicit mesh, an operation that would move rows raises while it is traced.
    split = jax.shard_map(
        lambda z: jax.lax.psum(total(z), "rows"), mesh=mesh, in_specs=P("rows"), out_specs=P()
    )
    with jax.set_mesh(mesh):
        for function in (total, split):
            assert jax.eval_shape(jax.grad(function), jax.device_put(z, P("rows"))).shape == z.shape


def test_priors_leave_sharded_parameters_where_they_are(kind):
    def step(params, other):
        prior = (
            jaxobj.gaussian_prior(precision={"a": other**2}, loc={"a": other}, select="a")
            + jaxobj.laplace_prior(scale=0.5, select="b")
            + jaxobj.elastic_net_prior(rate={"c": other[0] ** 2}, precision=2.0, select="c")
            + jaxobj.prior_from(jaxobj.StudentT(3.0, 0.0, 1.0), select="d")
        )
        objective = jaxobj.regularized_objective(prior, jaxobj.l2_penalty(), 0.1)
        optimizer = fit.with_prior(optax.sgd(0.1), prior, 10)
        value, grads = jax.value_and_grad(objective)(params)
        return value, optimizer.update(grads, optimizer.init(params), params)[0]

    arguments = {name: normal(i, 8, 12) for i, name in enumerate("abcd")}, normal(5, 8, 12)
    specs = dict.fromkeys("abcd", P(None, "model")), P(None, "model")
    got, shapes = run_sharded(step, make_mesh(kind, model=4), arguments, specs)
    assert_same(got, jax.jit(step)(*arguments))
    assert set(shapes) == {()}


def softmax_regression():
    def loglik(w, x, y):
        return Categorical(logits=x @ w).log_prob(y)

    def by_hand(w, x, y):
        nll = jnp.where(y >= 0, plain_class_losses(x @ w, x @ w, y)[0], 0).sum() / (y >= 0).sum()
        return nll - jax.scipy.stats.norm.logpdf(w, 0, 0.5).sum() / 100

    step = jaxobj.minibatch(jaxobj.map_objective(loglik, jaxobj.gaussian_prior(scale=0.5)), 100)
    arguments = normal(0, 5, CLASSES), normal(1, ROWS, 5), padded_labels(ROWS)
    arguments[2][: ROWS // 4] = -100
    return step, arguments, jax.jit(jax.value_and_grad(by_hand))(*arguments)


def test_a_map_step_with_rows_and_parameters_sharded_is_the_unsplit_one(kind):
    step, arguments, want = softmax_regression()
    function = jax.value_and_grad(lambda w, x, y: step(w, x, y, sample_weight=y >= 0))
    specs = P(None, "classes"), P("rows"), P("rows")
    got, _ = run_sharded(function, make_mesh(kind, rows=2, classes=2), arguments, specs)
    assert_same(got, want)


@pytest.mark.parametrize("gradient_inside", [False, True])
def test_shard_map_pieces_add_up_and_count_the_prior_once(gradient_inside):
    step, arguments, want = softmax_regression()

    def piece(w, x, y):
        count = jax.lax.psum((y >= 0).sum(), "rows")
        return jax.lax.psum(step(w, x, y, sample_weight=y >= 0, count=count), "rows")

    mesh, specs = make_mesh(AxisType.Explicit, rows=4), (P(), P("rows"), P("rows"))
    split = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    function = (
        split(jax.value_and_grad(piece)) if gradient_inside else jax.value_and_grad(split(piece))
    )
    assert_same(run_sharded(function, mesh, arguments, specs)[0], want)


@pytest.mark.parametrize("batch_size", [8, 10])
def test_train_on_sharded_rows_takes_the_unsharded_steps(kind, batch_size):
    objective = jaxobj.map_objective(
        lambda w, x, y: jaxobj.Normal((x * w[None]).sum(-1), 1.0).log_prob(y),
        jaxobj.laplace_prior(rate=2.0),
    )

    def train(*arguments):
        options = {"optimizer": optax.sgd(0.1), "steps": 7, "batch_size": batch_size}
        return fit.train(objective, *arguments, **options).params

    arguments = normal(0, 3), normal(1, ROWS, 3), normal(2, ROWS)
    got, _ = run_sharded(train, make_mesh(kind, rows=4), arguments, (P(), P("rows"), P("rows")))
    assert_same(got, train(*arguments))


def head_losses(h, w, t, y):
    q = LinearCategorical(h, w)
    return [-q.log_prob(y), jaxobj.kl_divergence(LinearCategorical(h, t), q)]


@pytest.fixture(scope="module")
def head_problem():
    features, classes, batch = 6, 8200, (8, 75)  # 150 tokens to a device, in tiles of 128 or fewer
    kernels = normal(1, 2, features, classes)
    arguments = normal(0, *batch, features), *kernels, padded_labels(*batch, classes=classes)
    plain = means_and_gradient(lambda h, w, t, y: plain_class_losses(h @ w, h @ t, y)[::2], (0, 1))
    return arguments, jax.jit(plain)(*arguments)


def test_a_linear_head_keeps_tokens_on_their_devices(kind, head_problem):
    arguments, want = head_problem
    specs = P("rows"), P(), P(), P("rows")
    function = means_and_gradient(head_losses, (0, 1))
    got, shapes = run_sharded(function, make_mesh(kind, rows=4), arguments, specs)
    assert_same(got, want)
    assert {np.prod(shape) for shape in shapes} == {1, arguments[1].size}


def test_a_linear_head_works_with_rows_and_classes_sharded(kind, head_problem):
    arguments, want = head_problem
    specs = P("rows"), P(None, "classes"), P(None, "classes"), P("rows")
    function = means_and_gradient(head_losses, (0, 1))
    got, shapes = run_sharded(function, make_mesh(kind, rows=2, classes=2), arguments, specs)
    assert_same(got, want)
    assert max(map(np.prod, shapes)) <= arguments[1].size // 2


def test_a_linear_head_under_shard_map_keeps_tokens_on_their_devices(head_problem):
    arguments, want = head_problem
    mesh, specs = make_mesh(AxisType.Explicit, rows=4), (P("rows"), P(), P(), P("rows"))
    split = jax.shard_map(head_losses, mesh=mesh, in_specs=specs, out_specs=P("rows"))
    got, shapes = run_sharded(means_and_gradient(split, (0, 1)), mesh, arguments, specs)
    assert_same(got, want)
    assert {np.prod(shape) for shape in shapes} == {1, arguments[1].size}


def test_a_small_linear_head_takes_features_sharded_on_an_explicit_mesh():
    arguments = normal(0, ROWS, 6), normal(1, 6, CLASSES), padded_labels(ROWS)
    function = means_and_gradient(lambda h, w, y: [-LinearCategorical(h, w).log_prob(y)], (0, 1))
    plain = means_and_gradient(lambda h, w, y: plain_class_losses(h @ w, h @ w, y)[:1], (0, 1))
    mesh = make_mesh(AxisType.Explicit, rows=2, features=2)
    specs = P("rows", "features"), P("features"), P("rows")
    assert_same(run_sharded(function, mesh, arguments, specs)[0], jax.jit(plain)(*arguments))
