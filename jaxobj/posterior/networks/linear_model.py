"""A model made linear in its parameters, under a Gaussian prior, and solved by products alone.

Systems are solved in units of the prior's scale, where the curvature is I + F. No eigenvalue is
then below 1, so a residual bounds the error in standard deviations of the posterior.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxobj._core.arrays import cast_like, promote
from jaxobj._core.progress import Progress
from jaxobj._core.trees import floating, merged, trainable
from jaxobj._core.types import PyTree
from jaxobj._solver.krylov import Product, conjugate_gradients, positive
from jaxobj._solver.problem import Point
from jaxobj.objectives.objective import Objective
from jaxobj.posterior.laplace.refusals import require_log_joint
from jaxobj.posterior.networks.batches import Batches

_MOST_ERROR = 0.1  # standard deviations, in the worst of all directions
_RELATIVE_ERROR = 1e-3  # A short vector needs more than that, as its length sets the prior's scale.
_MOST_DRIFT = 0.01  # Rounding may take a solution this far from what the recursion believes of it.
_NEWTON_ACCURACY = 0.01  # Newton's next step corrects what this one leaves.
_MOST_NEWTON_STEPS = 100
_MOST_HALVINGS = 40
_DIAGONAL_DRAWS = 4  # They give a flat entry's scale to about a third: enough to solve with.


def model_of(objective: Objective) -> Callable[..., Any]:
    """The function from parameters and inputs to the distribution of the observations."""
    likelihood = getattr(objective, "likelihood", None)
    if likelihood is None or likelihood.model is None:
        raise TypeError(
            "The Fisher matrix needs the model's distribution. Build the objective with "
            "map_objective or mle_objective, from log_likelihood(model)."
        )
    return likelihood.model


def require_gaussian_prior(objective: Objective, params: PyTree) -> None:
    """Refuses an objective that has no linearised posterior."""
    require_log_joint(objective)
    model_of(objective)
    if objective.prior is None or objective.prior.moments(params) is None:
        raise TypeError(
            f"The linearised posterior needs a Gaussian prior, but the objective's is "
            f"{objective.prior!r}. Use map_objective(loglik, gaussian_prior(...))."
        )


def linearize(function: Callable[[PyTree], Any], anchor: PyTree) -> Callable[[PyTree], Any]:
    """The first-order expansion of a function of the parameters, whose result may be any tree."""

    def floats(leaves: PyTree) -> tuple[PyTree, Any]:
        found = function(merged(leaves, anchor))
        return jax.tree.map(promote, trainable(found)), found

    start = jax.tree.map(promote, trainable(anchor))
    # Transposing reverse mode gives the Jacobian of a function that has no forward mode.
    value, pull, whole = jax.vjp(floats, start, has_aux=True)
    push = jax.linear_transpose(pull, value)

    def linear(params: PyTree) -> Any:
        step = jax.tree.map(jnp.subtract, trainable(params), start)
        return merged(jax.tree.map(jnp.add, value, push((step,))[0]), whole)

    return linear


class Settings(NamedTuple):
    """The options of a call that are fixed when it is compiled."""

    num_samples: int
    batch_size: int
    max_iterations: int
    progress: bool


class Solved(NamedTuple):
    solution: Array
    converged: Array


class LinearModel:
    """The linearised MAP objective, whose prior's precision can be multiplied by a `factor`."""

    def __init__(
        self,
        objective: Objective,
        params: PyTree,
        data: tuple[Any, ...],
        weights: Array | None,
        key: Array,
        settings: Settings,
    ) -> None:
        def linear(moved: PyTree, *inputs: Any) -> Any:
            return linearize(lambda params: model_of(objective)(params, *inputs), params)(moved)

        self.batches = Batches(linear, params, data, weights, settings.batch_size)
        self.bar = Progress(settings.progress, "effective", None)
        self._most = settings.max_iterations
        self.flat_objective, self.start = self.batches.flat_objective, self.batches.start
        self.center, self.precision = self._moments(objective, params)
        self.flat = self.precision == 0
        keys = jax.random.split(key, _DIAGONAL_DRAWS)
        draws = jax.vmap(lambda key: self.batches.noise(self.start, key))(keys)
        self._of_flat = positive(jnp.square(draws).mean(0))

    def scale(self, factor: Array) -> Array:
        """The prior's scale. Where it is flat, the data's own stands in."""
        return lax.rsqrt(jnp.where(self.flat, self._of_flat, factor * self.precision))

    def fisher(self, x: Array, factor: Array) -> Product:
        """Products with the Fisher matrix, in units of the scale."""
        product, scale = self.batches.product(x), self.scale(factor)
        return lambda v: scale * product(scale * v)

    def solve(self, fisher: Product, v: Array, error: Array | None = None) -> Solved:
        """Solves with the curvature, until the residual is within `error`."""

        def product(u: Array) -> Array:
            self.bar.tick()
            return fisher(u) + jnp.where(self.flat, 0, u)

        size = jnp.linalg.norm(v)
        error = jnp.minimum(_MOST_ERROR, _RELATIVE_ERROR * size) if error is None else error
        found = conjugate_gradients(product, v, error / positive(size), self._most)
        claimed, actual = (
            found.solution @ (v - found.residual),
            found.solution @ product(found.solution),
        )
        return Solved(
            found.solution, found.solved & (jnp.abs(actual - claimed) <= _MOST_DRIFT * claimed)
        )

    def mode(self, start: Array, factor: Array) -> Solved:
        """The minimiser, by Newton's method on the Fisher matrix."""
        scale, precision = self.scale(factor), factor * self.precision

        def point(x: Array) -> Point:
            data, away = self.batches.point(x), x - self.center
            return Point(
                x, data.value + (precision * away) @ away / 2, data.gradient + precision * away
            )

        def iterate(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
            old, steps, *_ = state
            slope, length = scale * old.gradient, jnp.linalg.norm((old.x - self.center) / scale)
            wanted = jnp.minimum(_MOST_ERROR, _RELATIVE_ERROR * length)
            error = jnp.maximum(wanted, _NEWTON_ACCURACY * jnp.linalg.norm(slope))
            step, solved = self.solve(self.fisher(old.x, factor), -slope, error)
            new, fell = _backtrack(point, old, scale * step)
            arrived = solved & (error == wanted) & (-slope @ step <= wanted**2) & old.finite
            return optax.tree.where(fell, new, old), steps + 1, arrived, ~fell

        first = point(start), jnp.int32(0), jnp.array(False), jnp.array(False)
        last, _, arrived, _ = lax.while_loop(
            lambda state: (state[1] < _MOST_NEWTON_STEPS) & ~state[2] & ~state[3], iterate, first
        )
        return Solved(last.x, arrived)

    def _moments(self, objective: Objective, params: PyTree) -> tuple[Array, Array]:
        assert objective.prior is not None
        every = zip(objective.prior.moments(params) or (), floating(params), strict=True)
        moments = [found or (None, None) for found, fitted in every if fitted]
        leaves = jax.tree.leaves(self.flat_objective.layout.unravel(self.start))

        def flat(settings: Any) -> Array:
            pairs = zip(leaves, settings, strict=True)
            parts = (jnp.zeros_like(x) + (0 if y is None else cast_like(x, y)) for x, y in pairs)
            return jnp.concatenate([x.ravel().astype(self.start.dtype) for x in parts])

        center, precision = map(flat, zip(*moments, strict=True))
        return center, precision


def _backtrack(point: Callable[[Array], Point], old: Point, step: Array) -> tuple[Point, Array]:
    """Halves a step until it descends. Where values drown in rounding, slopes still tell."""
    rounding = 100 * jnp.finfo(old.value.dtype).eps * jnp.abs(old.value)

    def descends(new: Point) -> Array:
        overshot = new.gradient @ step > -0.5 * old.gradient @ step
        return new.finite & (new.value <= old.value + rounding) & ~overshot

    def halve(state: tuple[Point, Array]) -> tuple[Point, Array]:
        return point(old.x + 0.5 ** state[1].astype(step.dtype) * step), state[1] + 1

    new, _ = lax.while_loop(
        lambda state: (state[1] == 0) | (~descends(state[0]) & (state[1] < _MOST_HALVINGS)),
        halve,
        (old, jnp.int32(0)),
    )
    return new, descends(new)
