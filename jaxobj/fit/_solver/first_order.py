"""An optax optimiser as the solver's method."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxobj._core.derivatives import with_slopes
from jaxobj._core.types import PyTree
from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.quadratic import Quadratic
from jaxobj.fit._solver import thresholds as limits
from jaxobj.fit._solver.method import Advance
from jaxobj.fit._solver.stationarity import change
from jaxobj.fit.updates import has_state, kinked_update, searches_lines
from jaxobj.fit.weight_decay import PriorState


class FirstOrder:
    """Runs the optimiser between checks. The curvature serves the verdict, and not the steps."""

    polishes = False
    patience = limits.OPTIMIZER_PATIENCE

    def __init__(self, problem: Problem, optimizer: optax.GradientTransformation) -> None:
        self.problem, self.optimizer = problem, optimizer

    def init(self, point: Point) -> optax.OptState:
        state = self.optimizer.init(self.problem.unravel(point.x))
        if has_state(state, PriorState):
            raise ValueError(
                "minimize judges convergence by the objective alone, and beside a MAP objective a "
                "with_prior optimiser would apply the prior twice. Pass map_objective(loglik, "
                "prior) and a plain optimiser."
            )
        return state

    def advance(
        self,
        point: Point,
        state: optax.OptState,
        quadratic: Quadratic,
        residual: Array,
        budget: Array,
    ) -> Advance:
        """Takes about as many steps as a check costs."""
        least, most = limits.OPTIMIZER_STEPS
        steps = jnp.minimum(
            budget, min(least + point.x.size // limits.PARAMETERS_PER_GRADIENT, most)
        )
        point, state = lax.fori_loop(
            0, steps, lambda _, x: self._step(x[0], x[1], quadratic.diagonal), (point, state)
        )
        return Advance(point, state, steps, jnp.array(False), jnp.array(False))

    def regrets(self, state: optax.OptState, quadratic: Quadratic) -> Array:
        """An optimiser's steps are never taken back."""
        return jnp.array(False)

    def _step(self, point: Point, state: optax.OptState, diagonal: Array) -> tuple[Point, Any]:
        problem = self.problem

        def value_fn(params: PyTree) -> Array:
            # A line search on the values themselves would stall with half the digits right.
            x = ravel_pytree(params)[0]
            trial = problem.point(reached(lax.stop_gradient(x)))
            slope = jnp.where(trial.x == x, problem.subgradient(trial), 0)
            return with_slopes(change(problem, point, trial, diagonal), (x, slope))

        def reached(x: Array) -> Array:
            return problem.inside(jnp.where(blocked, point.x, x))

        # At a bound that holds it, a coordinate gets the gradient that its L1 term cancels.
        gradient, blocked = point.gradient, jnp.zeros_like(point.x, bool)
        if (region := problem.region) is not None:
            at_bound = (point.x <= region.lower) | (point.x >= region.upper)
            blocked = at_bound & (problem.subgradient(point) == 0)
            gradient = jnp.where(blocked, region.rate * jnp.sign(region.center - point.x), gradient)
        params, grads = problem.unravel(point.x), problem.unravel(gradient)
        value = jnp.zeros_like(point.value) if searches_lines(state) else problem.total(point)
        extra = {"value": value, "grad": grads, "value_fn": value_fn}
        updates, new = kinked_update(
            self.optimizer, grads, state, params, problem.leaf_kinks, **extra
        )
        trial = problem.point(reached(ravel_pytree(optax.apply_updates(params, updates))[0]))
        return trial, jax.tree.map(lambda new, old: new.astype(old.dtype), new, state)


def rehearse(optimizer: optax.GradientTransformation, params: PyTree) -> Any:
    """One update on a stand-in objective, whose program shows all the optimiser's settings."""

    def value_fn(params: PyTree) -> Array:
        return ravel_pytree(params)[0].sum()

    extra = {"value": value_fn(params), "grad": params, "value_fn": value_fn}
    update = optax.with_extra_args_support(optimizer).update
    return update(params, optimizer.init(params), params, **extra)
