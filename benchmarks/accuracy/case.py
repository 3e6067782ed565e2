"""One quantity of the sweep, and helpers for writing one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy import inputs as draw


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    oracle: Callable[..., Any]
    draw: Callable[[np.random.Generator], draw.Inputs]
    parameters: tuple[int, ...]
    """The inputs to differentiate in."""
    floor: float = 0
    """Errors are relative to max(floor, |true|): 1 for densities, which cross 0."""
    digits: int = 200
    """The oracle's. A confident row's gradient is 1e-35 of the terms that it is a difference of."""


def converted(source: Callable[..., Any], *places: int, to: Callable[..., Any]) -> Any:
    """Draws from `source`, and converts the inputs at `places` to another parameterisation."""
    return lambda rng: tuple(to(x) if i in places else x for i, x in enumerate(source(rng)))


def same(x: Any) -> Any:
    return x


def two(p: Any) -> list[Any]:
    return [p, 1 - p]
