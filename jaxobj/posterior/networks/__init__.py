"""Linearised networks: a posterior of any size, from products with the Fisher matrix alone."""
