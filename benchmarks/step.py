"""A whole MAP step of an MLP, beside the same step written by hand with optax."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxobj
from benchmarks.timing import check_equal, heading, ms, race, row

# The batch size, and the widths from the inputs to the classes. Each layer is two leaves.
MODELS = [(256, [784, 512, 512, 10]), (1024, [256, 1024, 1000]), (32, [16] * 51), (32, [16] * 501)]
NUM_DATA, SCALE = 50_000, 0.5
OPTIMIZER = optax.sgd(0.1, momentum=0.9)

Params = list[dict[str, Array]]
Loss = Callable[[Params, Array, Array], Array]


def initial(widths: Sequence[int]) -> Params:
    orthogonal = jax.jit(jax.nn.initializers.orthogonal(), static_argnums=1)
    return [
        {"kernel": orthogonal(jax.random.key(i), shape), "bias": jnp.zeros(shape[1])}
        for i, shape in enumerate(itertools.pairwise(widths))
    ]


def logits(params: Params, x: Array) -> Array:
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def with_jaxobj() -> Loss:
    loglik = jaxobj.log_likelihood(lambda params, x: jaxobj.Categorical(logits=logits(params, x)))
    prior = jaxobj.gaussian_prior(scale=SCALE, select="kernel")
    return jaxobj.minibatch(jaxobj.map_objective(loglik, prior), NUM_DATA)


def by_hand(params: Params, x: Array, y: Array) -> Array:
    kernels = [layer["kernel"] for layer in params]
    constant = sum(w.size for w in kernels) * math.log(SCALE * math.sqrt(2 * math.pi))
    penalty = sum(jnp.square(w).sum() for w in kernels) / (2 * SCALE**2) + constant
    nll = optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()
    return nll + penalty / NUM_DATA


def step_on(loss: Loss) -> Callable[..., Any]:
    def step(params: Params, state: optax.OptState, x: Array, y: Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = OPTIMIZER.update(grads, state)
        return value, optax.apply_updates(params, updates), state

    return step


def tracing_seconds(loss: Loss, *arguments: Any) -> float:
    """The time to trace and lower a step, with nothing cached."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(step_on(loss)).lower(*arguments)
    return time.perf_counter() - start


def main() -> None:
    losses = {"jaxobj": with_jaxobj(), "by hand": by_hand}
    heading(
        "A MAP step of an MLP",
        "batch",
        "weights",
        "leaves",
        "jaxobj ms",
        "by hand ms",
        "speed",
        "temporary MiB (by hand)",
        "tracing s (by hand)",
    )
    for batch, widths in MODELS:
        params = initial(widths)
        x = jax.random.normal(jax.random.key(0), (batch, widths[0]))
        y = jax.random.randint(jax.random.key(1), (batch,), 0, widths[-1])
        arguments = params, OPTIMIZER.init(params), x, y
        a, b = race({name: step_on(f) for name, f in losses.items()}, *arguments).values()
        check_equal(a.output, b.output)
        leaves = jax.tree.leaves(params)
        row(
            batch,
            f"{sum(leaf.size for leaf in leaves):,}",
            f"{len(leaves):,}",
            ms(a.seconds),
            ms(b.seconds),
            f"{b.seconds / a.seconds:.2f}",
            f"{a.temporary_mib:.1f} ({b.temporary_mib:.1f})",
            "{:.2f} ({:.2f})".format(*(tracing_seconds(f, *arguments) for f in losses.values())),
        )


if __name__ == "__main__":
    main()
