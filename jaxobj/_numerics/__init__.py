"""Stable primitives, input checks and the weighted reduction, each written once."""
