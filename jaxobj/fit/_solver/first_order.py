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
from jaxobj.fit._solver.newton import Advance
from jaxobj.fit.updates import has_state, kinked_update, searches_lines
from jaxobj.fit.weight_decay import PriorState


class FirstOrder:
    """Runs the optimiser between checks. The curvature serves the verdict, and not the steps."""

    polishes = False
    patience = 1000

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
        steps = jnp.minimum(budget, min(10 + point.x.size // 4, 100))
        point, state = lax.fori_loop(
            0, steps, lambda _, x: self._step(x[0], x[1], quadratic.diagonal), (point, state)
        )
        return Advance(point, state, steps, jnp.array(False), jnp.array(False))

    def regrets(self, state: optax.OptState, quadratic: Quadratic) -> Array:
        """An optimiser's steps are never taken back."""
        return jnp.array(False)

    def _step(self, point: Point, state: optax.OptState, diagonal: Array) -> tuple[Point, Any]:
        problem = self.problem

        def change(params: PyTree) -> Array:
            # A line search on the values themselves would stall with half the digits right.
            x = ravel_pytree(params)[0]
            trial = problem.point(lax.stop_gradient(x))
            value = problem.smooth_change(point, trial, diagonal) + problem.kink_change(
                point.x, trial.x
            )
            return with_slopes(value, (x, problem.subgradient(trial)))

        params, grads = problem.unravel(point.x), problem.unravel(point.gradient)
        value = jnp.zeros_like(point.value) if searches_lines(state) else problem.total(point)
        updates, new_state = kinked_update(
            self.optimizer,
            grads,
            state,
            params,
            problem.leaf_kinks,
            value=value,
            grad=grads,
            value_fn=change,
        )
        trial = problem.point(ravel_pytree(optax.apply_updates(params, updates))[0])
        return trial, jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state)
