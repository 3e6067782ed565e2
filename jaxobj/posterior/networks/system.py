"""The curvature of a linearised objective, and linear systems with it.

Vectors are in units of the prior's scale, where the curvature is I + F. No eigenvalue is then below
1, so a residual bounds the error in standard deviations of the posterior. Each array holds many
vectors, on its first axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxobj._solver.backend import ZERO, Array, namespace, norm, stop_gradient, while_loop, xp
from jaxobj._solver.krylov import conjugate_gradients, positive
from jaxobj.posterior.networks.linear_model import LinearModel

MOST_ERROR = 0.1  # standard deviations, in the worst of all directions
RELATIVE_ERROR = 1e-3  # A short vector needs more than that, as its length sets the prior's scale.
_SETTLED = 0.01  # A trace stands once a round of refinement changes it by less than this share.
_MOST_REFINEMENTS = 10
_MOST_RANK = 64  # of the preconditioner, which needs as many products as one step of all draws


class _Refinement(NamedTuple):
    found: Array
    solved: Array = np.True_
    settled: Array = np.False_
    number: Array = ZERO


class System:
    """The objective with this `precision` for its prior, and its likelihood times `weight`.

    It is preconditioned at the steps `near`.
    """

    def __init__(
        self, model: LinearModel, near: Array, precision: Array, weight: Array = 1.0
    ) -> None:
        self.model, self.weight, self._is_flat = model, weight, (precision == 0)[None]
        self._standard, noise = model.noise(near, stream=0)
        scale, self._widening = _scale(precision, weight**0.5 * noise)
        self.scale = scale[None]

        # The noise has covariance F, so it leans towards the leading eigenvectors already.
        rank = min(*noise.shape, _MOST_RANK)
        basis = namespace(noise).linalg.qr(_constant(noise * self.scale)[:rank].T)[0].T
        padded = xp.concatenate([basis, xp.zeros_like(noise[rank:])])  # One program serves all.
        self._inverse = _nystrom(basis, _constant(self._fisher(near, padded)[:rank]))

    def precondition(self, v: Array) -> Array:
        """An estimate of the inverse curvature, times `v`."""
        # This is compiled, since on the host BLAS's idle threads would take XLA's cores.
        return self.model.problem.call(_times_inverse, *self._inverse, v)

    def prior_curvature(self, v: Array) -> Array:
        """The prior's part of the curvature, times `v`."""
        return xp.where(self._is_flat, 0, v)

    def solve(self, steps: Array, v: Array, goal: Array) -> tuple[Array, Array, Array]:
        """Solves with the curvature at `steps`: the solutions, their residuals' norms, and success.

        The systems run as one, in which each residual is measured against its own goal.
        """
        damping = self._damping(v)

        def product(u: Array) -> Array:
            return self._fisher(steps, u) + self.prior_curvature(u) + damping * u

        unit, most = positive(goal)[:, None], self.model.max_iterations
        accuracy = xp.sqrt(v.any(-1).sum().astype(v.dtype)) / positive(norm(v / unit))
        found = conjugate_gradients(product, v / unit, accuracy, most, self.precondition)
        residual = found.residual + damping * found.solution
        return found.solution * unit, norm(residual * unit, -1), found.solved

    def effective_parameters(self, mode: Array) -> tuple[Array, Array]:
        """Each entry's share of tr((F + precision)⁻¹·F), and whether its systems were solved.

        Random signs estimate the trace, and unit vectors give that of a small model exactly.
        F·probes can be so large that its roundoff hides the answer, so the solutions are refined.
        """
        probes = xp.sign(self._standard)
        count, size = probes.shape
        if size <= count:
            probes = namespace(probes).eye(count, size, dtype=probes.dtype) * count**0.5

        def is_settled(found: Array, change: Array, _: Array) -> Array:
            return abs((probes * change).sum()) <= _SETTLED * (probes * found).sum()

        found, solved = self._refined(mode, probes, 0.0, is_settled)
        return (probes * found).mean(0), solved

    def gaussian_draws(self, mode: Array, pull: Array) -> tuple[Array, Array]:
        """The minimisers of the objective's quadratic model less pull·step, and success."""

        def is_settled(_: Array, change: Array, v: Array) -> Array:
            return ((change * v).sum(-1) <= MOST_ERROR**2).all()

        found, solved = self._refined(mode, xp.zeros_like(pull), pull, is_settled)
        return mode + self.scale * found, solved

    def _refined(
        self, mode: Array, probes: Array, pull: Array, is_settled: Callable[..., Array]
    ) -> tuple[Array, Array]:
        """Solves for F·probes + pull, which may be so large that its roundoff hides the answer."""

        def refine(old: _Refinement) -> _Refinement:
            v = self._fisher(mode, probes - old.found) - self.prior_curvature(old.found) + pull
            goal = xp.maximum(RELATIVE_ERROR * norm(v, -1), _SETTLED * norm(old.found, -1))
            change, residual, solved = self.solve(mode, v, xp.minimum(goal, MOST_ERROR))
            settled = is_settled(old.found, change, v) & (residual.mean() <= 2 * MOST_ERROR)
            return _Refinement(old.found + change, solved, settled, old.number + 1)

        def unfinished(state: _Refinement) -> Array:
            return state.solved & ~state.settled & (state.number < _MOST_REFINEMENTS)

        last = while_loop(unfinished, refine, _Refinement(xp.zeros_like(self._standard)))
        return last.found, last.solved & last.settled

    def _damping(self, v: Array) -> Array:
        """Flat leaves may have a singular direction, as a softmax's biases do.

        Damping as large as their curvature's roundoff keeps a solution from drifting along it. But
        it also hides a faint curvature, so for continuous targets, which have no softmax, it falls
        with the right-hand side.
        """
        root = xp.sqrt(self._widening)
        least = 1 if self.model.likelihood.is_continuous else root
        size = xp.clip(norm(v, -1)[:, None], least, root)
        return xp.where(self._is_flat, 10 * np.finfo(v.dtype).eps * root * size, 0)

    def _fisher(self, steps: Array, v: Array) -> Array:
        return self.weight * self.scale * self.model.fisher(steps, self.scale * v)


def _scale(precision: Array, noise: Array) -> tuple[Array, Array]:
    """The prior's scale. For a leaf with a flat prior, a bound on its posterior's stands in.

    The other weights may mimic that leaf, and leave it only 1/(1 + λ) of its own curvature, where λ
    is their largest eigenvalue. The second result is 1 + λ: that curvature, in these units.
    """
    sketch = noise * xp.where(precision > 0, positive(precision) ** -0.5, 0)[None]
    widening = 1 + norm(sketch @ sketch.T) / len(noise)
    least = positive(xp.square(noise).mean(0)) / widening
    return xp.where(precision == 0, least, precision) ** -0.5, widening


def _nystrom(basis: Array, images: Array) -> tuple[Array, Array]:
    """Nyström's estimate of the leading eigenvectors and eigenvalues of I + F, from F·basis."""
    linalg, eps = namespace(images).linalg, np.finfo(basis.dtype).eps
    sizes, axes = linalg.eigh(basis @ images.T)
    sizes = xp.where(sizes > eps * sizes.max(), sizes, np.inf)
    vectors, roots, _ = linalg.svd(images.T @ (axes / xp.sqrt(sizes)[None]), full_matrices=False)
    return vectors.T, 1 + roots**2


def _times_inverse(_: Any, vectors: Array, values: Array, v: Array) -> Array:
    """The smallest known eigenvalue stands for all the unknown ones."""
    # A smaller ratio would be lost in the rounding of the subtraction.
    ratios = xp.maximum(values[-1] / values, 100 * np.finfo(v.dtype).eps)
    return (v - (v @ vectors.T * (1 - ratios)[None]) @ vectors) / values[-1]


def _constant(x: Array) -> Array:
    return xp.nan_to_num(stop_gradient(x), posinf=0, neginf=0)
