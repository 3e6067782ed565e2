"""Softmax losses over rows of classes, and the loops that compute them a tile at a time."""
