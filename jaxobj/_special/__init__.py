"""Elementwise functions that keep their digits, and exact arithmetic."""
