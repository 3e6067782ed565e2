"""Distributions, one family a file: its log-probability, entropy and KL together."""
