"""Losses of stored logits: value and gradient, beside optax.

Page faults can be most of the time, and favour the side that allocates less. On Linux, to time
with huge pages, which remove most of them:

    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 make bench ARGS=dense
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxobj
from benchmarks.timing import check_equal, geometric_mean, heading, race, row
from jaxobj import Categorical, OneHot

WIDE = [(1024, 32768), (600, 50257), (3, 87, 100_277), (200, 151_936)]
NARROW = [(65536, 10), (50, 613, 37), (20_011, 257), (8192, 1000)]
GROUPS = {
    "32,768 to 151,936 classes": (WIDE, "float32"),
    "the same in bfloat16": (WIDE, "bfloat16"),
    "10 to 1,000 classes": (NARROW, "float32"),
}


class Inputs(NamedTuple):
    """All that a loss takes beside the logits."""

    labels: Any
    logits: Any
    probs: Any


def smoothed_by_optax(z: Array, x: Inputs) -> Array:
    target = optax.smooth_labels(jax.nn.one_hot(x.labels, z.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(z, target)


def kl(p: Array, q: Array) -> Array:
    return jaxobj.kl_divergence(Categorical(logits=p), Categorical(logits=q))


def kl_by_optax(p: Array, q: Array) -> Array:
    return optax.losses.kl_divergence(jax.nn.log_softmax(q), jax.nn.softmax(p))


def entropy_by_hand(z: Array, _: Inputs) -> Array:
    log_probs = jax.nn.log_softmax(z)
    return -(jnp.exp(log_probs) * log_probs).sum(-1)


WORK: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "integer labels": (
        lambda z, x: -Categorical(logits=z).log_prob(x.labels),
        lambda z, x: optax.softmax_cross_entropy_with_integer_labels(z, x.labels),
    ),
    "smoothed labels": (
        lambda z, x: jaxobj.cross_entropy(
            OneHot(x.labels, z.shape[-1], smoothing=0.1), Categorical(logits=z)
        ),
        smoothed_by_optax,
    ),
    "KL, gradient in q": (lambda z, x: kl(x.logits, z), lambda z, x: kl_by_optax(x.logits, z)),
    "KL, gradient in p": (lambda z, x: kl(z, x.logits), lambda z, x: kl_by_optax(z, x.logits)),
    "entropy": (lambda z, x: jaxobj.entropy(Categorical(logits=z)), entropy_by_hand),
    "soft labels": (
        lambda z, x: jaxobj.cross_entropy(Categorical(probs=x.probs), Categorical(logits=z)),
        lambda z, x: optax.softmax_cross_entropy(z, x.probs),
    ),
}


def steps(name: str) -> dict[str, Callable[..., Any]]:
    """Each side's mean and its gradient. optax gets its inputs in float32, as jaxobj computes."""
    ours, theirs = WORK[name]

    def widened(*arguments: Any) -> Array:
        return theirs(
            *jax.tree.map(lambda x: x.astype("float32") if x.dtype == "bfloat16" else x, arguments)
        )

    sides = {"jaxobj": ours, "optax": widened}
    return {side: jax.value_and_grad(lambda z, x, f=f: f(z, x).mean()) for side, f in sides.items()}


def inputs(shape: tuple[int, ...], dtype: str) -> tuple[Array, Inputs]:
    """Logits, and a second set that is close to them in some rows and far in others."""
    keys = jax.random.split(jax.random.key(0), 4)
    z = 2 * jax.random.normal(keys[0], shape)
    distance = 10 ** jax.random.uniform(keys[1], (*shape[:-1], 1), minval=-3, maxval=0.5)
    other = z + distance * jax.random.normal(keys[2], shape)
    labels = jax.random.randint(keys[3], shape[:-1], 0, shape[-1])
    return z.astype(dtype), Inputs(labels, other.astype(dtype), jax.nn.softmax(other).astype(dtype))


def main(names: list[str]) -> None:
    cells: dict[str, list[str]] = {name: [] for name in names}
    for shapes, dtype in GROUPS.values():
        ratios: dict[str, list[float]] = {name: [] for name in names}
        for shape in shapes:
            arguments = inputs(shape, dtype)
            for name in names:
                ours, theirs = race(steps(name), *arguments, budget=0.7).values()
                check_equal(ours.output, theirs.output, 1e-4 if dtype == "float32" else 2e-2)
                ratios[name].append(theirs.seconds / ours.seconds)
        for name, found in ratios.items():
            cells[name].append(f"{geometric_mean(found)} ({min(found):.2f} to {max(found):.2f})")
    heading("Stored logits: speed, as a geometric mean and a range over shapes", "work", *GROUPS)
    for name in names:
        row(name, *cells[name])


if __name__ == "__main__":
    main([name for name in WORK if all(word in name for word in sys.argv[1:])])
