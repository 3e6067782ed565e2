"""Divergences and entropies, beside the fastest peer or the usual lines by hand."""

import sys
from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax import Array
from jax.scipy import special, stats

import jaxobj
from benchmarks.timing import beside_fastest, heading, ms, row

Sides = dict[str, Callable[..., Array]]


def js_by_hand(z: Array, t: Array) -> Array:
    logs = jax.nn.log_softmax(z), jax.nn.log_softmax(t)
    mixed = jnp.logaddexp(*logs) - np.log(2)
    return jnp.asarray(sum(0.5 * (jnp.exp(x) * (x - mixed)).sum(-1) for x in logs))


def information_by_hand(z: Array, t: Array) -> Array:
    joint = jax.nn.softmax(z, (-2, -1))
    apart = joint.sum(-1, keepdims=True) * joint.sum(-2, keepdims=True)
    return (joint * jnp.log(joint / apart)).sum((-2, -1))


def conditional_by_hand(z: Array, t: Array) -> Array:
    joint = jax.nn.softmax(z, (-2, -1))
    return special.entr(joint).sum((-2, -1)) - special.entr(joint.sum(-1)).sum(-1)


def summed_by_hand(log_mass: Callable[[Array, Array], Array], counts: int) -> Callable[..., Array]:
    def entropy(z: Array, t: Array) -> Array:
        logs = log_mass(jnp.arange(counts, dtype=z.dtype), z[:, None])
        return -(jnp.exp(logs) * logs).sum(-1)

    return entropy


def kls(name: str, parameters: Callable[[Array], tuple[Any, ...]]) -> Sides:
    """The KL of a family that has one name and one order of arguments in all three libraries."""

    def side(library: Any, **options: Any) -> Callable[..., Array]:
        family = getattr(library, name)
        return lambda *x: library.kl_divergence(*(family(*parameters(z), **options) for z in x))

    sides = {"jaxobj": side(jaxobj), "NumPyro": side(numpyro, validate_args=False)}
    return sides | {"distrax": lambda z, t: _distrax_kl(name, parameters(z), parameters(t))}


def _distrax_kl(name: str, p: tuple[Any, ...], q: tuple[Any, ...]) -> Array:
    return getattr(distrax, name)(*p).kl_divergence(getattr(distrax, name)(*q))


JS: Sides = {
    "jaxobj": lambda *x: jaxobj.js_divergence(*(jaxobj.Categorical(logits=z) for z in x)),
    "by hand": js_by_hand,
}
# Each function takes two arrays of this shape, and is differentiated in the first.
WORK: dict[str, tuple[tuple[int, ...], Sides]] = {
    "JS, 201×50257": ((201, 50257), JS),
    "JS, 8191×100": ((8191, 100), JS),
    "mutual information, 1001 tables of 30×30": (
        (1001, 30, 30),
        {
            "jaxobj": lambda z, t: jaxobj.mutual_information(jnp.exp(z)),
            "by hand": information_by_hand,
        },
    ),
    "conditional entropy, the same": (
        (1001, 30, 30),
        {
            "jaxobj": lambda z, t: jaxobj.conditional_entropy(jnp.exp(z)),
            "by hand": conditional_by_hand,
        },
    ),
    "Poisson entropy, 20001": (
        (20001,),
        {
            "jaxobj": lambda z, t: jaxobj.entropy(jaxobj.Poisson(log_rate=z)),
            "jax.scipy": lambda z, t: stats.poisson.entropy(jnp.exp(z)),
            "by hand": summed_by_hand(lambda k, z: stats.poisson.logpmf(k, jnp.exp(z)), 128),
        },
    ),
    "Binomial entropy, 20001 of 50 trials": (
        (20001,),
        {
            "jaxobj": lambda z, t: jaxobj.entropy(jaxobj.Binomial(50, logits=z)),
            "by hand": summed_by_hand(lambda k, z: numpyro.BinomialLogits(z, 50).log_prob(k), 51),
        },
    ),
    "Normal KL, 4097×50": ((4097, 50), kls("Normal", lambda z: (z, jnp.exp(z / 4)))),
    "Beta KL, 100001": ((100_001,), kls("Beta", lambda z: (jnp.exp(z), jnp.exp(-z / 2)))),
    "Dirichlet KL, 10001×10": ((10_001, 10), kls("Dirichlet", lambda z: (jnp.exp(z),))),
}


def main(names: list[str]) -> None:
    heading("Information", "work", "value and gradient: ms", "speed")
    rng = np.random.default_rng(0)
    for name in names:
        shape, sides = WORK[name]
        z, t = jnp.asarray(rng.normal(size=(2, *shape)), jnp.float32)
        seconds, speed = beside_fastest(sides, jax.value_and_grad, z, t)
        row(name, ms(seconds), speed)


if __name__ == "__main__":
    main([name for name in WORK if all(word in name for word in sys.argv[1:])])
