"""Past the MAP: error bars from the curvature, and hyperparameters chosen by the evidence."""

from jaxobj.posterior.approximation import laplace_approximation
from jaxobj.posterior.diagonal import fisher_diagonal
from jaxobj.posterior.evidence import EvidenceMaximum, maximize_evidence
from jaxobj.posterior.gaussian import LaplaceApproximation
from jaxobj.posterior.linearization import LinearizedPosterior, linearized
from jaxobj.posterior.summary import Summary
from jaxobj.posterior.tuning import tune_prior

__all__ = [
    "EvidenceMaximum",
    "LaplaceApproximation",
    "LinearizedPosterior",
    "Summary",
    "fisher_diagonal",
    "laplace_approximation",
    "linearized",
    "maximize_evidence",
    "tune_prior",
]
