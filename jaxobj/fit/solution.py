"""What `minimize` returns, and what it says of a failure."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxobj._core.checks import is_concrete
from jaxobj._core.display import brief
from jaxobj._core.labels import bad_rows, blamed
from jaxobj._core.trees import trainable
from jaxobj._core.types import PyTree
from jaxobj.fit._solver.stages import Task
from jaxobj.fit._solver.status import MESSAGES, Status

_BLAME = {
    Status.OUT_OF_STEPS: "The slope is steepest in {}.",
    Status.STALLED: "The slope is steepest in {}.",
    Status.NOT_FINITE: "The derivatives in {} are not finite.",
    Status.SADDLE: "The objective falls along {}.",
    Status.FLAT: "The plateau is along {}.",
    Status.ILL_CONDITIONED: "The weak direction is along {}.",
}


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
    """A solution stands for its parameters."""
    return start.params if isinstance(start, Solution) else start


def cause(task: Task, params: PyTree, status: Status, blame: Array) -> str:
    """A sentence that names the rows or the parameters behind a failure, if they are known."""
    if status == Status.CONVERGED:
        return ""
    if status == Status.NOT_FINITE:
        flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(trainable(params))])
        if names := blamed(params, ~np.isfinite(flat)):
            return f"The values of {names} are not finite."
        likelihood = task.objective.likelihood
        log_probs = likelihood and likelihood.log_probs(params, task.data, {})[0]
        if rows := bad_rows(log_probs, task.data, task.weights):
            return rows
    return _BLAME[status].format(names) if (names := blamed(params, blame)) else ""
