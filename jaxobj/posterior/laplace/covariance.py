"""The covariance and the evidence at a minimum, and the checks that they mean anything."""

from typing import NamedTuple

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import (
    Array,
    cholesky,
    map_rows,
    norm,
    solve_triangular,
    stop_gradient,
    xp,
)
from jaxobj._solver.curvature import Curvature
from jaxobj._solver.kinked.model import count_kinks
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.quadratic import Dense, ScaledHessian
from jaxobj._solver.stationarity import value_roundoff
from jaxobj._special.stirling import HALF_LOG_2PI
from jaxobj.posterior.faults import Fault, Faults

NEAR = 0.03
"""A point this many standard deviations from the minimum has the minimum's error bars."""
ROUNDING_POWER = 0.6
"""So has one whose relative distance is below eps to this power, which a fit cannot improve on."""

_MOST_ROUNDOFF = 3e-3  # Rounding the matrix may change the variances by this fraction,
_MOST_FIRST_ROUNDOFF = 0.1  # or by this, if the matrix only supplies the basis for a second one.
_BEYOND = 0.1  # standard deviations; well past the minimum, if that is `NEAR`


class Covariance(NamedTuple):
    """The covariance rootᵀ·root of the flat parameters at `point`, unless a fault applies."""

    point: Point
    root: Array
    log_evidence: Array
    faults: Faults
    roundoff_error: Array  # about how much roundoff has changed the variances
    curvature: Array


def covariance_at(problem: Problem, x: Array, fisher: bool, refined: bool = False) -> Covariance:
    """Inverts the curvature at `x`.

    A matrix squares the condition number of the data. If `refined`, the curvature is measured
    again in the basis that the first matrix makes orthonormal, which avoids that loss.
    """
    curvature, point = Curvature(problem, fisher), problem.point(x)
    matrix = curvature.matrix(x)
    root, half_log_det = _inverse_root(matrix)
    if refined:
        second, more = _inverse_root(curvature.matrix(x, basis=root))
        root, half_log_det = second @ root, half_log_det + more
    log_evidence = problem.size * HALF_LOG_2PI - half_log_det - point.value

    fixed, matrix, fixed_root = stop_gradient((point, matrix, root))
    roundoff = problem.eps * (xp.square(fixed_root).sum(0) * matrix.diagonal()).sum()
    is_definite = roundoff < (_MOST_FIRST_ROUNDOFF if refined else _MOST_ROUNDOFF)
    if fisher:
        is_definite &= ~_curves_down(problem, fixed.x, matrix)
    at_minimum = _is_near_minimum(problem, fixed, fixed_root, roundoff)
    faults = {
        Fault.NOT_FINITE: ~(fixed.finite & xp.isfinite(matrix).all()),
        Fault.KINKS: np.bool_(count_kinks(problem)),
        Fault.NOT_DEFINITE: ~is_definite,
        Fault.NOT_A_MINIMUM: ~at_minimum | _is_on_plateau(problem, fixed, fixed_root, matrix),
    }
    return Covariance(point, root, log_evidence, faults, roundoff, matrix)


def _inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R with Rᵀ·R = matrix⁻¹, and half the matrix's log-determinant."""
    scale = stop_gradient(matrix.diagonal()) ** -0.5
    factor = cholesky(scale[:, None] * matrix * scale[None, :])
    root = solve_triangular(factor, xp.diag(scale))
    return root, (xp.log(factor.diagonal()) - xp.log(scale)).sum()


def _curves_down(problem: Problem, x: Array, fisher: Array) -> Array:
    """Whether the Hessian has the negative curvature that a Fisher matrix never has."""
    hessian = Curvature(problem, fisher=False).product(x)
    system = ScaledHessian(lambda v: stop_gradient(hessian(v)), Dense(fisher), problem.free(x))
    return system.negative_curvature(problem.eps**0.5, problem.eps).curvature < 0


def _is_near_minimum(problem: Problem, point: Point, root: Array, roundoff: Array) -> Array:
    """Whether the Newton step is a small part of a standard deviation, or lost in rounding x.

    With separable data the step is short only because the variance is huge. So a little past
    the point, the derivative must be at least a hundredth of what the Gaussian predicts.
    """
    whitened = root @ point.gradient
    step, deviations = -whitened @ root, norm(whitened)
    is_rounding = (abs(step) <= (problem.eps**ROUNDING_POWER + roundoff) * abs(point.x)).all()
    direction = step / deviations
    rise = (problem.point(point.x + _BEYOND * direction).gradient * direction).sum()
    return is_rounding | ((deviations < NEAR) & ~(rise < _BEYOND / 100))


def _is_on_plateau(problem: Problem, point: Point, root: Array, matrix: Array) -> Array:
    """Whether a hundredth of a standard deviation costs a whole nat, as at a plateau's edge.

    The Newton step cannot show a plateau so level that the other parameters' roundoff sets it.
    """
    step = 0.01 * xp.sign(pseudo_random(point.x, 0)) @ root
    values = map_rows(lambda x: problem.point(x).value, point.x[None] + xp.stack([step, -step]))
    return ~(values.max() - point.value < 1 + value_roundoff(problem, point, matrix.diagonal()))
