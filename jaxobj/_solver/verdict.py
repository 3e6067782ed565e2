"""Whether the point at which the loop stopped is a minimiser, to three digits.

`is_certain` settles most fits with one linear system. For the others, `examine` runs one check
for each status, in order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxobj._solver.backend import Array, norm, select, set_at, when, xp
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.inspection import UNSEEN, Inspection
from jaxobj._solver.kinked.rows import Relaxation
from jaxobj._solver.loop import Stop
from jaxobj._solver.stationarity import ACCURACY, GRADIENT_ROUNDOFF, relative_accuracy
from jaxobj._solver.status import Status

_SMALL_PART = 100  # A random vector's part along one direction may be this much below its usual.
_CLEAR_CURVATURE = 0.01  # Beside a diagonal of 1 this is not 0, however loose `tol` is.


class Report(NamedTuple):
    """Where a fit stands."""

    x: Array
    steps: Array
    residual: Array
    status: Array
    blame: Array  # each coordinate's part in a failure
    diagonal: Array  # of the curvature
    relaxation: Relaxation | None = None  # of a likelihood with kinks


class Finding(NamedTuple):
    """The result of one check."""

    holds: Array
    blame: Array  # for each coordinate, its part in the failure


def judge(hessian: Curvature, stop: Stop, tol: Array, explain_failure: bool = True) -> Report:
    """The verdict on the point at which a loop stopped."""
    at = Inspection(hessian, stop, tol)
    wanted = ~is_certain(at) & (explain_failure | (stop.status == Status.CONVERGED))
    status, blame = when(wanted, lambda: examine(at), (stop.status, xp.zeros_like(at.point.x)))
    residual = xp.where(status == Status.NOT_FINITE, np.inf, stop.assessment.residual)
    return Report(at.point.x, stop.steps, residual, status, blame, at.quadratic.diagonal)


def is_certain(at: Inspection) -> Array:
    """Whether the Hessian is so far from singular that the last point must be the minimiser.

    Solving H·z = v for a random v gives ‖z‖ ≥ |v's part along the weakest direction| / λ, which
    bounds the least eigenvalue λ. The gradient and its roundoff, over λ, then bound the error.
    It must be small beside each coordinate itself: on a plateau any absolute error looks harmless.
    """
    if not at.is_float64:  # The bound is too coarse ever to pass.
        return np.False_
    problem, system, wanted = at.problem, at.system, at.stop.status == Status.CONVERGED
    # Independent roundoff errors do not add up along one direction, so the largest stands for all.
    roundoff = _SMALL_PART * problem.eps * (system.scale * at.stop.assessment.gradient_scale).max()
    gradient = norm(system.scale * problem.subgradient(at.point)) + roundoff
    terms = xp.where(system.free, abs(at.point.x) * xp.sqrt(at.quadratic.diagonal), np.inf)
    max_norm = relative_accuracy(at.tol) * terms.min() / gradient
    v = xp.where(wanted, system.random(0), 0)
    if at.quadratic.is_iterative and problem.region is None:  # `examine` is costly then.
        v = _without_flat_shift(at, v)
    found = system.solver(problem.least_damping, UNSEEN / problem.size**0.5, max_norm)(v)
    is_bounded = wanted & found.solved & (norm(found.solution) < max_norm)
    return is_bounded & ~at.probes.falls_beyond(at.stop.assessment, is_bounded)


def examine(at: Inspection) -> tuple[Array, Array]:
    """The status of the first check that holds, or else the loop's; and each coordinate's blame."""
    verdict = at.stop.status, at.problem.subgradient(at.point) / at.stop.assessment.gradient_scale
    for status, check in reversed(CHECKS.items()):
        holds, blame = check(at)
        verdict = select(holds, (np.int32(status), blame.astype(at.point.x.dtype)), verdict)
    return verdict


def not_finite(at: Inspection) -> Finding:
    """The value, the gradient or the curvature is NaN or infinite, so no other check can tell."""
    is_finite = xp.isfinite(at.point.gradient) & xp.isfinite(at.quadratic.diagonal)
    return Finding(at.stop.status == Status.NOT_FINITE, ~is_finite)


def saddle(at: Inspection) -> Finding:
    """The gradient vanishes, but the Hessian has a negative direction or the value falls beyond.

    The second catches an inflection, whose curvature is positive on the side that a fit comes
    from. The edge of a plateau curves downwards too, and is left to `flat`.
    """
    eps, weakest = at.problem.eps, at.weakest
    margin = xp.maximum(eps**0.5, xp.minimum(at.tol, _CLEAR_CURVATURE))
    # Steps that stay on a ridge near the saddle approach it slowly, and may stall first.
    is_near = at.is_stationary | (_has_stalled(at) & (at.stop.assessment.residual**2 <= at.tol))
    wanted = is_near & weakest.is_singular & ~weakest.is_null
    search = at.system.negative_curvature(margin, eps, wanted)
    curves_down, is_inflection = search.curvature < 0, at.falls_beyond & ~weakest.is_singular
    step = at.stop.assessment.step * xp.sqrt(at.quadratic.diagonal)
    holds = (curves_down | is_inflection) & ~_is_on_plateau(at)
    return Finding(holds, xp.where(curves_down, search.direction, step))


def flat(at: Inspection) -> Finding:
    """The objective is level from here outwards, so a zero gradient shows no minimum.

    A parameter may have lost its influence, as a rate whose exponential underflows does. The value
    may rise towards the origin and not away from it, as with separable data. Or a curved valley
    may be level in one direction only.
    """
    weakest = at.weakest
    dead = _without_curvature(at) & weakest.is_singular
    dead &= abs(weakest.direction) > at.problem.eps**0.5
    all_are_dead = dead.any() & (dead == at.system.free).all()
    has_dead_parameter = at.is_stationary & (at.probes.has_influence_elsewhere(dead) | all_are_dead)

    on_plateau = _is_on_plateau(at)
    has_stopped = at.is_stationary | _has_stalled(at)

    in_valley = at.is_stationary & weakest.is_singular & ~at.profile.is_flat
    runs_off = at.probes.valley_runs_off(at.weak_direction, in_valley & _is_accurate(at))
    valley_is_endless = in_valley & (at.profile.is_one_sided | runs_off)

    blame = xp.where(has_dead_parameter, dead, xp.where(on_plateau, at.plateau, _weak_parts(at)))
    return Finding(has_dead_parameter | (on_plateau & has_stopped) | valley_is_endless, blame)


def stalled(at: Inspection) -> Finding:
    """The gradient vanishes on a kink that the objective does not declare.

    No curvature then tells where the minimiser is.
    """
    return Finding(at.is_stationary & ~_is_accurate(at) & _is_kinked(at), at.weakest.direction)


def ill_conditioned(at: Inspection) -> Finding:
    """The gradient vanishes, but roundoff leaves the minimiser uncertain in its third digit.

    A stalled fit ends so too, if it is in a valley that roundoff hides, or where rounding the
    parameters changes the value, as it does once a mixture's scale has collapsed.
    """
    rounding = (at.problem.eps * abs(at.point.x) * xp.sqrt(at.quadratic.diagonal)).max()
    is_too_sharp = rounding > ACCURACY * xp.sqrt(abs(at.point.value))
    explains_stall = _has_stalled(at) & (_is_in_hidden_valley(at) | is_too_sharp)
    holds = (at.is_stationary & ~_is_accurate(at)) | explains_stall
    return Finding(holds, _weak_parts(at))


CHECKS: dict[Status, Callable[[Inspection], Finding]] = {
    Status.NOT_FINITE: not_finite,
    Status.SADDLE: saddle,
    Status.FLAT: flat,
    Status.STALLED: stalled,
    Status.ILL_CONDITIONED: ill_conditioned,
}


def _without_flat_shift(at: Inspection, v: Array) -> Array:
    """Removes from `v` a common shift of the smallest vector among the parameters, if that is flat.

    This is the one redundant direction of a classifier's intercepts.
    """
    sizes, scale = np.diff([0, *at.problem.flat.layout.ends]), at.system.scale
    leaf = np.where(sizes > 1, sizes, np.inf).argmin()
    shift = set_at(xp.zeros_like(v), slice(sizes[:leaf].sum(), sizes[: leaf + 1].sum()), 1) / scale
    shift = shift / norm(shift)
    is_null = norm(at.system.product(shift)) <= GRADIENT_ROUNDOFF * at.problem.eps
    is_flat = is_null & at.probes.profile(scale * shift, is_null).is_flat
    return xp.where(is_flat, v - (v * shift).sum() * shift, v)


def _is_accurate(at: Inspection) -> Array:
    """Whether the point is within the allowed error of a minimiser, which may be one of many."""
    is_duplicate = at.profile.is_flat & at.l1_terms_are_level
    # A point that roundoff puts just off the floor of a curved valley has a false faint curvature.
    is_held = ~at.weakest.is_singular & ~at.profile.is_wall
    is_close = (at.relative_error <= 1).all() & (is_held | is_duplicate)
    is_symmetry = at.may_be_symmetry & at.l1_terms_are_level & ~at.profile.is_quadratic
    return (is_close | is_symmetry) & ~at.falls_beyond


def _is_kinked(at: Inspection) -> Array:
    """Whether the value rises along a direction where the Hessian is 0 and the Fisher's is not."""
    expected = (at.weak_direction * at.quadratic.product(at.weak_direction)).sum()
    expected += (_without_curvature(at) * at.weakest.direction**2).sum()
    return at.weakest.is_singular & ~at.profile.is_flat & (expected > _CLEAR_CURVATURE)


def _is_in_hidden_valley(at: Inspection) -> Array:
    """Whether the values show a parabola along a direction whose curvature is lost in roundoff."""
    is_lost = at.weakest.is_singular & (abs(at.weakest.curvature) < at.shift)
    return is_lost & at.profile.is_quadratic & ~_is_kinked(at)


def _is_on_plateau(at: Inspection) -> Array:
    """A hidden valley also seems to fall for ever, but its shape shows that it has a minimum."""
    has_minimum = at.is_stationary & _is_in_hidden_valley(at) & at.profile.is_bowl
    return at.plateau.any() & ~(has_minimum & ~_is_accurate(at))


def _has_stalled(at: Inspection) -> Array:
    return at.stop.status == Status.STALLED


def _without_curvature(at: Inspection) -> Array:
    return at.system.free & (at.quadratic.diagonal == 0)


def _weak_parts(at: Inspection) -> Array:
    return xp.where(at.weakest.is_singular, at.weakest.direction, at.relative_error)
