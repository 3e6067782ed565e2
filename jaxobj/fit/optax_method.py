"""An optax optimiser as the solver's method."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxobj._core.derivatives import with_slopes
from jaxobj._core.types import PyTree
from jaxobj._solver.backend import Array, xp
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import PARAMETERS_PER_GRADIENT, Quadratic
from jaxobj._solver.region import Region
from jaxobj._solver.stationarity import Assessment, value_change
from jaxobj.fit.updates import has_state, kinked_update, searches_lines
from jaxobj.fit.weight_decay import PriorState


class OptaxMethod:
    """Runs the optimiser between checks. The curvature serves the verdict, and not the steps."""

    polishes = False
    patience = 1000

    def __init__(self, optimizer: optax.GradientTransformation, problem: Problem, _: Array) -> None:
        self.problem, self.optimizer = problem, optimizer

    def init(self, point: Point) -> optax.OptState:
        state = self.problem.run(self._init, point.x)
        if has_state(state, PriorState):
            raise ValueError(
                "minimize judges convergence by the objective alone, and beside a MAP objective a "
                "with_prior optimiser would apply the prior twice. Pass map_objective(loglik, "
                "prior) and a plain optimiser."
            )
        contrib = optax.contrib
        if has_state(state, (optax.LookaheadState, contrib.SAMState, contrib.SophiaState)):
            raise ValueError(
                "Lookahead, SAM and Sophia need more than one point and its gradient, which is all "
                "that minimize gives an optimiser. Leave optimizer= out, or pass a plain one."
            )
        return state

    def advance(
        self, point: Point, state: Any, quadratic: Quadratic, found: Assessment, budget: Array
    ) -> tuple[Point, Any, Array]:
        """Takes about as many steps as a check costs."""
        problem = self.problem
        steps = xp.int32(xp.minimum(budget, min(10 + problem.size // PARAMETERS_PER_GRADIENT, 100)))
        fixed = found, problem.region, problem.negligible
        point, state = problem.run(self._take_steps, point, state, steps, *fixed)
        return problem.receive(point), state, steps

    def review(self, point: Point, state: Any, quadratic: Quadratic) -> tuple[Array, Any]:
        """An optimiser's steps are never taken back."""
        return np.False_, state

    def _init(self, flat: FlatObjective, x: Array) -> optax.OptState:
        return self.optimizer.init(flat.layout.unravel(x))

    def _take_steps(
        self,
        flat: FlatObjective,
        point: Point,
        state: Any,
        steps: Array,
        found: Assessment,
        region: Region | None,
        negligible: Array,
    ) -> tuple[Point, Any]:
        problem = self.problem.with_flat(flat)
        problem.region, problem.negligible = region, negligible
        return lax.fori_loop(
            np.int32(0),
            steps,
            lambda _, old: self._step(problem, old[0], old[1], found),
            (point, state),
        )

    def _step(
        self, problem: Problem, point: Point, state: Any, found: Assessment
    ) -> tuple[Point, Any]:
        layout = problem.flat.layout

        def value_fn(params: PyTree) -> Array:
            # A line search on the values themselves would stall at a relative error of √eps.
            x = layout.ravel(params)
            trial = problem.point(reached(lax.stop_gradient(x)))
            gradient = jnp.where(trial.x == x, problem.subgradient(trial), 0)
            return with_slopes(value_change(problem, point, trial, found), (x, gradient))

        def reached(x: Array) -> Array:
            return problem.inside(jnp.where(blocked, point.x, x))

        # At a bound that holds it, a coordinate gets the gradient that its L1 term cancels.
        gradient, blocked = point.gradient, jnp.zeros_like(point.x, bool)
        if (region := problem.region) is not None:
            at_bound = (point.x <= region.lower) | (point.x >= region.upper)
            blocked = at_bound & (problem.subgradient(point) == 0)
            gradient = jnp.where(blocked, region.rate * jnp.sign(region.center - point.x), gradient)
        params, grads = layout.unravel(point.x), layout.unravel(gradient)
        value = jnp.zeros_like(point.value) if searches_lines(state) else problem.total(point)
        extra = {"value": value, "grad": grads, "value_fn": value_fn}
        kinks = problem.flat.l1_terms()
        updates, new = kinked_update(self.optimizer, grads, state, params, kinks, **extra)
        trial = problem.point(reached(layout.ravel(optax.apply_updates(params, updates))))
        return trial, jax.tree.map(lambda new, old: new.astype(old.dtype), new, state)
