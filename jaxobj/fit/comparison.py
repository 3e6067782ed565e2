"""Does a weight-decay recipe reach the MAP?"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxobj._core.checks import whole_number
from jaxobj._core.compilation import compiled
from jaxobj._core.data import as_data
from jaxobj._core.trees import merged, trainable
from jaxobj._core.types import PyTree
from jaxobj.fit.minimization import minimize
from jaxobj.fit.solution import Solution
from jaxobj.fit.steps import State, count_observations, stepper
from jaxobj.fit.weight_decay import require_optimizer, to_l2_coefficient
from jaxobj.objectives.likelihood import map_objective, mle_objective
from jaxobj.objectives.objective import Objective
from jaxobj.priors.prior import Prior

Recipe = Callable[[Array, PyTree], optax.GradientTransformation]


class Comparison(NamedTuple):
    """What `compare_weight_decay` returns."""

    map: Solution
    """`minimize`'s result on the MAP objective."""
    params: PyTree
    """The parameters after the optimiser's last step."""
    rate: Array
    """The weight decay that corresponds to the prior."""
    distances: Array
    """‖params − MAP‖ / ‖MAP‖ after each step, of shape (steps,)."""


def compare_weight_decay(
    loglik: Callable[..., Any], prior: Prior, params: PyTree, *data: Any, recipe: Recipe, steps: int
) -> Comparison:
    """Runs an optimiser with weight decay on the mean NLL, and measures its distance from the MAP.

    Args:
        loglik: As for `map_objective`. Each row counts as one observation.
        prior: A Gaussian prior with mean 0 and a single scale.
        params: The starting point, for both the optimiser and `minimize`.
        *data: The data.
        recipe: `recipe(rate, mask)` returns an optax optimiser that decays the leaves in `mask`.
        steps: The number of full-batch steps.

    Returns:
        A `Comparison`, whose `distances` has shape (steps,).

    Examples:
        >>> from jaxobj import Normal, gaussian_prior
        >>> def coupled(rate, mask):
        ...     return optax.chain(optax.add_decayed_weights(rate, mask), optax.sgd(0.5))
        >>> result = compare_weight_decay(
        ...     lambda mean, y: Normal(mean, 1.0).log_prob(y),
        ...     gaussian_prior(scale=1.0), 0.0, [1.0, 2.0, 3.0], recipe=coupled, steps=50,
        ... )
        >>> print(f"{result.params:.3f}", bool(result.distances[-1] < 1e-6))
        1.500 True
    """
    steps, likelihood = whole_number(steps, "steps", 0), mle_objective(loglik)
    data, _ = as_data(data, None)
    rate = to_l2_coefficient(prior, count_observations(likelihood, params, data, None, {}))
    best = minimize(map_objective(loglik, prior), params, *data)
    trained, distances = _follow(likelihood, prior, params, data, recipe, rate, steps, best.params)
    return Comparison(best, merged(trained, params), rate, distances)


@compiled
def _follow(
    likelihood: Objective,
    prior: Prior,
    params: PyTree,
    data: tuple[Any, ...],
    recipe: Recipe,
    rate: Array,
    steps: int,
    best: PyTree,
) -> tuple[PyTree, Array]:
    optimizer = recipe(rate, prior.mask(trainable(params)))
    require_optimizer(optimizer)
    state, step = stepper(likelihood, params, (data, None), {}, optimizer)
    goal = ravel_pytree(trainable(best))[0]

    def advance(state: State, _: None) -> tuple[State, Array]:
        state, _record = step(state, (data, None), {})
        return state, jnp.linalg.norm(ravel_pytree(state[0])[0] - goal) / jnp.linalg.norm(goal)

    (trained, _), distances = lax.scan(advance, state, length=steps)
    return trained, distances
