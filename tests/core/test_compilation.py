"""A compiled call sees the user's code as it is now, and compiles each program once."""

import contextlib
import functools
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj
from jaxobj import fit
from jaxobj._core import compilation


def slope(function, x):
    return jax.grad(function)(x)


call = compilation.compiled(slope)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def through_a_rule(factor):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (xs[0], ts[0] * factor.sum()))
    return function


class TestTheCache:
    @pytest.mark.parametrize(
        "make",
        [
            lambda a: lambda x: x * float(a.sum()),
            lambda a: lambda x: (x * a).sum(),
            lambda a: lambda x: (x * np.sqrt(a * a)).sum(),
            lambda a: lambda x: jax.jit(lambda x: (x * a).sum())(x),
            through_a_rule,
        ],
        ids=["number", "array", "derived array", "nested jit", "custom rule"],
    )
    def test_a_captured_value_changed_in_place_is_seen(self, make):
        array = np.ones(2)
        function = make(array)
        for value in (1, 5, 1):
            array[0] = value
            assert call(function, 1.0) == value + 1

    def test_a_new_lambda_with_a_new_array_compiles_nothing(self):
        call(lambda x: (x * np.ones(3, np.float32)).sum(), 1.0)
        with compilations() as events:
            found = call(lambda x: (x * np.full(3, 2, np.float32)).sum(), 1.0)
        assert (float(found), events) == (6, [])

    def test_a_captured_tracer_is_differentiated(self):
        for a in (2.0, 3.0):
            assert jax.grad(lambda a: call(lambda x: a * a * x, 1.0))(a) == 2 * a


def test_an_inline_optimiser_compiles_once_and_its_rate_is_seen():
    def step(rate):
        return fit.train(lambda w: w, 0.0, optimizer=optax.sgd(rate), steps=1).params

    step(0.5)
    with compilations() as events:
        same = step(0.5)
    assert (same, events, step(0.25)) == (-0.5, [], -0.25)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="This counts Linux's memory maps.")
def test_old_programs_are_released(monkeypatch):
    def maps_after(powers):
        for power in powers:
            call(lambda x, power=power: jnp.sin(x) ** power, 1.0)
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(compilation, "_slot", functools.lru_cache(4)(compilation._slot.__wrapped__))
    before = maps_after(range(2, 8))
    assert maps_after(range(8, 38)) < before + 30


def scaled_by_jvp(factor):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (xs[0], factor * ts[0]))
    return function


def scaled_by_vjp(factor):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return function


def by_train(scaled, a):
    return fit.train(lambda w: (w - scaled(a)) ** 2, 0.0, optimizer=optax.sgd(0.5), steps=1).params


def by_minimize(scaled, a):
    return fit.minimize(lambda w, a: (w - scaled(a)) ** 2, 0.0, a).params


def by_streamed_mean(scaled, a):
    head = jaxobj.LinearCategorical(jnp.ones((2, 1)), jnp.ones((1, 3)))
    return jaxobj.streamed_mean(lambda q, a: scaled(a) + 0 * q.logits[:, 0], head, jnp.full(2, a))


@pytest.mark.parametrize(
    ("through", "rule"),
    [
        (by_train, scaled_by_vjp),
        (by_streamed_mean, scaled_by_jvp),
        pytest.param(by_train, scaled_by_jvp, marks=pytest.mark.slow),
        pytest.param(by_minimize, scaled_by_jvp, marks=pytest.mark.slow),
        pytest.param(by_streamed_mean, scaled_by_vjp, marks=pytest.mark.slow),
    ],
)
def test_a_changed_derivative_rule_is_seen(through, rule):
    for factor in (1.0, -1.0):
        np.testing.assert_allclose(jax.grad(through, 1)(rule(factor), 2.0), factor, rtol=1e-5)


def test_a_changed_setting_of_the_random_numbers_is_seen():
    def draw():
        options = {"optimizer": optax.sgd(1.0), "steps": 1, "key": jax.random.key(0)}
        trained = fit.train(
            lambda w, key: -w @ jax.random.normal(key, (4,)), np.zeros(4), **options
        )
        want = jax.random.normal(jax.random.fold_in(jax.random.key(0), 0), (4,))
        np.testing.assert_allclose(trained.params, want, rtol=1e-6)
        return want

    first = draw()
    with jax.threefry_partitionable(False):
        assert (draw() != first).all()


def test_jaxs_debugging_modes_act_as_on_a_jitted_function():
    options = {"optimizer": optax.sgd(0.5), "steps": 2}
    with jax.disable_jit():
        assert fit.train(lambda w: (w - 3) ** 2, 0.0, **options).params == 3
        assert fit.minimize(lambda w: (w - 3) ** 2, 0.0).params == 3
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        fit.train(jnp.sqrt, -1.0, **options)


def test_fits_in_several_threads_leave_the_warning_filters_alone():
    before = [*warnings.filters]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(
            lambda a: fit.minimize(lambda w, a: jnp.cosh(w - a), 0.0, a), [1.0, 2.0] * 4
        )
    np.testing.assert_allclose([x.params for x in found], [1, 2] * 4, rtol=1e-6)
    assert warnings.filters == before


def test_a_jitted_method_keeps_its_self():
    class Model:
        target = 3.0

        @functools.partial(jax.jit, static_argnums=0)
        def loss(self, w):
            return (w - self.target) ** 2

    assert fit.minimize(Model().loss, 0.0).params == 3
