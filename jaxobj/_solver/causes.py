"""Names the rows, the parameters or the kinks behind a plain call's failure."""

import numpy as np

from jaxobj._core.labels import bad_rows, blamed
from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import Array
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.kinked.model import relax
from jaxobj._solver.krylov import positive
from jaxobj._solver.problem import Point, Problem
from jaxobj._solver.status import Status
from jaxobj._solver.verdict import Report

_BLAME = {
    Status.OUT_OF_STEPS: "The gradient is largest in {}.",
    Status.STALLED: "The gradient is largest in {}.",
    Status.NOT_FINITE: "The derivatives in {} are not finite.",
    Status.SADDLE: "The objective falls along {}.",
    Status.FLAT: "The plateau is along {}.",
    Status.ILL_CONDITIONED: "The weak direction is along {}.",
}
_KINKS = (
    " The gradient jumps here, so the objective has kinks that it does not declare. For an "
    "absolute or pinball loss, score the data with Laplace or AsymmetricLaplace, outside any vmap "
    "or jit of your own. For other kinks, such as ReLU's, use fit.train."
)


def cause(problem: Problem, report: Report) -> str:
    """A sentence on why the fit did not converge, if that is known."""
    status = Status(int(report.status))
    if status == Status.CONVERGED:
        return ""
    if status == Status.NOT_FINITE and (found := not_finite_cause(problem, report.x)):
        return found
    names = name_entries(problem, report.blame)
    smooth = relax(problem, report.relaxation)
    is_kinked = status in (Status.STALLED, Status.OUT_OF_STEPS) and has_kink(smooth, report.x)
    return _BLAME[status].format(names) * bool(names) + _KINKS * is_kinked


def name_entries(problem: Problem, parts: Array) -> str:
    """The parameters that have a large part in a fault."""
    return blamed(problem.flat.initial_params, parts)


def not_finite_cause(problem: Problem, x: Array) -> str:
    """The parameters or the rows that are NaN or infinite, if there are any."""
    if names := name_entries(problem, ~np.isfinite(x)):
        return f"The values of {names} are not finite."
    if problem.reads_padding(x):
        return (
            "At this point the model reads entries in rows of zero sample_weight, which it did not "
            "read at the start and which were replaced as padding. Give those rows ordinary values."
        )
    flat = problem.flat
    log_probs = flat.objective.likelihood and problem.call(FlatObjective.log_probs, x)
    return bad_rows(log_probs, flat.data, flat.weights)


def has_kink(problem: Problem, x: Array) -> bool:
    """Whether the gradient jumps near `x`, where the value does not."""
    size = positive(abs(x))
    directions = np.sign(problem.point(x).gradient), pseudo_random(x, 0)
    return any(_has_kink_along(problem, x, size * direction) for direction in directions)


def _has_kink_along(problem: Problem, x: Array, direction: Array) -> bool:
    """Bisection follows the larger change in the derivative.

    A smooth function's change halves with the interval, and a jump stays.
    """

    def at(length: float) -> Point:
        found = problem.point(x + length * direction)
        return Point(length, found.value, found.gradient @ direction)

    low, high, changes = at(-1e-3), at(1e-3), []
    while high.x - low.x > 100 * problem.eps:
        middle = at((low.x + high.x) / 2)
        left, right = abs(middle.gradient - low.gradient), abs(high.gradient - middle.gradient)
        low, high = (low, middle) if left > right else (middle, high)
        changes.append(max(left, right))
    size = abs(low.gradient) + abs(high.gradient)
    is_visible = changes[-1] > problem.eps**0.5 * (size + changes[0])  # Roundoff stays too.
    is_continuous = abs(high.value - low.value) < problem.eps**0.5 * (size + abs(low.value))
    return is_visible and is_continuous and changes[-1] > 0.3 * changes[-6]
