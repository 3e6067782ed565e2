"""Every number that the solver decides by, with its reason.

Curvatures are in units that give the matrix a diagonal of 1, and `eps` is the objective's rounding.
"""

from jax import Array

# ---- The form of the curvature ----

DENSE_LIMIT = 1000
"""Above this many parameters no matrix is formed: its factorisation would cost seconds."""
COSTLY_SIZE, COSTLY_WORK = 256, 1e8
"""A matrix costs a product for each parameter, and a well-conditioned fit about 250 in all. Above
this size, and this many rows·parameters², products are tried first."""
TRIAL_STEPS, TRIAL_ITERATIONS = 20, 60
"""The steps, and the products in each, after which that trial has cost as much as the matrices."""
PILOT_ITERATIONS, PILOT_ACCURACY = 20, 1e-4
"""It is made only if a system at the start is solved this easily. Later ones are harder."""
ITERATIONS = 250
"""Products for one step without a matrix. A new gradient is worth more than further ones."""
VERDICT_EFFORT = 4
"""The verdict's systems must be solved and not just improved, so they get this many times more."""
WORKING_SET = 256
"""Coordinates of an L1 fit that are solved for at once. Their factorisation costs about as much
as a gradient of a problem that is large enough to gain, which is one of twice this size."""
WORKING_ROUNDS = 20
"""A working set that has not settled after this many choices is too small."""
SMALL_WORK = 2e6
"""Below this many parameters·entries, compiling takes far longer than even unoptimised code."""

# ---- Steps ----

FIRST_DAMPING = 1e-3
"""Marquardt's: nearly a full Newton step."""
SCALE_FADING = 0.5
"""Damping follows the largest recent curvature, so a coordinate cannot bolt as its own fades."""
LEAST_GAIN = 1e-4
"""Armijo's share of the predicted fall that a step must achieve."""
EXACT_GAIN = 0.05
"""A fall predicted to within this share shows that the quadratic holds."""
RELIEF, EXACT_RELIEF, FULL_RELIEF = 1 / 3, 0.1, 1e-3
"""The least factors on the damping: Nielsen's after a good step, after one that was predicted
exactly, and once nothing is left to do but polish."""
MOST_GROWTH = 1024
"""The factor on the damping doubles with each rejected step in a row, up to this."""
TINY_DAMPING = 1e-30
"""Its reciprocal is still within float32's range."""
SPARE_TRIALS = 10
"""Rejected steps in one run, after which the curvature is measured again."""
ERASED, RETREAT = 1e-4, 30
"""A step that leaves this share of a parameter's curvature has jumped onto a plateau. It is taken
again with this many times the damping."""
NEAR = 0.01
"""After a relative move of less than this, the last matrix is as good as a new one."""
BFGS_SIZE, PARAMETERS_PER_GRADIENT, MOST_BFGS_STEPS = 10, 5, 30
"""A matrix costs about a gradient for every 5 parameters. Until the steps have cost the same, BFGS
updates keep it current. Below 10 parameters a fresh one is worth more than it costs."""
STEP_ACCURACY = 1e-3, 0.1
"""Limits on the √residual to which a step's system is solved, for superlinear convergence."""
ROUGHEST_SOLVE = 0.5
"""Even a gradient that is all rounding is solved to this, so that the step has a length."""
ENTRY = 0.5
"""A pinned coordinate is freed if it is pulled this share as hard as the most pulled, which keeps
the free ones few when there are more features than rows."""
PINNING_ROUNDS = 10
"""Solves in one step, each after pinning the coordinates that crossed a kink or a bound."""
ROUGH_STEPS = 4
"""Steps on the first matrix, if that was estimated from some of the rows."""
OPTIMIZER_STEPS = 10, 100
"""Limits on an optimiser's steps between checks, which cost a step for every few parameters."""

# ---- Progress ----

MAX_STEPS = 20_000
"""The slowest of NIST's problems takes about 6,000."""
NEWTON_PATIENCE, OPTIMIZER_PATIENCE, PATIENCE_SHARE = 50, 1000, 4
"""Steps without progress before giving up, or a quarter of all the steps if that is more."""
ROUNDINGS = 8
"""The rounding of a long sum, in eps."""
CLEAR = 10
"""A change of this many roundings is real."""
LOWER_RESIDUAL, LOWER_DECREMENT = 0.5, 0.8
"""What counts as progress when the value no longer shows any."""
IDLE_CHECKS = 2
"""Checks without progress at a stationary point that end the polishing."""

# ---- The verdict ----

ACCURACY = 1e-3
"""Converged means that each parameter is this close to the minimiser's, relatively."""
NEAR_ZERO = 0.3
"""A parameter near 0 has no digits, so it is held to this times √eps of the largest term."""
LOCATED = 0.3
"""The share of the allowed error that the last step may take, leaving the rest to rounding."""
SHORT_POWER = 0.6
"""Beside the yardstick, that step must be shorter than `tol` to this power."""
STEP_CHECK_ACCURACY = 1e-2
"""Only that step's length matters, so two digits of it do."""
HELD = 0.9
"""If the least damping explains this share of a step's decrement, it set the step's length."""
NOISE = 4
"""The rounding of a slope, in eps times its yardstick."""
SINGULAR = 4
"""A curvature below this many times the least damping is lost in the matrix's rounding."""
UNSEEN = 1e-4
"""A random vector has less than this in a given direction once in ten thousand draws."""
SAFETY = 100
"""The factor by which a bound on the error allows for a random vector's small part in it."""
FILTER_ROUNDS = 12
"""Each at least halves a vector's part in directions that are not singular: to `UNSEEN` in all."""
JITTERS, JITTER_ULPS = 4, 32
"""Points near the last one, and their distance, at which the gradient is rounded anew."""
PROJECTIONS = 3
"""Each leaves a hundredth at most of an error's part along a flat direction."""
FLAT_CURVATURE = 1e-24
"""Or 4·eps² if that is more, which is what rounding leaves of an exactly duplicated column."""
VISIBLE = 100
"""A rise of this many roundings has two digits, enough to tell how it grows."""
RUNG, RUNGS = 4, 60
"""The rise along a direction is taken at lengths that fall by this factor, over 36 decades."""
QUADRATIC = 8, 32
"""Between rungs a kink's rise grows 4 times, a parabola's 16, and a curved valley's wall 256."""
TRUSTED_EPS = 1e-12
"""With finer rounding, a curved valley that seems level is a symmetry. In float32 many a valley
with one lowest point seems level too."""
VALLEY_TRIALS = 6
"""Such a valley is followed for factors of e, e², e⁴ and so on, up to 14 decades."""
KINKED = 1e-2
"""The least expected curvature along a direction in which a Hessian of 0 shows a kink."""
DEAD_TRIALS, DEAD_DECADES = 12, 6
"""Values, from 1e-6 to 1e6 times its own, at which a parameter without influence is tried."""
PLATEAU = 30
"""On a plateau the value rises this many times more inwards than outwards."""
INWARD = 0.99
"""The share of a parameter that is taken away on the way in. At 0 a model may be undefined."""
LOOSE_DAMPING = 100
"""Times the least damping: directions that curve less than this cannot hold a parameter."""
BEYOND = 1e4
"""An inflection is sought where the curvature predicts a rise of this many roundings."""
DOWNWARD = 0.01
"""However loose `tol` is, a curvature below minus this is a saddle's."""
DERIVATIVE_ERROR = 1e-5
"""The last correction of a derivative may hold this share of its energy: 0.3% of its size."""


def default_tol(eps: float) -> float:
    """Well above a long sum's rounding, and a step or two of Newton's method from it."""
    return eps**0.75


def eps_for(tol: Array) -> Array:
    """The rounding at which `tol` is the default."""
    return tol ** (1 / 0.75)


def least_damping(eps: float, size: int) -> float:
    """Enough to cover the rounding of a singular matrix."""
    return eps * min(size, DENSE_LIMIT) ** 0.5
