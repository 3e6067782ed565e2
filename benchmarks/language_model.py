"""The linear head on distilgpt2's hidden states and output matrix, against dense float64.

The weights (Hugging Face, Apache-2.0) are downloaded on the first run. The text is the prose of
Python's own help topics.
"""

import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from scipy import special
from tokenizers import Tokenizer

import jaxobj
from benchmarks.timing import check_equal, heading, ms, race, row

MODEL = "distilbert/distilgpt2"
SEQUENCES, LENGTH, LAYERS, HEADS = 5, 257, 6, 12


def hidden_states(weights: dict[str, np.ndarray], tokens: np.ndarray) -> Array:
    """GPT-2's forward pass, up to the output matrix."""

    def norm(x: Array, name: str) -> Array:
        return (
            jax.nn.standardize(x, algorithm="stable") * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    def linear(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = jnp.asarray(weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]])
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        parts = jnp.split(linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3, -1)
        q, k, v = (part.reshape(*tokens.shape, HEADS, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x += linear(mixed, f"{block}.attn.c_proj")
        x += linear(
            jax.nn.gelu(linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")),
            f"{block}.mlp.c_proj",
        )
    return norm(x, "ln_f")


def dense(hidden: np.ndarray, kernel: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean NLL and both gradients, in NumPy."""
    log_probs, at_label = special.log_softmax(hidden @ kernel, -1), (np.arange(len(y)), y)
    grads = np.exp(log_probs)
    grads[at_label] -= 1
    return -log_probs[at_label].mean(), grads @ kernel.T / len(y), hidden.T @ grads / len(y)


def main() -> None:
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): value for name, value in stored.items()}
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile().encode(text).ids
    tokens = np.reshape(ids[: SEQUENCES * LENGTH], (SEQUENCES, LENGTH))
    hidden, kernel, y = (
        hidden_states(weights, tokens[:, :-1]),
        weights["wte.weight"].T,
        tokens[:, 1:],
    )

    def loss(hidden: Array, kernel: Array) -> Array:
        return jaxobj.nll(jaxobj.LinearCategorical(hidden, kernel), y)

    title = f"distilgpt2, {y.size} tokens: errors against dense float64"
    heading(title, "inputs", "loss", "its error", "hidden gradient", "kernel gradient")
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 1e-2)):
        inputs = jnp.asarray(hidden, dtype), jnp.asarray(kernel, dtype)
        value, grads = jax.jit(jax.value_and_grad(loss, (0, 1)))(*inputs)
        want = dense(
            np.asarray(inputs[0], float).reshape(y.size, -1),
            np.asarray(inputs[1], float),
            y.ravel(),
        )
        got = [
            np.asarray(a, float).reshape(b.shape)
            for a, b in zip((value, *grads), want, strict=True)
        ]
        check_equal(got, want, tolerance)
        errors = (np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, want, strict=True))
        row(dtype, f"{value:.4f}", *(f"{error:.0e}" for error in errors))
    fine_tune(hidden, jnp.asarray(kernel), y)


def fine_tune(hidden: Array, kernel: Array, y: np.ndarray) -> None:
    """One Adam step on the output matrix, with a z-loss. Half of each sequence is a prompt."""
    answer = np.broadcast_to(np.arange(y.shape[1]) >= y.shape[1] // 2, y.shape)
    adam = optax.adam(1e-4)

    def streamed(kernel: Array, hidden: Array) -> tuple[Array, Array]:
        def scores(q: jaxobj.Categorical, y: Array) -> tuple[Array, Array]:
            return 1e-4 * q.log_normalizer**2 - q.log_prob(y), q.mode == y

        head = jaxobj.LinearCategorical(hidden, kernel)
        return jaxobj.streamed_mean(scores, head, y, sample_weight=answer, has_aux=True)

    def stored(kernel: Array, hidden: Array) -> tuple[Array, Array]:
        z = hidden @ kernel
        losses = optax.softmax_cross_entropy_with_integer_labels(z, y)
        losses += 1e-4 * jax.nn.logsumexp(z, -1) ** 2
        return losses.mean(where=answer), answer & (z.argmax(-1) == y)

    def step(loss: Any, kernel: Array, hidden: Array) -> tuple[Array, ...]:
        (value, correct), grads = jax.value_and_grad(loss, has_aux=True)(kernel, hidden)
        return value, correct, kernel + adam.update(grads, adam.init(kernel))[0]

    losses = {"`streamed_mean`": streamed, "optax on stored logits": stored}
    found = race({name: functools.partial(step, f) for name, f in losses.items()}, kernel, hidden)
    columns = "loss", "after the step", "accuracy", "ms", "temporary MiB"
    heading("A fine-tuning step of distilgpt2's head", "", *columns)
    for name, timing in found.items():
        value, correct, moved = timing.output
        figures = value, losses[name](moved, hidden)[0], correct.sum() / answer.sum()
        row(name, *(f"{x:.4f}" for x in figures), ms(timing.seconds), f"{timing.temporary_mib:.0f}")


if __name__ == "__main__":
    main()
