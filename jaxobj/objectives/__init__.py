"""Losses, and the MLE, MAP, regularised and minibatch objectives."""
