"""The scales of the prior and of the noise that maximise a linearised model's evidence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxobj._core.reduction import weighted_sum
from jaxobj._core.types import ArrayLike, PyTree
from jaxobj._solver.backend import ZERO, Array, while_loop, xp
from jaxobj._solver.entry import Task
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import positive
from jaxobj.distributions.independent import Independent
from jaxobj.distributions.normal import Normal
from jaxobj.fit.solution import params_of
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.faults import Fault, Faults
from jaxobj.posterior.networks.likelihood import Batch, LinearLikelihood
from jaxobj.posterior.networks.linear_model import LinearModel, on_linear_model
from jaxobj.posterior.networks.minimizers import minimizers
from jaxobj.posterior.networks.system import System
from jaxobj.priors.prior import Prior

_MOST_ROUNDS = 40
_LONGEST_STEP = 3.0  # in the logarithm of the precision
_SETTLED = 0.005  # A step of this length is far below the sampling error.
_BALANCED = 1e-3  # A smaller imbalance is lost in the error of the solves.
_LEAST_EFFECTIVE = 1e-3  # With fewer effective parameters the prior has silenced the model.
_WIDEST_START = 1e4  # The search starts where tr(F/precision) is at most this, and easy to solve.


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

    The evidence is p(data) = ∫ p(data | params)·p(params) d params. The arguments and failures are
    those of `linearized`. To turn the result into a weight decay, use `fit.to_l2_coefficient`.

    The likelihood is taken as it is. If it is `Normal(f, 1.0)` only because the loss is a mean
    squared error, use `tune_prior_and_noise`.

    Returns:
        The prior, with every scale multiplied by the best factor.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, log_likelihood, map_objective
        >>> loglik = log_likelihood(lambda w, x: Normal(w * x, 3.0))
        >>> objective = map_objective(loglik, gaussian_prior(scale=1.0))
        >>> print(f"{tune_prior(objective, 0.0, [1.0], [5.0], key=jax.random.key(0)).scale:.1f}")
        4.0
    """
    task = Task(objective, params_of(params), data, sample_weight)
    options = num_samples, batch_size, max_iterations, progress
    factor, _ = on_linear_model(_search, task, key, *options)
    return task.objective.prior.sharpened(factor)


def tune_prior_and_noise(
    objective: Objective,
    params: PyTree,
    *data: Any,
    key: Array,
    num_samples: int = 16,
    sample_weight: ArrayLike | None = None,
    batch_size: int | None = None,
    max_iterations: int = 5000,
    progress: bool = False,
) -> tuple[Prior, Array]:
    """As `tune_prior`, for a `Normal` likelihood whose scale is not known either.

    The model's scale must not depend on the parameters. The arguments and failures are those of
    `linearized`.

    Returns:
        The prior, and the factor by which to multiply the model's scale. For `Normal(f, 1.0)` that
        is the standard deviation of the noise. The prior belongs with the model so scaled.

    Examples:
        >>> from jaxobj import Normal, gaussian_prior, log_likelihood, map_objective
        >>> loglik = log_likelihood(lambda w, x: Normal(w * x, 1.0))
        >>> objective, key = map_objective(loglik, gaussian_prior(scale=1.0)), jax.random.key(0)
        >>> prior, noise = tune_prior_and_noise(objective, 0.0, [1.0, 0.0], [5.0, 3.0], key=key)
        >>> print(f"{prior.scale:.1f} {noise:.1f}")
        4.0 3.0
    """
    task = Task(objective, params_of(params), data, sample_weight)
    options = num_samples, batch_size, max_iterations, progress
    factor, noise = on_linear_model(functools.partial(_search, noisy=True), task, key, *options)
    return task.objective.prior.sharpened(factor), noise


class _Round(NamedTuple):
    log_ratio: Array  # of the factor on the prior's precision to that on the likelihood
    weight: Array  # the factor on the likelihood: 1/noise²
    imbalance: Array
    step: Array
    mode: Array
    effective: Array
    solved: Array
    number: Array


def _search(model: LinearModel, noisy: bool = False) -> tuple[tuple[Array, Array], Faults]:
    """MacKay's rule: at the best scale, the mode's squared length in units of that scale is γ.

    γ is the effective number of parameters among those that the prior covers. At the best noise,
    the squared residuals in its units add up to N less all the effective parameters. The mode and γ
    depend only on the ratio of the two precisions, so the search is in that one number.
    """

    def best_weight(step: Array, effective: Array | float) -> Array:
        if not noisy:
            return xp.ones_like(step[0])
        squares, entries = model.problem.call(_squared_residuals, step, likelihood=model.likelihood)
        return (entries - effective) / squares

    def advance(old: _Round) -> _Round:
        log_ratio = old.log_ratio + old.step
        precision = old.weight * xp.exp(log_ratio) * model.precision
        system = System(model, old.mode, precision, old.weight)
        mode, arrived = minimizers(system, old.mode)
        shares, solved = system.effective_parameters(mode)
        effective = xp.where(model.has_prior, shares, 0).sum()
        weight = best_weight(mode[0], shares.sum())
        length = (model.precision * xp.square(mode[0] - model.center)).sum()
        imbalance = xp.log(effective / (weight * length)) - log_ratio
        # MacKay's own step is the imbalance. It falls short, and a secant shows by how much.
        stretch = xp.where(old.number == 0, 1, old.step / (old.imbalance - imbalance))
        step = xp.where(stretch > 0, stretch, np.inf) * imbalance
        step = xp.where(abs(imbalance) < _BALANCED, 0, xp.clip(step, -_LONGEST_STEP, _LONGEST_STEP))
        solved = arrived & solved
        return _Round(log_ratio, weight, imbalance, step, mode, effective, solved, old.number + 1)

    def silenced(state: _Round) -> Array:
        return (state.effective < _LEAST_EFFECTIVE) & (state.imbalance > 0)

    def unfinished(state: _Round) -> Array:
        going = (abs(state.step) > _SETTLED) & state.solved & ~silenced(state)
        return (state.number == 0) | (going & (state.number < _MOST_ROUNDS))

    diagonal = xp.square(model.noise(model.start, stream=0)[1]).mean(0)
    trace = xp.where(model.has_prior, diagonal / positive(model.precision), 0).sum()
    start, zero = xp.log(xp.maximum(trace / _WIDEST_START, 1)), xp.zeros_like(trace)
    weight = best_weight(xp.where(model.has_prior, model.center, 0), 0.0)
    first = _Round(start, weight, zero, zero, model.start, zero, np.True_, ZERO)
    last = while_loop(unfinished, advance, first)
    model.bar.close(xp.zeros_like(last.number), last.effective)
    faults = {
        Fault.UNSOLVED: ~last.solved,
        Fault.NO_SIGNAL: silenced(last),
        Fault.UNSETTLED: ~(abs(last.step) <= _SETTLED),
    }
    return (last.weight * xp.exp(last.log_ratio + last.step), last.weight**-0.5), faults


def _squared_residuals(flat: FlatObjective, step: Array, *, likelihood: LinearLikelihood) -> Array:
    """Their weighted sum, in units of the model's scale, and the weighted number of its terms."""

    def of_batch(batch: Batch, _: Array) -> Array:
        q = batch.distribution(batch.push(step))
        while isinstance(q, Independent):
            q = q.q
        pairs = zip(jax.tree.leaves_with_path(q), likelihood.moving, strict=True)
        moving = [keystr(path) for (path, _), moves in pairs if moves]
        if type(q) is not Normal or moving != [".loc"]:
            raise TypeError(
                "Tuning the noise needs a model that returns Normal(f, scale), alone or inside "
                "Independent, with a scale that does not depend on the parameters. For any other "
                "likelihood use tune_prior."
            )
        y, loc, scale = jnp.broadcast_arrays(batch.data[-1].astype(step.dtype), q.loc, q.scale)
        squares = jnp.square((y - loc) / scale).reshape(*batch.weights.shape, -1)
        terms = squares, jnp.ones_like(squares)
        return jnp.stack([weighted_sum(x.sum(-1), batch.weights) for x in terms]).astype(step.dtype)

    return likelihood.total(flat, of_batch)
