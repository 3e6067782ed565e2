"""Past the MAP: error bars from the curvature, and hyperparameters chosen by the evidence."""

from jaxobj.posterior.laplace.approximation import laplace_approximation
from jaxobj.posterior.laplace.evidence import EvidenceMaximum, maximize_evidence
from jaxobj.posterior.laplace.result import LaplaceApproximation
from jaxobj.posterior.laplace.summary import Summary
from jaxobj.posterior.networks.diagonal import fisher_diagonal
from jaxobj.posterior.networks.draws import LinearizedPosterior, linearized
from jaxobj.posterior.networks.tuning import tune_prior, tune_prior_and_noise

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
    "tune_prior_and_noise",
]
