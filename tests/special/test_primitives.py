"""The stable primitives, each against mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mp

import jaxobj
from jaxobj._core.derivatives import derivative, divide, times
from jaxobj._special import deviance, exact, series, stirling


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64), mp.workdps(80):
        yield request.param


def numbers(x):
    return np.array([mp.mpf(float(value)) for value in np.asarray(x)])


def units_off(got, true, dtype):
    """The worst relative error, in units of the dtype's epsilon."""
    return float(np.abs(got / np.array(true) - 1).max()) / np.finfo(dtype).eps


def stirling_error(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def test_exp_pair_holds_more_digits_than_one_float(dtype):
    x = np.linspace(-60, 80, 701, dtype=dtype)
    high, low = jax.jit(exact.exp_pair)(x)
    assert units_off(numbers(high) + numbers(low), list(map(mp.exp, numbers(x))), dtype) < 0.03


def test_exp_pair_overflows_and_underflows_as_exp_does():
    high, low = jax.jit(exact.exp_pair)(np.float32([-np.inf, -200, 200, np.inf, np.nan]))
    np.testing.assert_array_equal(high, [0, 0, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(low, 0)


def test_differences_of_products_are_exact(dtype):
    a, b, c = np.random.default_rng(0).lognormal(0, 5, (3, 200)).astype(dtype)
    A, B, C = map(numbers, (a, b, c))
    high, low = jax.jit(exact.difference)(a, b)
    assert (numbers(high) + numbers(low) == A - B).all()
    got = jax.jit(exact.minus_product)(a * b, a, b)
    assert units_off(numbers(got), numbers(a * b) - A * B, dtype) <= 1
    d = a * b / c * dtype(1 + 1e-6)
    got = jax.jit(exact.cross_difference)(a, b, c, d)
    assert units_off(numbers(got), A * B - C * numbers(d), dtype) <= 2


def test_as_pair_holds_every_int32():
    x = np.int32([0, -7, 2**24 + 1, 2**31 - 1, -(2**31)])
    high, low = jax.jit(exact.as_pair, static_argnums=1)(x, np.dtype(np.float32))
    np.testing.assert_array_equal(np.float64(high) + np.float64(low), x)


@pytest.mark.parametrize("order", range(4))
def test_stirling_error_and_its_derivatives_are_right_from_tiny_to_huge(dtype, order):
    x, function = (
        np.append(np.geomspace(1e-6, 1e8, 57), 0.99).astype(dtype),
        stirling.stirling_error,
    )
    for _ in range(order):
        function = derivative(function)
    true = [mp.diff(stirling_error, value, order) for value in numbers(x)]
    assert units_off(numbers(jax.jit(function)(x)), true, dtype) < (
        30 if dtype is np.float32 else 1000
    )


def test_the_factorial_remainder_is_relatively_accurate_down_to_zero(dtype):
    k = np.geomspace(1e-12, 1e8, 81, dtype=dtype)
    true = [mp.loggamma(x + 1) - x * mp.log(x) + x for x in numbers(k)]
    error = units_off(numbers(jax.jit(stirling.factorial_remainder)(k)), true, dtype)
    assert error * np.finfo(dtype).eps < (2e-6 if dtype is np.float32 else 1e-12)


def test_exp_excess_has_no_cancellation(dtype):
    u = np.outer([-1, 1], np.geomspace(1e-12, 30, 200)).ravel().astype(dtype)
    true = [mp.expm1(x) - x for x in numbers(u)]
    assert units_off(numbers(jax.jit(deviance.exp_excess)(u)), true, dtype) < 12


def test_the_series_for_log1p_is_as_good_as_the_function(dtype):
    x = np.geomspace(1e-30, 1, 400, dtype=dtype)
    got = jax.jit(series.log1p_of_fraction)(x)
    assert units_off(numbers(got), list(map(mp.log1p, numbers(x))), dtype) < 3


def test_log_ratio_is_accurate_for_neighbouring_and_for_distant_numbers(dtype):
    a = np.array([1e20, 1e-20, 3, 1e30, 1e-30], dtype)
    b = np.array([*np.nextafter(a[:3], dtype(0)), 1e-30, 1e30], dtype)
    got = jax.jit(lambda a, b: deviance.log_ratio(*map(deviance.magnitude, (a, b))))(a, b)
    assert units_off(numbers(got), list(map(mp.log, numbers(a) / numbers(b))), dtype) < 3


def test_the_gradient_of_a_quotient_survives_a_divisor_whose_square_does_not():
    b = np.float32([1e-25, 1e25])
    np.testing.assert_allclose(jax.vmap(jax.grad(divide, 1))(b, b), -1 / b, rtol=1e-6)


def test_a_zero_weight_removes_a_value_that_is_not_finite():
    values = np.float32([np.inf, np.nan, 2])
    got, grads = jax.vmap(jax.value_and_grad(times, (0, 1)))(np.zeros(3, np.float32), values)
    np.testing.assert_array_equal([got, *grads], [[0, 0, 0], [0, 0, 2], [0, 0, 0]])


def test_a_second_derivative_through_a_loop_keeps_the_closed_form_terms():
    def total(w):
        def each(y):
            return jaxobj.Poisson(log_rate=w).log_prob(y) + jaxobj.Normal(
                1.0, log_scale=w
            ).log_prob(y)

        return jax.lax.map(each, jnp.array([1.0, 3.0])).sum()

    want = -2 * np.exp(0.3) - 8 * np.exp(-0.6)
    np.testing.assert_allclose(jax.hessian(total)(0.3), want, rtol=1e-5)
