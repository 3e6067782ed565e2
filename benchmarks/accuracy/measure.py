"""The errors of a function, against an oracle that takes the rounded inputs as exact."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from mpmath import mp

from benchmarks.accuracy.cases import Case

TOLERANCES = {"float32": (1e-5, 1e-4), "float64": (1e-12, 1e-12)}
"""The errors that jaxobj allows itself in a value and in a gradient."""


class Errors(NamedTuple):
    """One error for each input."""

    value: np.ndarray
    gradient: np.ndarray


class Truth(NamedTuple):
    """Stacked inputs, with the true values and the true gradients, flattened, of each."""

    inputs: list[np.ndarray]
    values: np.ndarray
    gradients: list[np.ndarray]


def truth(case: Case, count: int, dtype: Any) -> Truth:
    """Draws `count` inputs, seeded by the case's name, and evaluates the oracle on them."""
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    drawn = [[np.asarray(x, dtype) for x in case.draw(rng)] for _ in range(count)]
    with mp.workdps(case.digits):
        rows = [[[mp.mpf(float(v)) for v in x.ravel()] for x in row] for row in drawn]

        def oracle(row: list[list[Any]]) -> Any:
            return case.oracle(*(x if len(x) > 1 else x[0] for x in row))

        values = np.array([float(oracle(row)) for row in rows])
        gradients = [np.array([_gradient(oracle, row, i) for row in rows]) for i in case.parameters]
    return Truth([np.stack(column) for column in zip(*drawn, strict=True)], values, gradients)


def errors(case: Case, function: Callable[..., Any], true: Truth, compiled: bool = True) -> Errors:
    """Each input's error in the value, and in the gradient of its worst parameter.

    A gradient's error is relative to the largest true entry for that parameter. NaN and wrong
    infinities count as an infinite error.
    """
    both = jax.vmap(jax.value_and_grad(function, case.parameters))
    values, gradients = (jax.jit(both) if compiled else both)(*true.inputs)
    # Hardware flushes results below the normal range to 0, and so what is made from them.
    info = np.finfo(values.dtype)
    least = max(float(info.tiny / info.eps), 1e-100)
    in_value = _relative(values[:, None], true.values[:, None], max(case.floor, least))
    pairs = zip(gradients, true.gradients, strict=True)
    in_gradient = [
        _relative(got.reshape(want.shape), want, max(least, 1e-60)) for got, want in pairs
    ]
    return Errors(in_value, np.max(in_gradient, axis=0))


def _relative(got: Any, want: np.ndarray, floor: float) -> np.ndarray:
    error = np.abs(np.asarray(got, float) - want).max(-1) / np.maximum(np.abs(want).max(-1), floor)
    return np.where(np.isnan(error), np.inf, error)


def _gradient(oracle: Callable[..., Any], row: list[list[Any]], which: int) -> list[float]:
    def grad(entry: int) -> float:
        x = row[which][entry]
        if mp.isinf(x):
            return 0.0
        step = mp.mpf(10) ** (-3 * mp.dps // 10) * (min(abs(x), 1) or 1)
        moved = [[*row[which][:entry], x + s, *row[which][entry + 1 :]] for s in (step, -step)]
        up, down = (oracle([*row[:which], m, *row[which + 1 :]]) for m in moved)
        return float((up - down) / (2 * step))

    return [grad(entry) for entry in range(len(row[which]))]
