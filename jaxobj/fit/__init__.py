"""Fitting: optax training, a solver that checks its convergence, and priors as weight decay."""

from jaxobj._solver.status import ConvergenceWarning, Status
from jaxobj.fit.adamw import implied_prior
from jaxobj.fit.comparison import Comparison, compare_weight_decay
from jaxobj.fit.minimization import minimize
from jaxobj.fit.solution import Solution
from jaxobj.fit.training import Training, train
from jaxobj.fit.weight_decay import from_l2_coefficient, to_l2_coefficient, with_prior

__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "Solution",
    "Status",
    "Training",
    "compare_weight_decay",
    "from_l2_coefficient",
    "implied_prior",
    "minimize",
    "to_l2_coefficient",
    "train",
    "with_prior",
]
