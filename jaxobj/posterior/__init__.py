"""Past the MAP: error bars from the curvature, and hyperparameters chosen by the evidence."""

from jaxobj.posterior.approximation import LaplaceApproximation, laplace_approximation
from jaxobj.posterior.evidence import EvidenceMaximum, maximize_evidence

__all__ = ["EvidenceMaximum", "LaplaceApproximation", "laplace_approximation", "maximize_evidence"]
