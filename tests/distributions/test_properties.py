"""What every family must do, in every parameterisation."""

import functools
import pickle
from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxobj import (
    Bernoulli,
    Binomial,
    Categorical,
    Gamma,
    Normal,
    Poisson,
    cross_entropy,
    entropy,
    kl_divergence,
    weighted_mean,
)
from tests.families import ALL, families, log_density, measures, quick_jit


def arguments(family, dtype=np.float32):
    """Batches of p, q and x, in which p and q differ in each element."""
    *p, x = family.batch(dtype)
    return family(*p), family(*(column[[1, 0, 1]] for column in p)), x


def expectation(p, function):
    """E_p[function], by summation or quadrature."""
    if hasattr(p, "pmf"):
        k = np.arange(min(p.support()[1], 100) + 1)
        return p.pmf(k) @ function(k)
    if hasattr(p, "cov_object"):  # These points integrate every quadratic exactly.
        steps = np.linalg.cholesky(p.cov).T * np.sqrt(p.dim)
        return function(p.mean + np.concatenate([steps, -steps])).mean()
    if hasattr(p, "alpha"):  # A Dirichlet of two shares.
        return stats.beta(*p.alpha).expect(lambda x: function([x, 1 - x]))
    if p.support() == (0, 1):
        return p.expect(function)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    middles = np.arange(-60, 60, 1 / 16)[:, None] + 1 / 32  # Laplace's kinks fall between panels.
    x = middles + nodes / 32
    x, change = (np.exp(x / 6), np.exp(x / 6) / 6) if p.support()[0] == 0 else (x, 1)
    return (weights / 32 * change * p.pdf(x) * function(x)).sum()


@families(costly=True)
def test_values_match_scipy_eagerly_and_under_jit_and_vmap(family):
    *columns, x = family.batch(np.float64)
    ps = [family.scipy(*row) for row in zip(*columns, strict=True)]
    true = {"log_prob": list(map(log_density, ps, x))}
    if "entropy" in family.closed_forms:
        true["entropy"] = [p.entropy() for p in ps]
    if family.closed_forms == ("kl",):  # A warp leaves the KL as it was.
        ps = [p.inner for p in ps]
        true["entropy"] = [p.entropy() for p in ps]
    if "kl" in family.closed_forms:
        pairs = zip(ps, (ps[1], ps[0], ps[1]), strict=True)
        true["cross_entropy"] = [
            -expectation(p, functools.partial(log_density, q)) for p, q in pairs
        ]
        true["kl"] = np.subtract(true["cross_entropy"], true["entropy"])
    function = functools.partial(measures, family)
    for variant in (function, quick_jit(jax.vmap(function))):
        got = variant(*arguments(family))
        for name, value in got.items():
            assert value.shape == (3,) and value.dtype == np.float32
            np.testing.assert_allclose(value, true[name], rtol=1e-5, err_msg=name)


@families(lambda family: family.closed_forms == ALL)
def test_cross_entropy_is_entropy_plus_kl(family):
    p, q, _ = arguments(family)
    np.testing.assert_allclose(cross_entropy(p, q), entropy(p) + kl_divergence(p, q), rtol=2e-6)
    np.testing.assert_array_equal(kl_divergence(p, p), 0)


@families(lambda family: family.closed_forms != ALL)
def test_a_quantity_with_no_closed_form_names_the_way_out(family):
    for name in set(ALL) - set(family.closed_forms):
        with pytest.raises(TypeError, match=r"no closed form.*p.sample_and_log_prob"):
            measures(family._replace(closed_forms=(name,)), *arguments(family))


def flatten(values):
    """One vector of the values, and the function that takes it apart again."""
    ends = np.cumsum([np.size(value) for value in values])

    def unflatten(vector):
        parts = zip(jnp.split(vector, ends[:-1]), values, strict=True)
        return [part.reshape(np.shape(value)) for part, value in parts]

    return np.concatenate([np.ravel(value) for value in values]).astype(float), unflatten


@families()
@pytest.mark.slow
def test_two_derivatives_in_both_modes_match_differences_and_the_fisher_matrix(family, x64):
    size, names = len(family.p), list(family.p)
    if "trials" in family.fixed:  # Differences would make them fractional.
        family = family._replace(closed_forms=("kl",))
    x = 0.75 if family.kind is Bernoulli else family.x[0]
    apart, unflatten = flatten([*family.p.values(), *family.q, x])
    equal, _ = flatten([*family.p.values(), *family.p.values(), x])

    def function(vector):
        *both, observed = unflatten(vector)
        p, q = both[:size], both[size:]
        q = [a if name in family.fixed else b for name, a, b in zip(names, p, q, strict=True)]
        got = measures(family, family(*p), family(*q), x if "x" in family.fixed else observed)
        return jnp.stack(list(got.values()))

    def grads(vector):
        jacobian, value = jax.jacfwd(lambda v: (function(v),) * 2, has_aux=True)(vector)
        return jacobian, (value, jacobian)

    # Reverse over forward. The tests of padding and edges take the other order.
    compiled = quick_jit(jax.jacrev(grads, has_aux=True))
    steps = 1e-5 * np.eye(len(apart))
    results = [jax.tree.leaves(compiled(v)) for v in (apart, *(apart + steps), *(apart - steps))]
    second, value, first = (np.stack(order, -1) for order in zip(*results, strict=True))
    for lower, higher in ((value, first), (first, second)):
        ahead, behind = np.split(lower[..., 1:], 2, -1)
        np.testing.assert_allclose(higher[..., 0], (ahead - behind) / 2e-5, 1e-6, 1e-7, False)
    if family.fisher:
        fisher = np.atleast_2d(family.fisher(*map(np.array, family.p.values())))
        stop = len(apart) - np.size(x)
        in_q = slice(stop - len(fisher), stop)
        second, _, first = map(np.asarray, jax.tree.leaves(compiled(equal)))
        np.testing.assert_allclose(first[-1], 0, atol=1e-14)
        np.testing.assert_allclose(second[-1, in_q, in_q], fisher, 1e-11, 1e-13)


@families(costly=True)
def test_padding_is_removed_by_zero_weight_and_invalid_arrays_give_nan(family):
    values = list(family.p.values())
    vector, unflatten = flatten(values)

    def loss(vector, x, weights):
        log_prob = family(*unflatten(vector)).log_prob(x)
        return weighted_mean(log_prob, sample_weight=weights), log_prob

    @quick_jit
    def derivatives(*inputs):
        def gradient(*inputs):
            (mean, log_prob), grads = jax.value_and_grad(loss, (0, 1), has_aux=True)(*inputs)
            return grads[0], (log_prob, mean, *grads)

        hessian, rest = jax.jacfwd(gradient, has_aux=True)(*inputs)
        return (*rest, hessian)

    real, weights = np.float32([family.x[0]] * 3), np.float32([2, 0, 0])
    padded = np.float32([family.x[0], family.outside, np.full_like(real[0], nan)])
    log_prob, *got = derivatives(vector, padded, weights)
    np.testing.assert_array_equal(log_prob[1:], [-inf, nan])
    for actual, expected in zip(got, derivatives(vector, real, weights)[1:], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, equal_nan=False)

    # Even with weight, they have no gradient.
    for grads in derivatives(vector, padded, np.float32([0, 1, 1]))[2:]:
        np.testing.assert_array_equal(grads, 0)

    for name, value in family.invalid.items():
        broken = flatten(list({**family.p, name: value}.values()))[0]
        log_prob, _, gradient, *_ = derivatives(broken, real, weights)
        assert np.isnan(log_prob).all()
        assert np.isnan(unflatten(gradient)[list(family.p).index(name)]).any()


@families()
def test_an_invalid_element_is_nan_in_every_quantity_and_spares_the_others(family):
    p, q, x = arguments(family)
    for name, value in family.invalid.items():
        columns = family.batch()[:-1]
        columns[list(family.p).index(name)][0] = value
        for quantity, got in measures(family, family(*columns), q, x).items():
            assert np.isnan(got).tolist() == [True, False, False], (name, quantity)
        for quantity, got in measures(family, p, family(*columns), x).items():
            assert np.isnan(got).tolist() == [quantity in ALL[1:], False, False], (name, quantity)


def invalid_scalars(family):
    return {k: v for k, v in family.invalid.items() if np.ndim(v) == 0 and not np.isnan(v)}


@families(invalid_scalars)
def test_an_invalid_scalar_raises(family):
    for name, value in invalid_scalars(family).items():
        for scalar in (value, np.float32(value), np.array(value)):
            with pytest.raises(ValueError, match=f"{name} must be .*, but is"):
                family.kind(**{**family.p, name: scalar})


def traced(family, *inputs):
    """The shapes and dtypes of every quantity, found without compiling."""
    return jax.eval_shape(functools.partial(measures, family), *inputs).values()


@families()
@pytest.mark.slow
def test_half_precision_gives_float32_values_and_gradients_of_its_own_dtype(family):
    p, q, x = arguments(family, jnp.float16)
    assert all(got.dtype == np.float32 for got in traced(family, p, q, x))
    p, _, x = arguments(family, jnp.bfloat16)
    gradient = jax.eval_shape(jax.grad(lambda p, x: p.log_prob(x).sum(), (0, 1)), p, x)
    assert all(jax.tree.leaves(jax.tree.map(lambda g, x: g.dtype == x.dtype, gradient, (p, x))))
    # The table's numbers are exact in bfloat16, so no digit may be lost.
    single, _, same = arguments(family)
    np.testing.assert_allclose(p.log_prob(x), single.log_prob(same), rtol=1e-6)


@families()
def test_float32_stays_float32_under_x64(family, x64):
    p, q, x = arguments(family)
    assert all(got.dtype == np.float32 for got in traced(family, p, q, x.astype(np.int64)))


@families()
def test_lists_pandas_and_integers_serve_as_arrays(family):
    *columns, x = family.batch()
    true = family(*columns).log_prob(x)

    def table(x):
        return {1: pd.Series, 2: pd.DataFrame}.get(x.ndim, np.asarray)(x)

    for convert in (np.ndarray.tolist, table, jnp.asarray):
        got = family(*map(convert, columns)).log_prob(convert(x))
        np.testing.assert_array_equal(got, true)
    whole = [c.astype(int) if (c == c.round()).all() else c for c in (*columns, x)]
    np.testing.assert_allclose(family(*whole[:-1]).log_prob(whole[-1]), true, rtol=1e-6)


def test_integer_parameters_and_boolean_observations_are_numbers():
    np.testing.assert_allclose(Normal(1, 2).log_prob(True), stats.norm(1, 2).logpdf(1), rtol=1e-6)
    np.testing.assert_allclose(entropy(Gamma(np.int8([3]), 1)), stats.gamma(3).entropy(), 1e-6)
    flags = pd.Series([True, False])
    for q in (Bernoulli(probs=0.25), Binomial(1, probs=0.25), Categorical(probs=[3, 1])):
        np.testing.assert_allclose(q.log_prob(flags), np.log([0.25, 0.75]), rtol=1e-6)
    np.testing.assert_allclose(Poisson(rate=2).log_prob(flags), [np.log(2) - 2, -2], rtol=1e-6)


@families()
def test_a_distribution_is_an_immutable_pytree_of_its_numbers(family):
    p, q, x = arguments(family)
    assert len(jax.tree.leaves(p)) == len(family.p) or not isinstance(family.kind, type)
    assert jax.tree.structure(p) == jax.tree.structure(q)
    assert jax.tree.map(lambda leaf: leaf[0], p).batch_shape == ()
    assert jax.tree.leaves(jax.tree.map(lambda _: None, p)) == []
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(p)).log_prob(x), p.log_prob(x))
    assert repr(p).startswith(f"{type(p).__name__}(") and "None" not in repr(p)
    with pytest.raises(AttributeError, match="immutable"):
        setattr(p, next(iter(vars(p))), 1.0)


@families()
def test_a_distribution_does_not_move_with_the_arrays_it_was_built_from(family):
    *columns, x = family.batch()
    p = family(*columns)
    before = np.array(p.log_prob(x))
    for column in columns:
        column[...] = nan
    np.testing.assert_array_equal(p.log_prob(x), before)


@families()
def test_an_empty_batch_gives_empty_results(family):
    *columns, x = (column[:0] for column in family.batch())
    assert all(got.shape == (0,) for got in traced(family, family(*columns), family(*columns), x))


@families()
def test_broadcasting_is_one_sided(family):
    p, q, x = arguments(family)
    one = family(*family.q)
    assert all(got.shape == (3,) for got in traced(family, p, one, x[0]))
    assert jax.eval_shape(p.log_prob, np.stack([x, x])).shape == (2, 3)
    with pytest.raises(ValueError, match=r"would broadcast to \(3, 3\)"):
        p.log_prob(x[:, None])
    if "kl" in family.closed_forms:
        with pytest.raises(ValueError, match=r"would broadcast to \(3, 3\)"):
            kl_divergence(p, jax.tree.map(lambda leaf: np.asarray(leaf)[:, None], q))
    first, *others, _ = family.batch()
    if others:
        with pytest.raises(ValueError, match=r"would broadcast to \(3, 3"):
            family(first[:, None], *others)
