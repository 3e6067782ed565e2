"""The scale of a Gaussian prior that maximises a linearised model's evidence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.types import ArrayLike, PyTree
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.networks.batched import Fault, as_settings, on_linear_model
from jaxobj.posterior.networks.linear_model import LinearModel
from jaxobj.priors.prior import Prior

_MOST_ROUNDS = 40
_LONGEST_STEP = 3.0  # in the logarithm of the precision
_SETTLED = 0.005  # A step of this length is far below the sampling error.
_BALANCED = 1e-3  # A smaller imbalance is lost in the error of the solves.
_LEAST_EFFECTIVE = 1e-3  # With fewer effective parameters the prior has silenced the model.


def tune_prior(
    objective: Objective,
    params: PyTree,
    *data: Any,
    key: Array,
    num_samples: int = 16,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    max_iterations: int = 5000,
    progress: bool = False,
) -> Prior:
    """The objective's Gaussian prior, at the scale that maximises the linearised model's evidence.

    All its scales are multiplied by one factor, and its mean and selection stay. The arguments and
    failures are those of `linearized`. For the weight decay, see `fit.to_l2_coefficient`.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, log_likelihood, map_objective
        >>> loglik = log_likelihood(lambda w, x: Normal(w * x, 3.0))
        >>> objective = map_objective(loglik, gaussian_prior(scale=1.0))
        >>> print(f"{tune_prior(objective, 0.0, [1.0], [5.0], key=jax.random.key(0)).scale:.1f}")
        4.0
    """
    settings = as_settings(num_samples, batch_size, max_iterations, progress)
    _, factor = on_linear_model(_tune, objective, params, data, sample_weight, key, settings)
    assert objective.prior is not None
    return objective.prior.sharpened(factor)


class _Round(NamedTuple):
    log_factor: Array
    imbalance: Array
    step: Array
    mode: Array
    effective: Array
    solved: Array
    number: Array


def _tune(model: LinearModel, keys: Array) -> tuple[Array, dict[Fault, Array]]:
    """MacKay's rule: at the best scale, the mode's squared length in units of that scale is γ.

    γ, the effective parameters under the prior, is tr((I + F)⁻¹·F) over the entries that it covers.
    Random signs estimate that trace, and the same signs in every round make it a smooth function.
    """
    start = model.start
    signs = jax.vmap(lambda key: jax.random.rademacher(key, start.shape, start.dtype))(keys)
    signs = jnp.where(model.flat[None], 0, signs)

    def advance(old: _Round) -> _Round:
        log_factor = old.log_factor + old.step
        factor = jnp.exp(log_factor)
        mode, arrived = model.mode(old.mode, factor)
        fisher = model.fisher(mode, factor)
        images, solved = jax.vmap(lambda v: model.solve(fisher, fisher(v)))(signs)
        effective = (signs * images).sum(-1).mean()
        length = factor * model.precision @ jnp.square(mode - model.center)
        imbalance = jnp.log(effective / length)
        # MacKay's own step is the imbalance. It falls short, and a secant shows by how much.
        stretch = jnp.where(old.number == 0, 1, old.step / (old.imbalance - imbalance))
        step = jnp.where(stretch > 0, stretch, jnp.inf) * imbalance
        step = jnp.where(jnp.abs(imbalance) < _BALANCED, 0, step).clip(
            -_LONGEST_STEP, _LONGEST_STEP
        )
        return _Round(
            log_factor, imbalance, step, mode, effective, arrived & solved.all(), old.number + 1
        )

    def silenced(state: _Round) -> Array:
        return (state.effective < _LEAST_EFFECTIVE) & (state.imbalance > 0)

    def unfinished(state: _Round) -> Array:
        going = (jnp.abs(state.step) > _SETTLED) & state.solved & ~silenced(state)
        return (state.number == 0) | (going & (state.number < _MOST_ROUNDS))

    zero = jnp.zeros((), start.dtype)
    last = lax.while_loop(
        unfinished, advance, _Round(zero, zero, zero, start, zero, jnp.array(True), jnp.int32(0))
    )
    model.bar.close(jnp.int32(0), last.effective)
    faults = {
        Fault.UNSOLVED: ~last.solved,
        Fault.NO_SIGNAL: silenced(last),
        Fault.UNSETTLED: ~(jnp.abs(last.step) <= _SETTLED),
    }
    return jnp.exp(last.log_factor + last.step), faults
