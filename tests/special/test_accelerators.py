"""What keeps the accuracy rule on accelerators, as far as a program's text can show it."""

import jax
import jax.numpy as jnp
import pytest

from jaxobj._core.programs import equations
from jaxobj._special.exact import rounded_here
from tests.families import FAMILIES, row_losses


@pytest.mark.parametrize("name", ["Categorical(logits)", "Laplace(log_scale)", "Mixture(logits)"])
def test_every_exponential_asks_for_the_highest_accuracy(name):
    gradient = jax.make_jaxpr(jax.grad(lambda z: sum(row_losses(FAMILIES[name], z))))
    steps = equations(gradient(jnp.zeros(2)).jaxpr)
    asked = {x.params["accuracy"] for x in steps if x.primitive.name in ("exp", "expm1")}
    assert asked == {jax.lax.AccuracyMode.HIGHEST}


def test_rounded_here_stops_regrouping_without_an_operation_that_a_gpu_drops():
    function = jax.jit(lambda x: rounded_here(x + 1) - 1)
    assert function(jnp.array([1e-9, jnp.inf])).tolist() == [0, jnp.inf]
    assert jnp.isnan(function(jnp.nan))
    text = function.lower(jnp.zeros(2)).compile().as_text()
    assert "reduce-precision" not in text and text.count(" fusion(") == 1
