"""What `minimize` returns."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxobj._core.checks import is_concrete
from jaxobj._core.data import from_frames
from jaxobj._core.display import brief
from jaxobj._core.types import PyTree
from jaxobj._solver.status import MESSAGES, Status


class _Fields(NamedTuple):
    params: PyTree
    """The last point: the minimiser, if `converged`."""
    value: Array
    """The objective there."""
    steps: Array
    """The number of steps tried."""
    residual: Array
    """The distance from stationarity, free of units."""
    status: Array
    """An integer: see `Status`."""


class Solution(_Fields):
    """A named tuple of `params`, `value`, `steps`, `residual` and `status`, from `minimize`."""

    cause: str = ""
    """The parameters or rows behind a failure, which a call outside `jit` and `vmap` knows."""

    @property
    def converged(self) -> Array:
        """Whether `params` is a minimiser, to about three digits or better."""
        return self.status == Status.CONVERGED

    @property
    def message(self) -> Any:
        """What happened and what to try: a string, or after `vmap` a list of them."""
        found = np.vectorize(MESSAGES.get, otypes=[object])(np.asarray(self.status)).tolist()
        return f"{found} {self.cause}" if self.cause else found

    def __repr__(self) -> str:
        status = brief(self.status)
        if (
            isinstance(self.status, Array)
            and is_concrete(self.status)
            and self.status.dtype.kind == "i"
        ):
            codes, counts = np.unique(self.status, return_counts=True)
            names = [Status(code).name for code in codes]
            each = ", ".join(f"{n} {name}" for n, name in zip(counts, names, strict=True))
            status = f"[{each}]" if self.status.ndim else names[0]
        return (
            f"Solution(status={status}, value={brief(self.value)}, steps={brief(self.steps)}, "
            f"params={brief(self.params)})"
        )


def params_of(start: PyTree) -> PyTree:
    """A start as a tree of arrays. A solution stands for its parameters."""
    return from_frames(start.params if isinstance(start, Solution) else start, "params")
