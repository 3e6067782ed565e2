"""How a fit can end."""

import enum

RUNNING = -1


class Status(enum.IntEnum):
    """The values of a solution's `status`."""

    CONVERGED = 0
    """A minimum, to within `tol`."""
    OUT_OF_STEPS = 1
    """`max_steps` was reached."""
    STALLED = 2
    """No step makes progress."""
    NOT_FINITE = 3
    """The objective, its gradient or its curvature is NaN or infinite."""
    SADDLE = 4
    """A saddle or a maximum."""
    FLAT = 5
    """A plateau, as when the minimiser is at infinity."""
    ILL_CONDITIONED = 6
    """Roundoff hides where the minimiser is."""


MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.OUT_OF_STEPS: (
        "Out of steps. Raise max_steps or start closer. If the value keeps falling, the objective "
        "may be unbounded below: check its sign, or add a prior."
    ),
    Status.STALLED: (
        "Stalled: no step makes progress, and the point is not known to be a minimum. If the "
        "objective is unbounded below, add a prior; if it is noisier than its dtype, loosen tol. "
        "With an optax optimiser, change the learning rate."
    ),
    Status.NOT_FINITE: (
        "The objective or its derivatives are not finite. Check the data for NaN and for targets "
        "outside the support, and drop those rows or give them a sample_weight of 0. Start from "
        "valid parameters. With an optax optimiser, lower the learning rate."
    ),
    Status.SADDLE: (
        "Stopped at a saddle or a maximum, not a minimum. Start from another point, such as "
        "small random values in place of zeros."
    ),
    Status.FLAT: (
        "Stopped on a plateau: the objective is flat from here outwards. The minimiser may be at "
        "infinity, as for separable data, or a parameter may have no influence from this start. "
        "Add a prior, or start from another point."
    ),
    Status.ILL_CONDITIONED: (
        "Too ill-conditioned for this precision: rounding hides where the minimiser is, if there "
        "is one. Centre and decorrelate the features, add a prior, or use float64, as a "
        "call outside jit, vmap and grad does by itself."
    ),
}


class ConvergenceWarning(RuntimeWarning):
    """A plain call ended without converging."""
