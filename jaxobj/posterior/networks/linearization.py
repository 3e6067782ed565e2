"""The posterior of a linearised model, as draws (Antorán and others, 2023)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import as_float
from jaxobj._core.compilation import compiled
from jaxobj._core.display import brief
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._core.value import Value, as_pytree
from jaxobj._solver.problem import exact_products
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.networks.batched import Fault, as_settings, on_linear_model
from jaxobj.posterior.networks.linear_model import LinearModel, linearize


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

    Memory is a few copies of the parameters for each draw, whatever the number of rows. A solve
    that does not converge raises `ValueError`; under `jit` or `vmap` it gives NaN.

    Args:
        objective: From `map_objective`, with `log_likelihood` and a Gaussian prior.
        params: Where to expand, such as Adam's last point. It need not be a minimum.
        *data: All the data, with rows on the first axis.
        key: A random key.
        num_samples: The draws. A spread from n of them is good to about 1/√(2n).
        sample_weight: A frequency for each observation.
        batch_size: Rows at a time; by default 512.
        max_iterations: The most products with the Fisher matrix in one solve.
        progress: Whether to show a progress bar, which counts those products.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, log_likelihood, map_objective
        >>> loglik = log_likelihood(lambda w, x: Normal(w * x, 1.0))
        >>> objective = map_objective(loglik, gaussian_prior(scale=1.0))
        >>> found = linearized(objective, 0.0, [1.0], [3.0], key=jax.random.key(0), num_samples=999)
        >>> print("{:.2f} ± {:.1f}".format(*found.propagate(lambda w: w)))
        1.50 ± 0.7
    """
    settings = as_settings(num_samples, batch_size, max_iterations, progress)
    params, found = on_linear_model(_draw, objective, params, data, sample_weight, key, settings)
    mean, samples, effective = found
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
        """The linearised `function(params)` at each sample, on a new first axis."""
        return _push(as_pytree(function, "function"), self)[1]

    def propagate(self, function: Callable[[PyTree], Any]) -> tuple[PyTree, PyTree]:
        """The mean and the standard deviation of the linearised `function(params)`."""
        value, draws = _push(as_pytree(function, "function"), self)
        return value, jax.tree.map(
            lambda x, y: jnp.square(y - x[None]).mean(0) ** 0.5, value, draws
        )


def _draw(model: LinearModel, keys: Array) -> tuple[Any, dict[Fault, Array]]:
    """A draw z solves (F + P)·z = b, where b has covariance F + P for the prior's precision P."""
    one = jnp.ones((), model.precision.dtype)
    (mode, arrived), scale = model.mode(model.start, one), model.scale(one)
    fisher = model.fisher(mode, one)

    def draw(key: Array) -> tuple[Array, Array, Array]:
        keys = jax.random.split(key)
        own = jnp.where(model.flat, 0, jax.random.normal(keys[0], scale.shape, scale.dtype))
        z, solved = model.solve(fisher, own + scale * model.batches.noise(mode, keys[1]))
        return mode + scale * z, z @ fisher(z), solved

    samples, effective, solved = jax.vmap(draw)(keys)
    result = (
        model.flat_objective.layout.unravel(mode),
        jax.vmap(model.flat_objective.layout.unravel)(samples),
        effective.mean(),
    )
    model.bar.close(jnp.int32(0), effective.mean())
    return result, {Fault.UNSOLVED: ~(arrived & solved.all())}


@compiled
def _push(
    function: Callable[[PyTree], Any], posterior: LinearizedPosterior
) -> tuple[PyTree, PyTree]:
    def outputs(params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: as_float(x, "function's result"), function(params))

    with exact_products():
        linear = linearize(outputs, posterior._anchor)
        return linear(posterior.mean), jax.vmap(linear)(trainable(posterior.samples))
