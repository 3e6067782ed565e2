"""Priors and penalties over parameter trees."""
