"""Laplace's approximation: a Gaussian with a full covariance at the minimum, and its evidence."""
