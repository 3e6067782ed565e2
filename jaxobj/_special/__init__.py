"""Elementwise functions that stay accurate, and exact arithmetic."""
