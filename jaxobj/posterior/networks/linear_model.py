"""The way into a linearised model under a Gaussian prior: its checks and its compiled functions.

Like the solver, what uses them runs on NumPy in a plain call on a CPU, and is traced otherwise.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.checks import as_key, whole_number
from jaxobj._core.progress import Progress
from jaxobj._core.trees import floating
from jaxobj._core.types import PyTree
from jaxobj._solver.backend import Array, xp
from jaxobj._solver.entry import Task, run_as_given
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.implicit import refusing_derivatives
from jaxobj._solver.problem import Problem
from jaxobj.posterior.faults import Fault, Faults, checked, require_log_joint
from jaxobj.posterior.networks.likelihood import BATCH, LinearLikelihood

_SMALL_WORK = 2**24  # Below this many draws·parameters·rows, compiling outlasts the computing.
_NO_DERIVATIVE = (
    "A linearised posterior and its tuned prior have no derivatives, since their solves stop "
    "early. For a small model, differentiate laplace_approximation."
)


def on_linear_model(
    function: Callable[["LinearModel"], tuple[PyTree, Faults]],
    task: Task,
    key: Array,
    *options: Any,
) -> PyTree:
    """The result of `function(LinearModel(problem, key, *options))`, unless there is a fault."""
    require_log_joint(task.objective)
    if (prior := task.objective.prior) is None or prior.moments(task.params) is None:
        raise TypeError(
            f"The linearised posterior needs a Gaussian prior, but the objective's is "
            f"{prior!r}. Use map_objective(loglik, gaussian_prior(...))."
        )

    def compute(problem: Problem) -> tuple[PyTree, Faults]:
        model = LinearModel(problem, key, *options)
        checked(None, model.faults)  # On the host these are known before the work starts.
        result, faults = function(model)
        return jax.tree.map(jnp.asarray, result), model.faults | faults

    result = checked(*run_as_given(compute, task, key, jax.default_backend() == "cpu"))
    jax.effects_barrier()  # Any progress bar ends before the call does.
    return result


class LinearModel:
    """The linearised MAP objective. A step is the flat parameters less the `anchor`."""

    def __init__(
        self,
        problem: Problem,
        key: Array,
        num_samples: int,
        batch_size: int | None,
        max_iterations: int,
        progress: bool,
    ) -> None:
        self.problem, self._key = problem, as_key(key, "key")
        self.num_samples = whole_number(num_samples, "num_samples", 1)
        self.max_iterations = whole_number(max_iterations, "max_iterations", 1)
        self.bar = Progress(progress, "effective", None)
        size = whole_number(BATCH if batch_size is None else batch_size, "batch_size", 1)
        self.likelihood = problem.ask(functools.partial(LinearLikelihood.of, batch_size=size))

        work = self.num_samples * problem.size * self.likelihood.observations[0]
        is_small = problem.on_host and work <= _SMALL_WORK
        problem.host_dtype, problem.optimized = problem.dtype, not is_small
        self.anchor = problem.rounded(refusing_derivatives(problem, _NO_DERIVATIVE))
        mean, self.precision, coupled = problem.call_once(self._setup)
        self.center, self.has_prior = mean - self.anchor, self.precision != 0
        # Copies of the mode are cheaper than a second program, in a small model.
        copies = self.num_samples if is_small else 1
        self.start = xp.zeros_like(self.anchor, shape=(copies, problem.size))
        values, gradients = self.evaluate(self.start)
        is_finite = xp.isfinite(values).all() & xp.isfinite(gradients).all()
        self.faults = {Fault.COUPLED_BATCH: coupled, Fault.NOT_FINITE: ~is_finite}

    def evaluate(self, steps: Array) -> tuple[Array, Array]:
        """The negative log-likelihood at each step, and its gradient."""
        return self.problem.call(self.likelihood.evaluate, steps)

    def fisher(self, steps: Array, vectors: Array) -> Array:
        """Each vector times the Fisher matrix at its own step, or at the only one."""
        self.bar.tick()
        return self.problem.call(self.likelihood.fisher, steps, vectors)

    def noise(self, steps: Array, stream: int) -> tuple[Array, Array]:
        """Standard normal vectors, and others whose covariance is the Fisher matrix at steps[0]."""
        arguments = steps[0], self._key, np.int32(stream)
        return self.problem.call(self.likelihood.noise, *arguments, count=self.num_samples)

    def _setup(self, flat: FlatObjective) -> tuple[Array, ...]:
        """The prior's mean and precision, and whether the model couples its rows."""
        prior: Any = flat.objective.prior
        params = flat.initial_params
        fitted = itertools.compress(prior.moments(params), floating(params))
        moments = zip(*(found or (None, None) for found in fitted), strict=True)
        mean, precision = (flat.layout.spread([*x], 0) for x in moments)
        return mean, precision, self.likelihood.couples_rows(flat)
