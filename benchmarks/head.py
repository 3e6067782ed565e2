"""The linear head: value and gradients, beside optax on stored logits and tokamax."""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxobj
from benchmarks.timing import check_equal, heading, ms, race, row


def ours(hidden: Array, kernel: Array, y: Array) -> Array:
    return jaxobj.nll(jaxobj.LinearCategorical(hidden, kernel), y)


def stored(hidden: Array, kernel: Array, y: Array) -> Array:
    logits = jnp.dot(hidden, kernel, preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def unequal(hidden: Array, kernel: Array, y: Array) -> Array:
    return jaxobj.nll(jaxobj.LinearCategorical(hidden, kernel), y, sample_weight=1.0 + y % 2)


def bare_products(hidden: Array, kernel: Array, y: Array) -> tuple[Array, Array]:
    logits = hidden @ kernel
    return logits @ kernel.T, hidden.T @ logits


def peers() -> dict[str, Callable[..., Array]]:
    try:
        import tokamax
    except ImportError as error:  # It imports Flax NNX, which lags behind the newest JAX.
        print(f"tokamax is left out: {error}", file=sys.stderr)
        return {"optax": stored}

    def fused(hidden: Array, kernel: Array, y: Array) -> Array:
        return tokamax.linear_softmax_cross_entropy_loss(hidden, y, kernel, reduction="mean")

    return {"optax": stored, "tokamax": fused}


def main(
    tokens: int = 4096, features: int = 256, classes: int = 32768, dtype: str = "float32"
) -> None:
    hidden = jax.random.normal(jax.random.key(0), (tokens, features), dtype)
    kernel = jax.random.normal(jax.random.key(1), (features, classes), dtype) / features**0.5
    y = jax.random.randint(jax.random.key(2), (tokens,), 0, classes)
    others = peers()
    losses = {"jaxobj": ours, **others, "jaxobj, unequal weights": unequal}
    functions = {name: jax.value_and_grad(loss, (0, 1)) for name, loss in losses.items()}
    found = race({**functions, "three bare products": bare_products}, hidden, kernel, y)
    for name in others:
        check_equal(
            found["jaxobj"].output, found[name].output, max(1e-4, 4 * float(jnp.finfo(dtype).eps))
        )
    heading(
        f"Linear head, {tokens}×{features}×{classes}, {dtype}", "", "ms", "speed", "temporary MiB"
    )
    for name, timing in found.items():
        row(
            name,
            ms(timing.seconds),
            f"{found['optax'].seconds / timing.seconds:.2f}",
            f"{timing.temporary_mib:.0f}",
        )
    many = [jax.ShapeDtypeStruct((10 * tokens, *x.shape[1:]), x.dtype) for x in (hidden, y)]
    memory = (
        jax.jit(functions["jaxobj"]).lower(many[0], kernel, many[1]).compile().memory_analysis()
    )
    row("jaxobj, ten times the tokens", "", "", f"{memory.temp_size_in_bytes / 2**20:.0f}")


if __name__ == "__main__":
    main(*(int(x) if x.isdigit() else x for x in sys.argv[1:]))
