"""The linear head: value and both gradients, beside optax on stored logits and tokamax."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxobj
from benchmarks.timing import check_equal, heading, ms, race, row
from jaxobj import LinearCategorical

Loss = Callable[[Array, Array, Array, Array], Array]


def stored(hidden: Array, kernel: Array, y: Array, weights: Array) -> Array:
    logits = (hidden @ kernel).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return (weights * losses).sum() / weights.sum()


def weighted(hidden: Array, kernel: Array, y: Array, weights: Array, **options: Any) -> Array:
    return jaxobj.nll(LinearCategorical(hidden, kernel, **options), y, sample_weight=weights)


def policy(hidden: Array, kernel: Array, y: Array, weights: Array) -> Array:
    def each(q: jaxobj.Categorical, y: Array) -> Array:
        return -jnp.exp(q.log_prob(y) + 10) - 0.01 * jaxobj.entropy(q)

    return jaxobj.streamed_mean(each, LinearCategorical(hidden, kernel), y, sample_weight=weights)


LOSSES: dict[str, Loss] = {
    "optax on stored logits": stored,
    "`nll`, any weights": weighted,
    "`nll`, a mean": lambda h, k, y, w: jaxobj.nll(LinearCategorical(h, k), y),
    "`streamed_mean`, a policy loss with its entropy": policy,
    "`log_prob` of each token": lambda h, k, y, w: -LinearCategorical(h, k).log_prob(y) @ w,
}


def bare_products(hidden: Array, kernel: Array, *_: Array) -> tuple[Array, Array]:
    logits = hidden @ kernel
    return logits @ kernel.T, hidden.T @ logits


def by_tokamax() -> dict[str, Loss]:
    try:
        import tokamax
    except ImportError as error:  # It needs Python 3.12, and a JAX that Flax NNX supports.
        print(f"tokamax is left out: {error}", file=sys.stderr)
        return {}

    def fused(implementation: str | None) -> Loss:
        return lambda h, k, y, w: tokamax.linear_softmax_cross_entropy_loss(
            h, y, k, reduction="mean", implementation=implementation
        )

    return {"tokamax": fused(None), "tokamax, `chunked_xla`": fused("chunked_xla")}


def inputs(tokens: int, features: int, classes: int, dtype: str) -> tuple[Array, ...]:
    keys = jax.random.split(jax.random.key(0), 4)
    hidden = jax.random.normal(keys[0], (tokens, features), dtype)
    kernel = jax.random.normal(keys[1], (features, classes), dtype) / features**0.5
    y = jax.random.randint(keys[2], (tokens,), 0, classes)
    return hidden, kernel, y, jax.random.uniform(keys[3], (tokens,), minval=0.1)


def main(
    tokens: int = 3000, features: int = 192, classes: int = 50257, dtype: str = "float32"
) -> None:
    arguments, peers = inputs(tokens, features, classes, dtype), by_tokamax()
    losses = LOSSES | {
        "`nll`, half the tokens masked": lambda h, k, y, w: weighted(h, k, y, w > 0.55),
        "`nll`, `tile_size=64`": lambda *x: weighted(*x, tile_size=64),
        **peers,
    }
    functions = {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()}
    found = race({**functions, "three bare products": bare_products}, *arguments)
    theirs, ours, mean, *_ = found.values()
    check_equal(ours.output, theirs.output, max(1e-4, 4 * float(jnp.finfo(dtype).eps)))
    heading(
        f"Linear head, {tokens}×{features}×{classes}, {dtype}", "", "ms", "speed", "temporary MiB"
    )
    for name, timing in found.items():
        speed = f"{theirs.seconds / timing.seconds:.2f}"
        row(name, ms(timing.seconds), speed, f"{timing.temporary_mib:.0f}")
    many = jax.eval_shape(lambda: inputs(10 * tokens, features, classes, dtype))
    memory = jax.jit(functions["`nll`, any weights"]).lower(*many).compile().memory_analysis()
    row("`nll`, ten times the tokens", "", "", f"{memory.temp_size_in_bytes / 2**20:.0f}")
    for name in peers:  # `chunked_xla` pads the classes with logits of 0, and counts them.
        print(f"\nThe loss of {name} differs by {found[name].output[0] / mean.output[0] - 1:.0e}.")


if __name__ == "__main__":
    main(*(int(x) if x.isdigit() else x for x in sys.argv[1:]))
