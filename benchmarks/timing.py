"""Times competing functions in turn, so that all meet the same machine."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    seconds: float
    temporary_mib: float
    compile_seconds: float
    output: Any


def alternate(
    functions: Mapping[str, Callable[[], Any]], budget: float = 3.0, least: int = 5
) -> dict[str, float]:
    """Each function's median time. They take turns, in alternating order, for `budget` seconds."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    order, deadline = list(functions), time.perf_counter() + budget
    while len(times[order[0]]) < least or time.perf_counter() < deadline:
        for name in order:
            start = time.perf_counter()
            output = jax.block_until_ready(functions[name]())
            times[name].append(time.perf_counter() - start)
            del output
        order.reverse()
    return {name: statistics.median(found) for name, found in times.items()}


def race(
    functions: Mapping[str, Callable[..., Any]], *arguments: Any, **options: Any
) -> dict[str, Timing]:
    """Compiles each function for the same arguments, warms it up, and times them all."""
    compiled, waits = {}, {}
    for name, function in functions.items():
        start = time.perf_counter()
        compiled[name] = jax.jit(function).lower(*arguments).compile()
        waits[name] = time.perf_counter() - start
    outputs = {name: jax.block_until_ready(run(*arguments)) for name, run in compiled.items()}
    seconds = alternate(
        {name: lambda run=run: run(*arguments) for name, run in compiled.items()}, **options
    )
    return {
        name: Timing(
            seconds[name],
            run.memory_analysis().temp_size_in_bytes / 2**20,
            waits[name],
            outputs[name],
        )
        for name, run in compiled.items()
    }


def beside_fastest(
    functions: Mapping[str, Callable[..., Any]], transform: Callable[..., Any], *arguments: Any
) -> tuple[float, str]:
    """The seconds of jaxobj's transformed mean, and its speed beside the fastest of the others."""
    means = {name: transform(lambda *x, f=f: f(*x).mean()) for name, f in functions.items()}
    found = race(means, *arguments, budget=0.7)
    ours = found.pop("jaxobj")
    peer = min(found, key=lambda name: found[name].seconds)
    check_equal(ours.output, found[peer].output)
    return ours.seconds, f"{found[peer].seconds / ours.seconds:.2f} ({peer})"


def check_equal(got: Any, want: Any, tolerance: float = 1e-4) -> None:
    """Raises unless each array agrees, relative to its largest entry."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        error = float(
            np.abs(np.asarray(a, float) - np.asarray(b, float)).max()
            / np.abs(np.asarray(b, float)).max()
        )
        if not error <= tolerance:
            raise AssertionError(f"The outputs differ by {error:.1e} of their largest entry.")


def heading(title: str, *columns: str) -> None:
    """Starts a Markdown table."""
    device = jax.devices()[0].device_kind
    pages = ", huge pages" if "hugetlb=1" in os.environ.get("GLIBC_TUNABLES", "") else ""
    print(f"\n### {title} (JAX {version('jax')}, {device}, {platform.machine()}{pages})\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:.1f}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"


def geometric_mean(ratios: Iterable[float]) -> str:
    return f"**{statistics.geometric_mean(ratios):.2f}**"
