"""Layouts that let a CPU vectorise a batch of odd size do not change its results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxobj
from tests.families import families, measures, quick_jit

RNG = np.random.default_rng(0)
ODD = 20_001


@pytest.mark.parametrize("shape", [(ODD,), (ODD, 1), (7001, 3)], ids=str)
@pytest.mark.slow
def test_an_awkward_batch_has_scipys_values_and_closed_form_derivatives(shape):
    a, rate = np.float32(RNG.uniform(1, 5, shape[1:])), np.float32(RNG.uniform(1, 5, shape))
    x = np.float32(RNG.gamma(2.0, size=shape))
    x.flat[[0, -1]] = np.nan, -1  # The first entry also fills the last row.
    kept = x > 0

    def loss(a, rate):
        log_prob = jaxobj.Gamma(a, rate).log_prob(x)
        return jaxobj.weighted_mean(log_prob, sample_weight=kept, count=1), log_prob

    (in_a, in_rate), log_prob = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(a, rate)
    bend = jax.jit(jax.grad(lambda r: jax.grad(lambda r: loss(a, r)[0])(r).sum()))(rate)
    a, rate, x = (np.float64(v) for v in (a, rate, x))
    np.testing.assert_allclose(log_prob, stats.gamma.logpdf(x, a, scale=1 / rate), 1e-5, 1e-5)
    np.testing.assert_allclose(in_rate, np.where(kept, a / rate - x, 0), 1e-4, 1e-6)
    np.testing.assert_allclose(bend, np.where(kept, -a / rate**2, 0), 1e-4)
    scores = np.log(rate * np.where(kept, x, 1)) - special.digamma(a)
    np.testing.assert_allclose(in_a, (kept * scores).sum(0), 1e-4)


@pytest.mark.slow
@families()
def test_every_measure_of_an_odd_batch_is_that_of_its_rows(family):
    @quick_jit
    def results(columns, others, x):
        def total(columns):
            found = measures(family, family(*columns), family(*others), x)
            return sum(value.sum() for value in found.values()), found

        return jax.grad(total, has_aux=True)(columns)

    *columns, x = family.batch()
    few, rows = (columns, [column[[1, 0, 1]] for column in columns], x), np.arange(ODD) % 3
    got = results(*jax.tree.map(lambda v: v[rows], few))
    for found, want in zip(jax.tree.leaves(got), jax.tree.leaves(results(*few)), strict=True):
        np.testing.assert_allclose(found, np.asarray(want)[rows], 1e-5, 1e-6)


@pytest.mark.parametrize(("size", "platform"), [(ODD, "cpu"), (ODD, "cuda"), (ODD + 7, "cpu")])
def test_only_a_cpu_lays_out_an_odd_batch(size, platform):
    score = jax.jit(lambda z: jaxobj.Poisson(log_rate=z).log_prob(z))
    program = jax.export.export(score, platforms=[platform])(jnp.zeros(size)).mlir_module()
    assert ("x256xf32" in program) == ((size, platform) == (ODD, "cpu"))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_an_extreme_constant_scale_is_not_moved_out_of_the_square(scale):
    def log_prob(loc):
        return jaxobj.Normal(loc, scale).log_prob(0.0)

    value, gradient = jax.jit(jax.value_and_grad(log_prob))(3 * scale)
    np.testing.assert_allclose(value, stats.norm.logpdf(0, 3 * scale, scale), rtol=1e-6)
    np.testing.assert_allclose(gradient, -3 / scale, rtol=1e-6)
