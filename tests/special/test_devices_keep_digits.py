"""What keeps the accuracy rule on accelerators, as far as a program's text can show it."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxobj._special.exact import rounded_here
from tests.families import FAMILIES, row_losses


@pytest.mark.parametrize("name", ["Categorical(logits)", "Laplace(log_scale)", "Mixture(logits)"])
def test_every_exponential_asks_for_the_highest_accuracy(name):
    gradient = jax.jit(jax.grad(lambda z: sum(row_losses(FAMILIES[name], z))))
    text = gradient.lower(jnp.zeros(2)).compile().as_text()
    exponentials = re.findall(r" exponential[a-z-]*\(.*", text)
    assert exponentials and all("mode=highest" in line for line in exponentials)


def test_rounded_here_stops_regrouping_without_an_operation_that_a_gpu_drops():
    function = jax.jit(lambda x: rounded_here(x + 1) - 1)
    assert function(jnp.array([1e-9, jnp.inf])).tolist() == [0, jnp.inf]
    assert jnp.isnan(function(jnp.nan))
    text = function.lower(jnp.zeros(2)).compile().as_text()
    assert "reduce-precision" not in text and text.count(" fusion(") == 1
