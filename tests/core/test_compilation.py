"""A compiled call sees the user's code as it is now, and compiles each program once."""

import contextlib
import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxobj import fit
from jaxobj._core import compilation


def slope(function, x):
    return jax.grad(function)(x)


CALLS = {"whole": compilation.compiled(slope), "witness": compilation.compiled(slope, slope)}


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


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
class TestEitherKey:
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
    def test_a_captured_value_changed_in_place_is_seen(self, call, make):
        array = np.ones(2)
        function = make(array)
        for value in (1, 5, 1):
            array[0] = value
            assert call(function, 1.0) == value + 1

    def test_a_new_lambda_with_a_new_array_compiles_nothing(self, call):
        call(lambda x: (x * np.ones(3, np.float32)).sum(), 1.0)
        with compilations() as events:
            found = call(lambda x: (x * np.full(3, 2, np.float32)).sum(), 1.0)
        assert (float(found), events) == (6, [])

    def test_a_captured_tracer_is_differentiated(self, call):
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
            CALLS["witness"](lambda x, power=power: jnp.sin(x) ** power, 1.0)
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    monkeypatch.setattr(compilation, "CAPACITY", 4)
    monkeypatch.setattr(compilation, "_CACHE", type(compilation._CACHE)())
    before = maps_after(range(2, 8))
    assert maps_after(range(8, 38)) < before + 30
