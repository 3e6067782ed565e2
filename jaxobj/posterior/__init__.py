"""Past the MAP: error bars from the curvature, and hyperparameters chosen by the evidence."""

from jaxobj.posterior.approximation import laplace_approximation
from jaxobj.posterior.evidence import EvidenceMaximum, maximize_evidence
from jaxobj.posterior.gaussian import LaplaceApproximation
from jaxobj.posterior.summary import Summary

__all__ = [
    "EvidenceMaximum",
    "LaplaceApproximation",
    "Summary",
    "laplace_approximation",
    "maximize_evidence",
]
