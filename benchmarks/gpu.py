"""The row kernels and the head at a language model's size, on a GPU.

With a card they are timed. Without one they are compiled for an H100, which needs only the CUDA
toolkit and JAX's CUDA plugin: the memory is then the compiler's own figure, and the time a model's.
"""

import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from benchmarks import dense, head
from benchmarks.timing import heading, ms, race, row

ROWS, HEAD = (8192, 128_256), (8192, 2304, 256_000)
Costs = dict[str, tuple[float, float]]  # seconds, and GiB of temporary memory
Functions = Mapping[str, Callable[..., Any]]


def measured(functions: Functions, inputs: Callable[[], Any]) -> Costs:
    found = race(functions, *inputs())
    return {name: (x.seconds, x.temporary_mib / 1024) for name, x in found.items()}


def modelled(functions: Functions, inputs: Callable[[], Any]) -> Costs:
    from benchmarks import h100  # It needs the CUDA plugin.

    arguments = jax.tree.map(lambda x: h100.array(x.shape, x.dtype), jax.eval_shape(inputs))
    # A branch in the head skips a tile of padding, so all count as taken. The KL's is rarely taken.
    found = {
        name: h100.cost(f, *arguments, open_runs=name in head.LOSSES)
        for name, f in functions.items()
    }
    return {name: (x.model_ms / 1e3, x.temp_gib) for name, x in found.items()}


def main(has_card: bool) -> None:
    costs, kind = (measured, "measured") if has_card else (modelled, "MODELLED for an H100")
    columns = "work", "ms", "speed", "temporary GiB"
    heading("Stored logits, {}×{} in bfloat16, {}".format(*ROWS, kind), *columns, "optax's")
    for name in dense.WORK:
        ours, theirs = costs(dense.steps(name), lambda: dense.inputs(ROWS, "bfloat16")).values()
        row(name, ms(ours[0]), f"{theirs[0] / ours[0]:.2f}", f"{ours[1]:.2f}", f"{theirs[1]:.2f}")
    heading("Linear head, {}×{}×{} in bfloat16, {}".format(*HEAD, kind), *columns)
    steps = {name: jax.value_and_grad(loss, (0, 1)) for name, loss in head.LOSSES.items()}
    found = costs(steps, lambda: head.inputs(*HEAD, "bfloat16"))
    baseline = next(iter(found.values()))[0]
    for name, (seconds, gib) in found.items():
        row(name, ms(seconds), f"{baseline / seconds:.2f}", f"{gib:.2f}")


if __name__ == "__main__":
    # Asked here, a plugin that finds no card would fail, and could then compile nothing.
    probe = subprocess.run(
        [sys.executable, "-c", "import jax; jax.devices('gpu')"], capture_output=True
    )
    if probe.returncode:
        jax.config.update("jax_platforms", "cpu")
    main(has_card=not probe.returncode)
