"""The posterior of a linearised model, as draws that each minimise a perturbed objective."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import as_float, promote
from jaxobj._core.compilation import compiled
from jaxobj._core.derivatives import jacobian
from jaxobj._core.display import brief
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import Value, as_pytree
from jaxobj._solver.backend import map_rows, when, xp
from jaxobj._solver.entry import Task
from jaxobj._solver.krylov import positive
from jaxobj._solver.runner import exact_products
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import Fault, Faults, checked
from jaxobj.posterior.networks.linear_model import LinearModel, on_linear_model
from jaxobj.posterior.networks.minimizers import minimizers
from jaxobj.posterior.networks.system import System


def linearized(
    objective: Objective,
    params: PyTree,
    *data: Any,
    key: Array,
    num_samples: int = 16,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    max_iterations: int = 5000,
    progress: bool = False,
) -> "LinearizedPosterior":
    """Draws from the posterior of the model made linear about `params`, of any size.

    Each draw minimises the linearised objective, with the prior's mean drawn from the prior and
    with noise of the Fisher matrix's covariance added to the gradient. For classes and counts
    the draw then stays where the true likelihood is high, which a Gaussian approximation does not.
    For continuous targets the draws are those of the Gaussian approximation at the mode. For a
    `Normal` of a fixed scale they are exact.

    Memory is about twenty copies of the parameters for each draw, for any number of rows. A solve
    that does not converge raises `ValueError`; under `jit` or `vmap` it gives NaN.

    Args:
        objective: From `map_objective`, with `log_likelihood` and a Gaussian prior.
        params: Where to expand, such as Adam's last point. It need not be a minimum.
        *data: All the data, with rows on the first axis.
        key: A random key.
        num_samples: The draws. A standard deviation from n has a relative error of 1/√(2n).
        sample_weight: A frequency for each observation.
        batch_size: The rows in memory at a time; by default 512.
        max_iterations: The limit on the iterations of conjugate gradients in one solve.
        progress: Whether to show a progress bar, which counts those iterations.

    Returns:
        The draws, to be read through `propagate` and `draws`.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, log_likelihood, map_objective
        >>> loglik = log_likelihood(lambda w, x: Normal(w * x, 1.0))
        >>> objective = map_objective(loglik, gaussian_prior(scale=1.0))
        >>> found = linearized(objective, 0.0, [1.0], [3.0], key=jax.random.key(0), num_samples=999)
        >>> print("{:.2f} ± {:.1f}".format(*found.propagate(lambda w: w)))
        1.50 ± 0.7
    """
    params = params_of(params)
    task = Task(objective, params, data, sample_weight)
    options = num_samples, batch_size, max_iterations, progress
    mean, samples, effective = on_linear_model(_draw, task, key, *options)
    return LinearizedPosterior(params, merged(mean, params), merged(samples, params), effective)


class LinearizedPosterior(Value):
    """Draws of the parameters of a linearised model.

    They are meant for that model. A network itself may predict nonsense at such a draw, so take
    functions of them through `propagate` or `draws`, which linearise the function too.
    """

    def __init__(self, anchor: PyTree, mean: PyTree, samples: PyTree, effective: Array) -> None:
        self._anchor = anchor
        self.mean = mean
        """The linearised model's own mode; `params`, if that was a minimum."""
        self.samples = samples
        """A tree like the parameters, with a new first axis on each fitted leaf."""
        self.effective_parameters = effective
        """How many directions the data determine, and not the prior: tr(F·covariance)."""

    def __repr__(self) -> str:
        count, effective = brief(self.samples), brief(self.effective_parameters)
        return f"LinearizedPosterior(samples={count}, effective_parameters={effective})"

    def draws(self, function: Callable[[PyTree], Any]) -> PyTree:
        """The linearised `function(params)` at each sample.

        Args:
            function: Returns an array or a tree of them, such as the logits of new rows.

        Returns:
            The function's result, with a new first axis of length `num_samples`.
        """
        return _push(as_pytree(function, "function"), self)[1]

    def propagate(self, function: Callable[[PyTree], Any]) -> tuple[PyTree, PyTree]:
        """The linearised `function(params)` with its error bars.

        Args:
            function: Returns an array or a tree of them, such as predictions for new rows.

        Returns:
            Its value at the mode, and the root mean square distance of the draws from that value.
            Both have the shape of the function's result.
        """
        value, draws = _push(as_pytree(function, "function"), self)
        return value, jax.tree.map(
            lambda x, y: jnp.square(y - x[None]).mean(0) ** 0.5, value, draws
        )


def _draw(model: LinearModel) -> tuple[Any, Faults]:
    """The mode, the draws, and the effective number of parameters."""
    mode, found_mode = minimizers(System(model, model.start, model.precision), model.start)
    is_separable = when(~model.has_prior.all(), lambda: _is_on_plateau(model, mode), np.False_)
    faults = {Fault.SEPARABLE: is_separable}
    checked(None, faults)
    system = System(model, mode, model.precision)
    shares, counted = system.effective_parameters(mode)
    draws, found = _perturbed(system, mode)
    model.bar.close(xp.zeros_like(found, int), shares.sum())
    unravel = model.problem.flat.layout.unravel
    result = unravel(model.anchor + mode[0]), unravel(model.anchor[None] + draws), shares.sum()
    return result, faults | {Fault.UNSOLVED: ~(found_mode & counted & found)}


def _perturbed(system: System, mode: Array) -> tuple[Array, Array]:
    """The minimisers of the perturbed objectives, and whether they were found."""
    model = system.model
    standard, noise = model.noise(mode, stream=1)
    pull = system.scale * noise + system.prior_curvature(standard)
    if model.likelihood.is_continuous:
        # The true likelihood would let a draw escape the data, by a wide scale or a heavy tail.
        return system.gaussian_draws(mode, pull)

    # A flat leaf could escape too, as the bias of a ReLU does. So it gets a prior as strong as its
    # own curvature, centred on its Gaussian draw. With a quadratic likelihood that changes nothing.
    start, flat = xp.broadcast_to(mode, pull.shape), ~model.has_prior
    unused = start, np.True_
    gaussian, solved = when(flat.any(), lambda: system.gaussian_draws(mode, pull), unused)
    added = xp.where(flat, positive(xp.square(noise).mean(0)), 0)
    held = System(model, mode, model.precision + added)
    pull = held.scale * (pull / system.scale + added[None] * (gaussian - model.center[None]))
    draws, arrived = minimizers(held, start, pull)
    return draws, solved & arrived


def _is_on_plateau(model: LinearModel, mode: Array) -> Array:
    """Whether the flat leaves' move gained more than a nat, and doubling it would cost nothing."""
    steps = xp.stack([xp.where(model.has_prior[None], mode, k * mode) for k in range(3)])
    before, here, beyond = map_rows(lambda step: model.evaluate(step)[0][0], steps)
    return (before > here + 1) & (beyond < here + 0.01)


@compiled
def _push(
    function: Callable[[PyTree], Any], posterior: LinearizedPosterior
) -> tuple[PyTree, PyTree]:
    def floats(leaves: PyTree) -> PyTree:
        found = function(merged(leaves, posterior._anchor))
        return jax.tree.map(lambda x: promote(as_float(x, "function's result")), found)

    def linear(params: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, value, push(jax.tree.map(jnp.subtract, params, start)))

    with exact_products():
        start = jax.tree.map(promote, trainable(posterior._anchor))
        value, push, *_ = jacobian(floats, start)
        return linear(trainable(posterior.mean)), jax.vmap(linear)(trainable(posterior.samples))
