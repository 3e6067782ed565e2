"""Distributions. Each family has one file, with its log-probability, entropy and KL."""
